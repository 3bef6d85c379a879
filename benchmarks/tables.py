"""Measurements as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from .measure import Measurement


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(times: Mapping[str, float], names: Iterable[str]) -> list[str]:
    return [f"{times[name]:.1f}" if name in times else "" for name in names]


def times_table(title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    names = list(dict.fromkeys(name for times in rows.values() for name in times))
    return _markdown([title, *names], ([row, *_cells(times, names)] for row, times in rows.items()))


def cases_table(measurements: Sequence[Measurement]) -> str:
    """The ratio is that of the first contender."""
    names = list(dict.fromkeys(name for each in measurements for name in each.microseconds))

    def cell(each: Measurement, name: str) -> str:
        after = f" ({each.after_torch[name]:.1f})" if name in each.after_torch else ""
        return f"{each.microseconds[name]:.1f}{after}" if name in each.microseconds else ""

    rows = (
        [
            each.case,
            f"{each.floor:.1f}",
            *(cell(each, name) for name in names),
            f"{each.microseconds[names[0]] / each.floor:.2f}",
            each.selected,
        ]
        for each in measurements
    )
    table = _markdown(["case", "floor", *names, f"{names[0]} / floor", "selected"], rows)
    return table + "\nIn brackets: after a kernel of torch." * any(each.after_torch for each in measurements)


def summary_table(measurements: Sequence[Measurement]) -> str:
    """Of the cases that are not small."""
    ratios: dict[str, list[float]] = {}
    for each in measurements:
        for name, time in () if each.after_torch else each.microseconds.items():
            ratios.setdefault(name, []).append(time / each.floor)
    rows = (
        [name, str(len(each)), f"{geometric_mean(each):.2f}", f"{max(each):.2f}"]
        for name, each in ratios.items()
    )
    return _markdown(["time / floor", "cases", "geometric mean", "worst"], rows)
