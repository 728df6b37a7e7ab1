"""The library that the project depends on. The example's index serves it as a wheel."""

from html import escape


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
