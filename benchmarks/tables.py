"""Measurements as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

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
    rows = (
        [
            each.case,
            f"{each.floor:.1f}",
            *_cells(each.microseconds, names),
            f"{each.microseconds[names[0]] / each.floor:.2f}",
            each.selected,
        ]
        for each in measurements
    )
    return _markdown(["case", "floor", *names, f"{names[0]} / floor", "selected"], rows)
