"""Medians as dots on a logarithmic scale. It has its own background, so it reads on any page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from .model import Outcome, show

_WIDTH, _LEFT, _RIGHT, _ROW = 640, 150, 555, 16
_STYLE = """
text { font: 12px sans-serif; fill: #1f2328; }
.paper { fill: #fff; } .grid { stroke: #d8dee4; } .faint { fill: #59636e; }
.title, text.ours { font-weight: bold; }
.ours { fill: #0969da; } circle.peer { fill: #59636e; } circle.floor { fill: #fff; stroke: #59636e; }
.tail { stroke: #8c959f; stroke-width: 2; }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3; } .paper { fill: #0d1117; } .grid { stroke: #30363d; } .faint { fill: #9198a1; }
  .ours { fill: #58a6ff; } circle.peer { fill: #9198a1; } circle.floor { fill: #0d1117; stroke: #9198a1; }
}
"""


def draw(outcomes: Sequence[Outcome]) -> str:
    charted = [each for each in outcomes if each.work.is_charted]
    every = [figures for each in charted for figures in each.ran.values()]
    low = math.floor(math.log10(min(figures.median for figures in every)))
    high = math.log10(max(figures.p99 for figures in every))

    def place(seconds: float) -> int:
        return round(_LEFT + (math.log10(seconds) - low) / (high - low) * (_RIGHT - _LEFT))

    marks, y = [], 20
    for outcome in charted:
        y += _ROW + 8
        marks.append(f'<rect class="paper" x="1" y="{y - 14}" width="{_WIDTH - 2}" height="20"/>')
        marks.append(_text(12, y, outcome.work.title.replace("`", ""), "title"))
        sides = {each.name: each.side for each in outcome.work.contenders}
        for name in sorted(
            sides, key=lambda name: outcome.ran[name].median if name in outcome.ran else math.inf
        ):
            y += _ROW
            figures, side = outcome.figures[name], sides[name]
            marks.append(_text(_LEFT - 10, y, name, side, "end"))
            if figures.failure:
                marks.append(_text(_LEFT + 6, y, "could not run", "faint"))
                continue
            median, tail = place(figures.median), place(figures.p99)
            marks.append(f'<path class="tail" d="M{median} {y - 4}H{tail}"/>')
            marks.append(f'<circle class="{side}" cx="{median}" cy="{y - 4}" r="4"/>')
            marks.append(_text(_WIDTH - 12, y, show(figures.median), side, "end"))
    grid = []
    for power in range(low, math.floor(high) + 1):
        x = place(10**power)
        grid += [
            f'<path class="grid" d="M{x} 26V{y + 8}"/>',
            _text(x, 20, f"{10 ** (power + 3):,g} ms", "faint", "middle"),
        ]
    key = "Dot and figure: median. Line: to the 99th percentile. Hollow: no sandbox. Left is faster."
    height = y + 40
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}">',
        "<title>Time for one call, cavetrio beside its peers</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="paper" width="{_WIDTH}" height="{height}" rx="6"/>',
        *grid,
        *marks,
        _text(12, height - 12, key, "faint"),
        "</svg>\n",
    ]
    return "\n".join(lines)


def _text(x: int, y: int, words: str, style: str, anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
