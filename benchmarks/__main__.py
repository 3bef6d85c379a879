"""Times the operators beside the floor and the peers, in microseconds."""

from __future__ import annotations

import argparse
import json
import math
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import torch_reduce_ops

from . import linear_attention
from .attention import ATTENTION_SUITES, attention_suites_for
from .attention_timing import time_cases
from .cases import FILLED_MIB, GPU_SUITES, SUITES, SWEEPS, SYNTAX, Case
from .cliffs import cliff_times
from .compare import Times
from .contenders import PEERS
from .convolution import CONVOLUTION_SUITES
from .everyday import everyday_times, layout_times
from .first_call import first_call_times
from .fused import fused_times
from .groups import group_times
from .host import host_times, kind_host_times, row_host_times
from .llama_decoding import llama_decoding_times
from .measure import Measurement, measure
from .model import accumulation_times, model_times, override_times
from .plot import is_plotted, plot
from .products import PRODUCT_SUITES
from .sampling import sampling_times
from .studies import STUDIES
from .tables import case_line, cases_table, summary_table, times_table
from .trainers import trainer_times
from .vision_models import vision_model_times
from .whole_models import whole_model_times

_ON_ANY_DEVICE: dict[str, Callable[..., Times]] = {
    "host": host_times,
    "everyday": everyday_times,
    "layouts": layout_times,
    "override": override_times,
    "rows-host": row_host_times,
    "groups": group_times,
    "sampling": sampling_times,
    "model": model_times,
    "accumulate": accumulation_times,
    "kinds-host": kind_host_times,
}
_ON_A_GPU = STUDIES | {"fused": fused_times, "first-call": first_call_times}
_FILTERED: dict[str, Callable[..., Times]] = {
    "llama-decoding": llama_decoding_times,
    "models": whole_model_times,
    "trainers": trainer_times,
    "vision-models": vision_model_times,
    **CONVOLUTION_SUITES,
    "linear-attention": linear_attention.operator_times,
    "linear-attention-model": linear_attention.model_times,
}
EXTRAS = (*_ON_ANY_DEVICE, *PRODUCT_SUITES, "attention", *ATTENTION_SUITES, *_FILTERED, "cliffs", *_ON_A_GPU)
# These have tables of their own. Most peers compile for each shape, which is too slow for the long suites.
_PEERS_OF_ROW_SUITES = {
    "rows": PEERS,
    "rows-backward": PEERS,
    "rows-few": ("eager", "compiled"),
    "rows-sweep": ("eager",),
}


def _names(text: str) -> list[str]:
    return [name for name in text.replace(" ", "").split(",") if name]


