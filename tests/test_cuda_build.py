"""What can be checked of the cuda backend with no GPU: its machine code, and its plans."""

import importlib.util
import itertools
import random
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from support import OPS_AND_DTYPES

from torch_reduce_ops._backends.cuda.launch import divisor, small_divisor
from torch_reduce_ops._backends.cuda.reduce_plan import cover, plan_reduce
from torch_reduce_ops._backends.gpu import Card
from torch_reduce_ops._reduce import plan_reduction

H100 = Card(multiprocessors=132, architecture=90, cache_bytes=50 << 20)


def test_packs_are_loaded_whole():
    """A compiler may turn a 16-byte copy into 16 loads, and no result would show it."""
    import triton

    library = importlib.util.find_spec("torch_reduce_ops._backends._cuda_kernels")
    if library is None:
        pytest.skip("the cuda backend was not built")
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"

    def dump(*options):
        command = [tools / "cuobjdump", *options, library.origin]
        return subprocess.run(command, capture_output=True, text=True, env={"PATH": str(tools)}).stdout

    names = set(re.findall(r"Function (\w+):", dump("--dump-resource-usage")))
    wanted = r"((short|long|shifted)_rows|7columns).*BFloat16.*LiftE0.*AddIf|add_units.*HalfELi8"
    kernels = dump("--dump-sass", "--function", ",".join(name for name in names if re.search(wanted, name)))
    bodies = kernels.split("Function : ")[1:]
    assert len(bodies) >= 9
    for body in bodies:
        assert len(re.findall(r"LDG\S*\.128", body)) >= 2 and "LDG.E.U8" not in body, body.split()[0]


def test_every_launch_is_within_the_limits_of_a_gpu():
    rng = random.Random(0)

    def size():
        return rng.choice(
            [1, 2 ** rng.randint(0, 12), int(2 ** rng.uniform(0, 6)), int(2 ** rng.uniform(0, 22))]
        )

    for _ in range(20000):
        (op, dtype), (outer, length, inner) = rng.choice(OPS_AND_DTYPES), (size(), size(), size())
        if outer * length * inner > 2**33:
            continue
        step = rng.choice([1, 1, 1, 2])
        row = inner * step + rng.choice([0, 0, 1, 8])
        input = (
            (outer, length, inner),
            (length * row, row, step),
            dtype,
            torch.device("cpu"),
            rng.choice([0, 8]),
        )
        dim = 1 if op.startswith("arg") else rng.choice([1, 1, (0, 2)])
        problem = plan_reduction(op, input, dim, False, None, 2, None, "reference").problem
        plan = plan_reduce(problem, H100)
        for launch in plan.launches:
            blocks, x, y, z, shared_bytes = struct.unpack_from("5q", launch, 8)
            assert x * y * z % 32 == 0, problem
            assert 0 < blocks < 2**31 and 0 < x * y * z <= 256 and z <= 64 and shared_bytes <= 48 << 10, (
                problem
            )
        if problem.recipe.ordered and plan.scratch_bytes:
            assert cover(problem, H100).piece_length in [2**power for power in range(8, 14)], problem
        assert plan.scratch_bytes <= 0.02 * problem.input_bytes + 2**20, problem


@pytest.mark.parametrize("multiprocessors", [14, 64, 132])
@pytest.mark.parametrize("op", ["argmax", "amax", "sum"])
def test_a_piece_is_counted_in_32_bits(multiprocessors, op):
    for columns, stride in itertools.product([1, 16, 4096], [0, 1, 4096]):
        input = (2**38 // columns, columns), (stride, 1), torch.int8, torch.device("cpu"), 0
        problem = plan_reduction(op, input, 0, False, None, 2, None, "reference").problem
        assert cover(problem, H100._replace(multiprocessors=multiprocessors)).piece_length <= 2**30


def test_division_by_multiplication():
    rng = random.Random(0)
    for _ in range(20000):
        by = rng.randint(1, 2 ** rng.randint(0, 62))
        _, magic, shift = divisor(by)
        for n in (rng.getrandbits(63), 2**63 - 1, by - 1, by):
            assert magic < 2**64 and ((n * magic >> 64) + n) >> shift == n // by
        by = rng.randint(1, 2 ** rng.randint(0, 16))
        for n in (rng.randrange(2**31 // by), 2**31 // by - 1, (2**31 // by // by * by or 1) - 1):
            assert 2 * n * small_divisor(by)[1] >> 32 == n // by
