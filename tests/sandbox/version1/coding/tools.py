from cavetrio import tool


@tool(timeout=5)
def count(text: str, separator: str = " ") -> int:
    """Count the words."""
    return len(text.split(separator))
