"""The functions that use pandas."""

import pandas as pd


def totals(keys: list[str], values: list[int]) -> dict[str, int]:
    return pd.DataFrame({"key": keys, "value": values}).groupby("key")["value"].sum().to_dict()


def spread(keys: list[str], values: list[int]) -> dict[str, float]:
    """None of these operations is among those that a waiting worker rehearses."""
    names, numbers = pd.Series(keys).str.upper(), pd.Series(values).rolling(2, min_periods=1).max()
    return pd.concat({"key": names, "value": numbers}, axis=1).pivot_table("value", "key")["value"].to_dict()