def _sections(wanted: list[str], args: argparse.Namespace) -> dict[str, list[Case]]:
    """The cases, by the table that they go in."""
    sections: dict[str, dict[str, Case]] = {}
    for each in wanted:
        for text in SWEEPS[each](args.seed) if each in SWEEPS else SUITES.get(each, [each]):
            if re.search(args.filter, text):
                title = each if each in _PEERS_OF_ROW_SUITES else "cases"
                sections.setdefault(title, {})[text] = Case.parse(text, args.fill)
    return {title: list(cases.values()) for title, cases in sections.items()}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"a suite ({', '.join([*SUITES, *SWEEPS, *EXTRAS])}), or a case: {SYNTAX}"
    )
    parser.add_argument(
        "-k", "--filter", default="", help="only the cases that this regular expression finds"
    )
    parser.add_argument("--backends", type=_names, default=["auto"], help="comma-separated (default: auto)")
    parser.add_argument(
        "--peers",
        type=_names,
        help=f"of {','.join(PEERS)} (default: all; eager for rows-sweep, and compiled too for rows-few)",
    )
    parser.add_argument("--seed", type=int, default=7, help="of the sweeps; tune on 0 (default: %(default)s)")
    parser.add_argument(
        "--fill", type=float, default=FILLED_MIB, help="MiB that M fills (default: %(default)s)"
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="draws the large sums of rows there; needs matplotlib")
    args = parser.parse_args()

    known = ["auto", *torch_reduce_ops.available_backends()]
    for given, allowed in ((args.backends, known), (args.peers or (), PEERS)):
        if unknown := set(given) - set(allowed):
            parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(allowed)}")
    if not args.backends:
        parser.error("name a backend")
    if not 0 < args.fill < math.inf:
        parser.error("--fill must be a positive number")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    wanted = args.cases or ([*GPU_SUITES, "host"] if args.device == "cuda" else ["cpu"])
    args.extras = []
    for name in filter(EXTRAS.__contains__, wanted):
        args.extras += attention_suites_for(args.device) if name == "attention" else [name]
    if args.device == "cpu" and set(args.extras) & {
        "linear-attention",
        "linear-attention-model",
        *_ON_A_GPU,
        *CONVOLUTION_SUITES,
        "models",
        "products-float",
        "experts",
    }:
        parser.error("that study needs a GPU")
    try:
        args.sections = _sections([each for each in wanted if each not in EXTRAS], args)
    except (ValueError, re.error) as error:
        parser.error(str(error))
    if not args.sections and not args.extras:
        parser.error(f"no case matches {args.filter!r}")
    if args.plot and not (any(map(is_plotted, args.sections.get("cases", ()))) and find_spec("matplotlib")):
        parser.error("--plot needs matplotlib, and a case such as 'sum f32 Mx[128]'")
    return args


def _study(name: str, args: argparse.Namespace, device: torch.device) -> Times:
    if name == "cliffs":
        return cliff_times(args.filter, device)
    if name in ATTENTION_SUITES:
        return time_cases(ATTENTION_SUITES[name](device), args.backends, args.filter)
    if name in _FILTERED:
        return _FILTERED[name](args.backends, device, args.filter)
    if name in PRODUCT_SUITES:
        return PRODUCT_SUITES[name](args.backends, device, args.seed)
    if name in _ON_A_GPU:
        return _ON_A_GPU[name](device)
    return _ON_ANY_DEVICE[name](args.backends, device, *[args.seed] * (name == "layouts"))


def _show(*blocks: str) -> None:
    print(*blocks, sep="\n\n", end="\n\n", flush=True)


def main() -> None:
    args = _arguments()
    device = torch.device(args.device)
    torch.manual_seed(0)
    on_cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if device.type == "cuda" else on_cpu
    report: dict[str, Any] = {"device": name, "torch": torch.__version__, "unit": "microseconds"}
    report |= {"seed": args.seed, "filled_mib": args.fill, "cases": []}
    _show(f"{name}, torch {torch.__version__}; seed {args.seed}; M fills {args.fill:g} MiB; microseconds")
    # Each result is printed and saved at once, so that a run that is killed keeps what it has measured.
    for extra in args.extras:
        print(extra, file=sys.stderr, flush=True)
        report[extra] = _study(extra, args, device)
        args.json.write_text(json.dumps(report, indent=1))
        _show(times_table(extra, report[extra]))
    for title, cases in args.sections.items():
        peers = _PEERS_OF_ROW_SUITES.get(title, PEERS) if args.peers is None else args.peers
        measurements: list[Measurement] = []
        try:
            for number, case in enumerate(cases, 1):
                print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
                measurements.append(measure(case, args.backends, peers, device))
                print(f"  {case_line(measurements[-1])}", file=sys.stderr, flush=True)
                report["cases"].append(asdict(measurements[-1]))
                args.json.write_text(json.dumps(report, indent=1))
        finally:
            if measurements:
                _show(f"## {title}", cases_table(measurements), summary_table(measurements, args.backends))
        if args.plot and title == "cases":
            plot(measurements, name, args.plot)


if __name__ == "__main__":
    main()
