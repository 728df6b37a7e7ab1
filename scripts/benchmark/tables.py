"""Outcomes as Markdown, padded so that it reads in a terminal too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from .groups.wide import INTERFACES, SIZES
from .model import US, Figures, Outcome, number, show


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], words: Sequence[int] = (0,)) -> str:
    """Columns are set to the right, except those in `words`."""
    lines = [head, *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + "-:"[index not in words] for index, width in enumerate(widths)])
    pads = [str.ljust if index in words else str.rjust for index in range(len(head))]
    padded = ((pad(*cell) for pad, *cell in zip(pads, line, widths, strict=True)) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _failures(outcome: Outcome) -> Iterator[str]:
    for name, figures in outcome.figures.items():
        if figures.failure:
            yield f"- {outcome.work.title}: {name} could not run: `{figures.failure.replace('`', '')}`"


def details(outcome: Outcome) -> str:
    work, ran = outcome.work, outcome.ran
    base, has_rate = ran.get(work.contenders[0].name), work.period == 0
    measure = "median" if work.callers == 1 else "cost"
    head = [work.title, "Median", "99th percentile", *["A second"] * has_rate, "Ratio", "Samples"]
    rows = []
    for name, figures in outcome.figures.items():
        if figures.failure:
            rows.append([name, "could not run", *[""] * (len(head) - 2)])
            continue
        ratio = number(getattr(figures, measure) / getattr(base, measure)) if base else ""
        spread = show(figures.median, work.unit), show(figures.p99, work.unit)
        rows.append(
            [name, *spread, *[number(1 / figures.cost)] * has_rate, ratio, f"{len(figures.values):,}"]
        )
    return "\n\n".join(filter(None, [_table(head, rows), "\n".join(_failures(outcome))]))


def targets(outcomes: Sequence[Outcome]) -> str:
    rows = [
        [outcome.work.title * (target is outcome.work.targets[0]), target.claim, *outcome.verdict(target)]
        for outcome in outcomes
        for target in outcome.work.targets
    ]
    return _table(["Work", "Target", "Found", "Verdict"], rows, words=range(4))


def peers_ahead(outcomes: Sequence[Outcome]) -> str:
    lines = []
    for outcome in (each for each in outcomes if US in each.ran):
        work, measure = outcome.work, "median" if outcome.work.callers == 1 else "cost"
        for peer in (
            each.name for each in work.contenders if each.side == "peer" and each.name in outcome.ran
        ):
            ratio = getattr(outcome.ran[US], measure) / getattr(outcome.ran[peer], measure)
            if ratio > 1:
                lines.append(f"- {work.title}: {peer} is {number(ratio)} times as fast.")
    return "\n".join(["Where a peer is ahead:\n", *lines]) if lines else "No peer is ahead in this run."


def wide(outcomes: Sequence[Outcome]) -> str:
    def cells(outcome: Outcome, names: Sequence[str], measure: str) -> Iterator[str]:
        for figures in (outcome.figures.get(name) for name in names):
            yield "-" if figures is None else _milliseconds(figures, measure)

    def verdict(outcome: Outcome) -> str:
        judged = ((target.claim, outcome.verdict(target)[1]) for target in outcome.work.targets)
        faults = [f"{word}: {claim}" for claim, word in judged if word != "met"]
        return "; ".join(faults) or ("met" if outcome.work.targets else "-")

    features, scales = [], []
    for each in outcomes:
        if SIZES[0] in each.figures:
            pairs = [" / ".join(cells(each, SIZES, measure)) for measure in ("opening", "cost", "stall")]
            scales.append([each.work.title, *pairs, verdict(each)])
        else:
            stalls = " / ".join(cells(each, INTERFACES[:2], "stall"))
            features.append([each.work.title, *cells(each, INTERFACES, "median"), stalls, verdict(each)])
    parts = [
        _table(["Median, ms", *INTERFACES, "Longest stall, trio / asyncio", "Verdict"], features, (0, 7)),
        _table(
            ["Small / large, ms", "Open and first call", "Each call", "Longest stall", "Verdict"],
            scales,
            (0, 4),
        ),
        "\n".join(line for each in outcomes for line in _failures(each)),
    ]
    return "\n\n".join(filter(None, parts))


def _milliseconds(figures: Figures, measure: str) -> str:
    return "failed" if figures.failure else number(getattr(figures, measure) * 1e3)
