"""The magics that measure code."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .call import MagicCall

_TIMEIT_OPTION = re.compile(r"-(?:([nr]) *(\d+)|([oq]+))(?:\s+|$)")
_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_RUNS = 7
_PROFILE_ROWS = 30


class TimeitResult(NamedTuple):
    """What `%timeit -o` returns. The times are seconds for one loop."""

    average: float
    stdev: float
    best: float
    worst: float
    loops: int
    repeat: int
    timings: list[float]

    def __str__(self) -> str:
        counts = f"mean ± std. dev. of {self.repeat} runs, {self.loops:,} loops each"
        return f"{_duration(self.average)} ± {_duration(self.stdev)} per loop ({counts})"


def time_once(call: MagicCall) -> Any:
    run = _its_code(call)
    wall, cpu = time.perf_counter(), time.process_time()
    value = run()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"CPU times: total: {_duration(cpu)}\nWall time: {_duration(wall)}")
    return value


def profile(call: MagicCall) -> None:
    import cProfile
    import pstats

    run = _its_code(call)
    with cProfile.Profile() as profiler:
        run()
    pstats.Stats(profiler).sort_stats("cumulative").print_stats(_PROFILE_ROWS)


def _its_code(call: MagicCall) -> Callable[[], Any]:
    if call.body is None:
        return call.prepare(call.arguments, 0)
    if call.arguments:
        raise call.misused("on a line of its own")
    return call.prepare(call.body, 1)


def time_often(call: MagicCall) -> TimeitResult | None:
    """`%timeit`. For `%%timeit`, code on the first line is the set-up."""
    import statistics
    import timeit

    code, options = call.arguments, dict[str, int]()
    while option := _TIMEIT_OPTION.match(code):
        options |= dict.fromkeys(option[1] or option[3], int(option[2] or 1))
        code = code[option.end() :]
    statement, setup = (code, "") if call.body is None else (call.body, code)
    if not (statement.strip() and all(options.values())):
        raise call.misused("[-n LOOPS] [-r RUNS] [-o] [-q] CODE")
    timer = timeit.Timer(statement, setup or "pass", globals=call.names)
    loops, runs = options.get("n") or timer.autorange()[0], options.get("r", _RUNS)
    times = [each / loops for each in timer.repeat(runs, loops)]
    spread = statistics.fmean(times), statistics.pstdev(times), min(times), max(times)
    result = TimeitResult(*spread, loops, runs, times)
    if "q" not in options:
        print(result)
    return result if "o" in options else None


def _duration(seconds: float) -> str:
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"
