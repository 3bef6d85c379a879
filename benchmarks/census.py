"""Runs `verify` under `invariant` on every causal language model of `transformers`, shrunk.

Run it as `python -m benchmarks.census`. It exits with 1 if a model differs silently, gets a wrong value, or
stops working in a way that works in plain torch.
"""

from __future__ import annotations

import argparse
import copy
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import torch_reduce_ops
from torch_reduce_ops._integrations.switch import reporting
from torch_reduce_ops.huggingface import verify
from torch_reduce_ops.huggingface._ways import WAYS, Trial

from .shrunk_models import ARCHITECTURES, shrunk_model

HOLDS, WARNS, DOES_NOT_RUN = "holds", "warns", "does not run in plain torch"
FAULTS = SILENT, WRONG, BROKEN = "DIFFERS SILENTLY", "WRONG VALUE", "BROKEN BY INVARIANT"
_LENGTH = 80
_ROUNDING = 0.03  # A larger relative error is more than bfloat16 would cause.


class Outcome(NamedTuple):
    verdict: str
    detail: str


def _logits(model: Any, tokens: Tensor) -> Tensor:
    with torch.no_grad():
        logits: Tensor = model(input_ids=tokens.to(model.device), use_cache=False).logits
    return logits.double().cpu()


def _exact_logits(model: Any, tokens: Tensor) -> Tensor:
    """Returns plain torch's logits on the CPU in float64, or in float32 for a model that insists on it."""
    exact = copy.deepcopy(model).to("cpu", torch.float64)
    exact.set_experts_implementation("eager")  # The grouped product has no float64.
    try:
        return _logits(exact, tokens)
    except RuntimeError:
        return _logits(exact.float(), tokens)


def _error(logits: Tensor, exact: Tensor) -> float:
    """Returns the upper quartile of the tokens' errors. A rounding may send a few tokens to other experts."""
    return float(((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).quantile(0.75))


def _works_in_plain_torch(model: Any, way: str) -> bool:
    """Whether a way runs without `invariant`, and gives about the logits of one forward pass."""
    try:
        with torch.no_grad():
            pairs = list(WAYS[way](Trial(model, _LENGTH)))
    except Exception:
        return False
    return all(_error(actual.double(), expected.double()) < _ROUNDING for actual, expected in pairs)


def examine(architecture: str, device: str, dtype: torch.dtype, implementation: str | None = None) -> Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The report has ours.
        try:
            model = shrunk_model(architecture, dtype, attn_implementation=implementation).to(device)
            tokens = torch.randint(80, 160, (1, _LENGTH))
            exact = _exact_logits(model, tokens)
            plain_error = _error(_logits(model, tokens), exact)
        except Exception as error:
            return Outcome(DOES_NOT_RUN, repr(error)[:200])
        try:
            with torch_reduce_ops.invariant(), reporting() as noticed:
                our_error, report = _error(_logits(model, tokens), exact), verify(model, length=_LENGTH)
        except Exception as error:
            # A way that an older model lacks may trip an assertion on a GPU, where the CPU would raise.
            return Outcome(WARNS if noticed.uncovered else BROKEN, repr(error)[:200])
        unwarned = {way for way, names in report.uncovered.items() if not names}
        failed = {way: reason for way, reason in report.unsupported.items() if "Error: " in reason}
        broken = [way for way in failed.keys() & unwarned if _works_in_plain_torch(model, way)]
    names = sorted(set().union(*report.uncovered.values()))
    changed = [way for way, count in report.mismatches.items() if count]
    if not our_error <= max(3 * plain_error, 1e-5):
        return Outcome(WRONG, f"its error is {our_error:.2g}, and plain torch's is {plain_error:.2g}")
    if broken:
        return Outcome(BROKEN, "; ".join(f"{way}: {failed[way]}" for way in broken))
    if silent := unwarned.intersection(changed):
        return Outcome(SILENT, ", ".join(silent))
    if names:
        return Outcome(WARNS, f"{len(changed)} of {len(report.mismatches)} ways change; {', '.join(names)}")
    return Outcome(
        HOLDS, "; ".join(f"not {way} ({reason[:60]})" for way, reason in report.unsupported.items())
    )


def _prepare_worker() -> None:
    torch.set_num_threads(1)
    sys.stdout = sys.stderr  # Some models print.
    logging.disable(logging.CRITICAL)


def _examine_in_turn(examine_one: Callable[[str], Outcome], pending: Iterator[str]) -> Counter[str]:
    """Examines architectures in a process of their own, which is replaced if its GPU has failed."""
    verdicts = Counter[str]()
    start = partial(multiprocessing.get_context("spawn").Pool, 1, _prepare_worker)
    worker = start()
    for architecture in pending:
        outcome = worker.apply(examine_one, [architecture])
        verdicts[outcome.verdict] += 1
        print(f"{architecture:<28} {outcome.verdict:<8} {outcome.detail}".rstrip() + "\n", end="", flush=True)
        if "CUDA error" in outcome.detail:
            worker.terminate()
            worker = start()
    worker.close()
    worker.join()
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES, help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", help="default: float32 on the CPU, and bfloat16 on a GPU")
    parser.add_argument("--attn-implementation", help="default: each model's own")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count(), help="processes")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype or ("bfloat16" if args.device == "cuda" else "float32"))
    print(
        f"transformers {transformers.__version__}, torch {torch.__version__}, {dtype}, {args.device}",
        flush=True,
    )
    examine_one = partial(examine, device=args.device, dtype=dtype, implementation=args.attn_implementation)
    pending = iter(args.architectures)
    with ThreadPoolExecutor(args.jobs) as threads:
        verdicts = sum(
            threads.map(_examine_in_turn, [examine_one] * args.jobs, repeat(pending)), Counter[str]()
        )
    print()
    for verdict in HOLDS, WARNS, DOES_NOT_RUN, *FAULTS:
        print(f"{verdicts[verdict]:>4} {verdicts[verdict] / verdicts.total():>6.1%}  {verdict}")
    return int(any(verdicts[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
