"""Times the operators beside the floor and the peers, in microseconds."""

from __future__ import annotations

import argparse
import json
import platform
import re
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import torch_reduce_ops

from .cases import GPU_SUITES, SUITES, SYNTAX, Case
from .contenders import PEERS
from .host import host_times
from .measure import measure
from .plot import is_plotted, plot
from .studies import STUDIES
from .tables import cases_table, summary_table, times_table

EXTRAS = ("host", *STUDIES)


def _names(text: str) -> list[str]:
    return [name for name in text.replace(" ", "").split(",") if name]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"a suite ({', '.join([*SUITES, *EXTRAS])}), or a case: {SYNTAX}"
    )
    parser.add_argument(
        "-k", "--filter", default="", help="only the cases that this regular expression finds"
    )
    parser.add_argument("--backends", type=_names, default=["auto"], help="comma-separated (default: auto)")
    parser.add_argument("--peers", type=_names, default=PEERS, help=f"of {','.join(PEERS)} (default: all)")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="draws the large sums of rows there; needs matplotlib")
    args = parser.parse_args()

    known = ["auto", *torch_reduce_ops.available_backends()]
    for given, allowed in ((args.backends, known), (args.peers, PEERS)):
        if unknown := set(given) - set(allowed):
            parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(allowed)}")
    if not args.backends:
        parser.error("name a backend")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    wanted = args.cases or ([*GPU_SUITES, "host"] if args.device == "cuda" else ["cpu"])
    args.extras = [each for each in wanted if each in EXTRAS]
    if args.device == "cpu" and set(args.extras) - {"host", "rows"}:
        parser.error("that study needs a GPU")
    texts = dict.fromkeys(text for each in wanted if each not in EXTRAS for text in SUITES.get(each, [each]))
    try:
        args.cases = [Case.parse(text) for text in texts if re.search(args.filter, text)]
    except (ValueError, re.error) as error:
        parser.error(str(error))
    if not args.cases and not args.extras:
        parser.error(f"no case matches {args.filter!r}")
    if args.plot and not (any(map(is_plotted, args.cases)) and find_spec("matplotlib")):
        parser.error("--plot needs matplotlib, and a case such as 'sum f32 Mx[128]'")
    return args


def main() -> None:
    args = _arguments()
    device = torch.device(args.device)
    torch.manual_seed(0)
    on_cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if device.type == "cuda" else on_cpu
    report: dict[str, Any] = {"device": name, "torch": torch.__version__, "unit": "microseconds"}
    tables, measurements = [], []
    try:
        for extra in args.extras:
            print(extra, file=sys.stderr, flush=True)
            report[extra] = host_times(args.backends, device) if extra == "host" else STUDIES[extra](device)
            tables.append(times_table(extra, report[extra]))
        for number, case in enumerate(args.cases, 1):
            print(f"[{number}/{len(args.cases)}] {case.name}", file=sys.stderr, flush=True)
            measurements.append(measure(case, args.backends, args.peers, device))
    finally:
        # An interrupted run keeps what it has measured.
        report["cases"] = [asdict(each) for each in measurements]
        args.json.write_text(json.dumps(report, indent=1))
        tables += [cases_table(measurements), summary_table(measurements)] if measurements else []
        print(f"{name}, torch {torch.__version__}; microseconds", *tables, sep="\n\n")
    if args.plot:
        plot(measurements, name, args.plot)


if __name__ == "__main__":
    main()
