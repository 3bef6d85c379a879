"""Times each CUDA reduction family against the general strided kernel, to show which are worth keeping.

For each reduction in the benchmark's suites, it runs the family that the planner picks and the strided kernel
on the same input, and checks that their bits agree. A family's gain on a case is the strided kernel's time
over its own, each with any fold that it needs. docs/benchmarks.md describes how calls are timed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

import torch_reduce_ops
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Program, TorchOp
from torch_reduce_ops._operators.reduce import cuda
from torch_reduce_ops._operators.reduce.cuda import strided
from torch_reduce_ops._operators.reduce.problem import ViewProblem, view_of
from torch_reduce_ops._runtime.execute import execute
from torch_reduce_ops._runtime.plans import find_plan
from torch_reduce_ops._runtime.rules import OPERATORS
from torch_reduce_ops._runtime.run import allocate

from .cases import ROW_OPS, SUITES, SWEEPS, SYNTAX, Case
from .measure import same_bits
from .timing import copies_to_rotate, gpu_microseconds, release_memory

# The sweep reaches families that the fixed suites do not. It comes last, so a deadline cuts only its cases.
DEFAULT_SUITES = "or", "sum", "amax", "other", "family", "sweep"
LEAST_GAIN = 1.05

# These kernels are variants of one family, and would be deleted with it.
_FAMILY_OF_VARIANT = {
    "rows_in_runs": "shifted_rows",
    "short_columns": "columns",
    "short_columns_shifted": "columns_shifted",
    "short_columns_scalar": "columns_scalar",
    "short_narrow_columns": "narrow_columns",
}


class Comparison(NamedTuple):
    case: str
    kernel: str  # As `explain` names it, such as "long_rows + fold".
    family_microseconds: float
    strided_microseconds: float
    bits_agree: bool

    @property
    def family(self) -> str:
        kernel = self.kernel.split()[0]
        return _FAMILY_OF_VARIANT.get(kernel, kernel)

    @property
    def gain(self) -> float:
        return self.strided_microseconds / self.family_microseconds


def _run(program: Program, input: torch.Tensor, result: Operand) -> torch.Tensor:
    out = allocate(result)
    execute(program, input.device, {"input": input, "out": out})
    return out


def compare(case: Case, device: torch.device) -> Comparison | str:
    """Times both kernels on a case, or returns why they cannot be compared on it."""
    (input,), op = case.inputs(device), OPERATORS[case.op]
    dim = case.dims[0] if case.op.startswith("arg") else case.dims
    with torch_reduce_ops.use_backend("cuda"):
        plan = find_plan(op, op.complete_arguments([input], {"dim": dim}))
    if len(plan.selector.choices) > 1 or any(isinstance(step.action, TorchOp) for step in plan.program.steps):
        return "the call needs a copy or several stages"
    problem, result = plan.selector.choices[0].problem, plan.results[0]
    family = cuda.plan(problem)
    if family.name.startswith("strided"):
        return "the planner picks the strided kernel"
    view = view_of(input.shape, input.stride(), case.dims)
    as_view = view and ViewProblem(input.device, problem.recipe, view)
    if not (as_view and strided.can_run(as_view)):
        return "the strided kernel cannot take the input"
    general = strided.plan(as_view)

    # Both results are alive at once, so neither can inherit the other's bits from reused memory.
    bits_agree = same_bits(_run(family, input, result), _run(general, input, result))
    inputs = [input, *(case.inputs(device)[0] for _ in range(copies_to_rotate(case.input_bytes) - 1))]

    def microseconds(program: Program) -> float:
        release_memory()
        return gpu_microseconds([partial(_run, program, copy, result) for copy in inputs])

    return Comparison(case.name, family.name, microseconds(family), microseconds(general), bits_agree)


def summary_table(comparisons: Sequence[Comparison]) -> str:
    """Returns a Markdown table with a row for each family, from the least gain to the greatest."""
    by_family = defaultdict(list)
    for comparison in comparisons:
        by_family[comparison.family].append(comparison)
    means = {name: statistics.geometric_mean(one.gain for one in cases) for name, cases in by_family.items()}
    lines = [
        "| family | cases | strided time / family time: geometric mean | worst for strided | "
        f"worst for the family | gains {LEAST_GAIN - 1:.0%} |",
        "|---|---|---|---|---|---|",
    ]
    for name in sorted(means, key=means.__getitem__):
        cases = sorted(by_family[name], key=lambda comparison: comparison.gain)
        greatest, least = (f"{extreme.gain:.2f} (`{extreme.case}`)" for extreme in (cases[-1], cases[0]))
        verdict = "yes" if means[name] >= LEAST_GAIN else "NO"
        lines.append(f"| {name} | {len(cases)} | {means[name]:.2f} | {greatest} | {least} | {verdict} |")
    return "\n".join(lines)


def reduction_cases(wanted: Sequence[str], seed: int) -> list[Case]:
    """Returns the reductions among these suites and cases, each once."""
    texts = []
    for name in wanted:
        texts += SWEEPS[name](seed) if name in SWEEPS else SUITES.get(name, [name])
    return [case for case in map(Case.parse, dict.fromkeys(texts)) if case.op not in ("add", *ROW_OPS)]


def report(cases: Sequence[Case], device: torch.device, seconds: float) -> bool:
    """Prints each case as it is measured, and then the summary. Returns whether all bits agreed."""
    deadline = time.monotonic() + seconds
    comparisons: list[Comparison] = []
    skipped: Counter[str] = Counter()
    try:
        for case in cases:
            outcome = compare(case, device) if time.monotonic() < deadline else "time ran out"
            if isinstance(outcome, str):
                skipped[outcome] += 1
                continue
            comparisons.append(outcome)
            times = f"{outcome.family_microseconds:.1f} us, strided {outcome.strided_microseconds:.1f} us"
            print(f"{case.name}: {outcome.kernel} {times}, {outcome.gain:.2f}", file=sys.stderr, flush=True)
    finally:
        print(summary_table(comparisons), end="\n\n")
    for reason, count in skipped.items():
        print(f"{count} of {len(cases)} cases were left out, because {reason}.")
    mismatches = [comparison.case for comparison in comparisons if not comparison.bits_agree]
    print(
        f"THE BITS DIFFER on {mismatches}" if mismatches else f"The bits agree on {len(comparisons)} cases."
    )
    return not mismatches


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_SUITES, help=f"a suite, or a case: {SYNTAX}")
    parser.add_argument("--seed", type=int, default=7, help="of the sweep (default: %(default)s)")
    parser.add_argument(
        "--seconds", type=float, default=70, help="no case starts later (default: %(default)s)"
    )
    args = parser.parse_args()
    try:
        cases = reduction_cases(args.cases, args.seed)
    except ValueError as error:
        parser.error(str(error))
    if "cuda" not in torch_reduce_ops.available_backends():
        parser.error("it needs a GPU, and the cuda backend")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; seed {args.seed}", end="\n\n")
    sys.exit(0 if report(cases, torch.device("cuda"), args.seconds) else 1)


if __name__ == "__main__":
    main()
