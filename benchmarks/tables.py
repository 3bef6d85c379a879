"""Measurements as Markdown tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import geometric_mean

from .measure import Measurement


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(times: Mapping[str, float], names: Iterable[str]) -> list[str]:
    return [f"{times[name]:.{2 if ' / ' in name else 1}f}" if name in times else "" for name in names]


def times_table(title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    names = list(dict.fromkeys(name for times in rows.values() for name in times))
    return markdown([title, *names], ([row, *_cells(times, names)] for row, times in rows.items()))


def _case_cell(each: Measurement, name: str) -> str:
    after = f" ({each.after_torch[name]:.1f})" if name in each.after_torch else ""
    return f"{each.microseconds[name]:.1f}{after}" if name in each.microseconds else ""


def case_line(each: Measurement) -> str:
    cells = (f"{name} {_case_cell(each, name)}" for name in each.microseconds)
    return ", ".join([f"floor {each.floor:.1f}", *cells])


def cases_table(measurements: Sequence[Measurement]) -> str:
    """The ratio is that of the first contender."""
    names = list(dict.fromkeys(name for each in measurements for name in each.microseconds))
    rows = (
        [
            each.case,
            f"{each.floor:.1f}",
            *(_case_cell(each, name) for name in names),
            f"{each.microseconds[names[0]] / each.floor:.2f}",
            each.selected,
        ]
        for each in measurements
    )
    table = markdown(["case", "floor", *names, f"{names[0]} / floor", "selected"], rows)
    return table + "\nIn brackets: after a kernel of torch." * any(each.after_torch for each in measurements)


def _comparisons(each: Measurement, backends: Sequence[str]) -> Iterator[tuple[str, float, float]]:
    """A label, a time and what it is held against. A small call is not held against the floor."""
    if not each.after_torch:
        yield from ((f"{name} / floor", time, each.floor) for name, time in each.microseconds.items())
    for times, suffix in ((each.microseconds, ""), (each.after_torch, ", after torch")):
        peers = {name: time for name, time in times.items() if name not in backends}
        if "eager" in peers and "compiled" in peers:
            peers["better of eager and compiled"] = min(peers["eager"], peers["compiled"])
        for backend, (name, time) in itertools.product(backends, peers.items()):
            yield f"{backend} / {name}{suffix}", times[backend], time


def summary_table(measurements: Sequence[Measurement], backends: Sequence[str]) -> str:
    ratios: dict[str, dict[str, float]] = {}
    for each in measurements:
        for label, time, other in _comparisons(each, backends):
            if min(time, other) > 0:  # Noise can make a difference of two times negative.
                ratios.setdefault(label, {})[each.case] = time / other

    def row(label: str, by_case: Mapping[str, float]) -> list[str]:
        mean, worst = geometric_mean(by_case.values()), max(by_case, key=by_case.__getitem__)
        return [label, str(len(by_case)), f"{mean:.2f}", f"{by_case[worst]:.2f}", worst]

    header = ["ratio", "cases", "geometric mean", "worst", "worst case"]
    return markdown(header, itertools.starmap(row, ratios.items()))
