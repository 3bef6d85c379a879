"""Compares two reports of `python -m benchmarks --json`, to show whether a change made anything slower.

Take both on the same machine, one straight after the other. This prints the geometric mean of our new time
over our old time, and the case with the worst such ratio. A study such as `host` gets one row. Cases such as
`sum f32 Mx[128]` get one row for each operator, since a report does not say which suite they came from.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from torch_reduce_ops._backends import NAMES

from .tables import markdown

_OUR_COLUMNS = ("auto", "invariant", "ours", *NAMES)


def our_times(report_path: Path) -> dict[str, dict[str, float]]:
    """Returns the times of this package in a report, by suite and then by case and backend."""
    report = json.loads(report_path.read_text())
    suites = {name: table for name, table in report.items() if isinstance(table, dict)}
    for measurement in report["cases"]:
        case = measurement["case"]
        operator = case.split()[0]
        suites.setdefault(operator, {})[case] = measurement["microseconds"]
    return {
        suite: {
            f"{case} ({name})": row[name]
            for case, row in table.items()
            for name in _OUR_COLUMNS
            if row.get(name, 0) > 0
        }
        for suite, table in suites.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    args = parser.parse_args()
    old, rows = our_times(args.old), []
    for suite, times in our_times(args.new).items():
        ratios = {case: time / old[suite][case] for case, time in times.items() if case in old.get(suite, {})}
        if ratios:
            mean, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
            rows.append([suite, str(len(ratios)), f"{mean:.3f}", f"{ratios[worst]:.2f}", worst])
    print(markdown(["suite or operator", "cases", "new / old, geometric mean", "worst", "worst case"], rows))


if __name__ == "__main__":
    main()
