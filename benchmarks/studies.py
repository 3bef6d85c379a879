"""Studies that take a kernel apart, or set strategies against each other.

Each returns a table of microseconds, by case and then by contender. The "floor" is the time that moving the
case's bytes through memory takes by itself.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from functools import partial

import torch

from torch_reduce_ops._core.geometry import next_power_of_two
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._core.subtrees import split
from torch_reduce_ops._operators.across_ranks import subtree_totals
from torch_reduce_ops._operators.reduce.problem import ReduceProblem
from torch_reduce_ops._operators.reductions import REDUCTIONS, Options
from torch_reduce_ops._runtime.execute import execute
from torch_reduce_ops._runtime.plans import find_plan
from torch_reduce_ops._runtime.rules import OPERATORS

from . import contenders
from .cases import Case
from .measure import same_bits
from .timing import copies_to_rotate, floor_microseconds, gpu_microseconds

Times = dict[str, dict[str, float]]


def _rotation(case: Case, device: torch.device) -> list[torch.Tensor]:
    """Returns enough copies of the case's input that taking them in turn defeats the cache."""
    return [case.inputs(device)[0] for _ in range(copies_to_rotate(case.input_bytes))]


def naive_or_study(device: torch.device) -> Times:
    """Shows where the naive OR kernels lose time, by timing them in full, only loading, and only writing."""
    from .naive_kernels import KERNELS, launch, write_only

    times: Times = {}
    for shape in ("512x1024x[4]", "1024x2048x[8]", "2048x4096x[16]"):
        case = Case.parse(f"or i64 {shape}")
        inputs, ours = _rotation(case, device), contenders.ours(case, "auto")
        out = ours(inputs[0])
        row = times[case.name] = {"floor": floor_microseconds(case.input_bytes + out.nbytes, device)}
        row["ours"] = gpu_microseconds([partial(ours, input) for input in inputs])
        for name, kernel in KERNELS.items():
            full, loads_only = (launch(kernel, inputs[0], out, stores) for stores in (True, False))
            if len({len(re.findall(r"ld\.global", built.asm["ptx"])) for built in (full, loads_only)}) != 1:
                raise RuntimeError(f"the compiler dropped loads of {name} when it had nothing to write")
            for label, stores in ((name, True), (f"{name}, loads only", False)):
                row[label] = gpu_microseconds(
                    [partial(launch, kernel, input, out.clone(), stores) for input in inputs], 5
                )
            row[f"{name}, spilled registers"] = full.n_spills
        row["writes only"] = gpu_microseconds(
            [partial(launch, write_only, input, out.clone()) for input in inputs]
        )
    return times


def _run(program: Program, input: torch.Tensor, out: torch.Tensor) -> None:
    execute(program, input.device, {"input": input, "out": out})


def triton_strategy_study(device: torch.device) -> Times:
    """Times each of the Triton backend's strategies for rows, on every case that it can run."""
    from torch_reduce_ops._operators.reduce.triton import plan
    from torch_reduce_ops._operators.reduce.triton.strategies import Strategy

    times: Times = {}
    for shape in ("Mx[3]", "Mx[13]", "Mx[16]", "Mx[256]", "Mx[8192]", "Mx[1048576]"):
        case = Case.parse(f"sum bf16 {shape}")
        inputs, length = _rotation(case, device), case.shape[1]
        expected = contenders.ours(case, "auto")(inputs[0])
        op = OPERATORS["sum"]
        problem = find_plan(op, op.arguments(op.bind(inputs[0], [1]))).selector.choices[0].problem
        assert isinstance(problem, ReduceProblem)
        span, vector = next_power_of_two(length), 1 if length % 8 else 8
        rows = max(1, (2048 if length % 8 else 4096) // span)
        strategies = []
        if span <= CHUNK:
            strategies.append(
                Strategy("tile" if span <= 16 else "persistent", span, 4, rows, span, 1, along=vector)
            )
        if span <= 16:
            strategies.append(Strategy("unrolled", span, 4, rows, 1, span, along=vector))
        else:
            strategies.append(Strategy("looped", length, 1, 1, 2048, 1, True, along=vector))
        if span > CHUNK:
            strategies.append(Strategy("split", CHUNK, 1, 1, 2048, 1, True, along=vector))
        row = times[case.name] = {"floor": floor_microseconds(case.input_bytes + expected.nbytes, device)}
        for strategy in strategies:
            run, out = partial(_run, plan(problem, strategy=strategy)), torch.empty_like(expected)
            run(inputs[0], out)
            if not same_bits(out, expected):
                raise RuntimeError(f"{strategy.name} gave a wrong result on {case.name}")
            row[strategy.name] = gpu_microseconds([partial(run, input, out.clone()) for input in inputs])
    return times


def sharded_study(device: torch.device) -> Times:
    """Times the local step of the second of eight ranks and a plain sum, and gives the KiB that it sends."""
    times: Times = {}
    for text, start in itertools.product(("sum f32 1x[M]", "sum f32 64x[M]", "sum bf16 2048x[M]"), (0, 4321)):
        case = Case.parse(text)
        inputs, length = _rotation(case, device), case.shape[1]
        parts = list(split(length + start, 2 * length + start, 8 * length))
        options = Options(1, dtype=case.dtype)
        local = partial(
            subtree_totals,
            REDUCTIONS["sum"],
            options=options,
            start=length + start,
            parts=parts,
            length=8 * length,
        )
        times[f"{text}, cut {'inside a chunk' if start else 'between chunks'}"] = {
            "sum": gpu_microseconds([partial(contenders.ours(case, "auto"), input) for input in inputs]),
            "local step": gpu_microseconds([partial(local, input) for input in inputs]),
            "KiB sent": local(inputs[0]).nbytes / 1024,
            "KiB to gather the input": case.input_bytes / 1024,
        }
    return times


STUDIES: dict[str, Callable[[torch.device], Times]] = {
    "or-study": naive_or_study,
    "triton-study": triton_strategy_study,
    "sharded": sharded_study,
}
