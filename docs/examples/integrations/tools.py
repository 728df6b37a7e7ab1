from collections import Counter

from cavetrio import ToolError, tool


@tool
def word_count(text: str, top: int = 3) -> dict[str, int]:
    """Count the most common words of a text."""
    if not text:
        raise ToolError("empty_text", "nothing to count")
    return dict(Counter(text.split()).most_common(top))
