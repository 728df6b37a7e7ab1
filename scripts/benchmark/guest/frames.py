"""The function that uses pandas."""

import pandas as pd


def totals(keys: list[str], values: list[int]) -> dict[str, int]:
    return pd.DataFrame({"key": keys, "value": values}).groupby("key")["value"].sum().to_dict()
