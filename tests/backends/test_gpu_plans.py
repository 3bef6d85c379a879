"""The launches that each GPU backend plans are ones that a GPU, and its kernels, can take. Needs no GPU."""

import dataclasses
import itertools
import random
from importlib.util import find_spec

import pytest
import support
import torch
from layouts import CUDA_FAMILIES
from row_calls import CUDA_ROW_KERNELS
from samples import OPS_AND_DTYPES
from support import H100, SMALL_GPU

from torch_reduce_ops._backends import cuda as cuda_backend
from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import DeviceInfo, divisor
from torch_reduce_ops._operators.reduce import cuda, cute
from torch_reduce_ops._operators.reduce.cute.variants import STACK_LEVELS, Columns
from torch_reduce_ops._operators.rows import cuda as cuda_rows

MIG_SLICE = DeviceInfo(16, 90, 6 << 20, cluster_blocks=4)
GPUS = [H100, SMALL_GPU, MIG_SLICE, DeviceInfo(108, 80, 40 << 20), DeviceInfo(14, 86, 2 << 20)]
ORDERED_SPLITS = [2**power for power in range(8, 14)]

needs_the_cuda_library = pytest.mark.skipif(
    find_spec("torch_reduce_ops._backends._cuda_kernels") is None, reason="the cuda library plans the folds"
)


def problem_of(op, dtype, shape, strides, dim, misalignment=0, result=None):
    input = shape, strides, dtype, torch.device("cpu"), misalignment
    return support.problem_of(op, input, dim=dim, **({"dtype": result} if result else {}))


@pytest.fixture(scope="module")
def problems():
    rng, drawn = random.Random(0), []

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
        dim = 1 if op.startswith("arg") else rng.choice([1, 1, (0, 2)])
        outer_stride = length * row + rng.choice([0, 0, 0, 3, 1000])
        layout = (outer, length, inner), (outer_stride, rng.choice([row] * 8 + [0, 2]), step)
        drawn.append(problem_of(op, dtype, *layout, dim, rng.choice([0, 8])))
    # One element past a split is when the partials take the most room.
    kinds = [(op, dtype, None) for op, dtype in OPS_AND_DTYPES if op in ("sum", "amax", "argmax")]
    kinds.append(("sum", torch.float16, torch.float64))
    for (op, dtype, result), power, inner in itertools.product(kinds, range(7, 14), [1, 3, 40, 1001, 4096]):
        length = 2**power + 1
        layout = (2**32 // length // inner, length, inner), (length * inner, inner, 1)
        drawn.append(problem_of(op, dtype, *layout, 1, result=result))
    return drawn


def fits_a_gpu(blocks, x, y, z, shared_bytes, most_threads=256):
    return 0 < blocks < 2**31 and 0 < x * y * z <= most_threads and z <= 64 and shared_bytes <= 48 << 10


def is_small(scratch_bytes, problem):
    return scratch_bytes <= 0.02 * problem.input_bytes + 2**20


@pytest.mark.parametrize(("rows", "length"), [(1, 5), (7, 8193), (3000, 50000), (1, 2**31)])
def test_a_fold_alone_takes_one_partial_for_each_chunk(rows, length):
    problem = problem_of("mean", torch.bfloat16, (rows, length), (length, 1), 1)
    problem, chunks = dataclasses.replace(problem, folds_only=True), -(-length // 8192)
    params = cuda.launcher_params(problem, H100, cuda.schedule(problem, H100)).common
    assert (params.kernel.name, params.splits.length, params.splits.count) == ("FOLD", 8192, chunks)
    folds = [each.arguments for each in cute.plan(problem, H100).steps[0].action.launches]
    assert {(each.splits, each.splits_per_chunk) for each in folds} == {(chunks, 1)}
    assert sum(each.phase_splits.value for each in folds) == chunks


@needs_the_cuda_library
@pytest.mark.parametrize("gpu", GPUS)
def test_cuda_launches(problems, gpu, monkeypatch):
    """The launches of their folds are checked in test_cuda_folds.py."""
    monkeypatch.setattr(cuda_backend, "_query", lambda _: gpu)
    for problem in problems:
        plan, schedule = cuda.plan(problem), cuda.schedule(problem, gpu)
        blocks, x, y, z, shared_bytes, _, cluster = cuda.launcher_params(problem, gpu, schedule).common.config
        large = plan.name in ("few_rows", "cluster_rows")
        assert fits_a_gpu(blocks, x, y, z, shared_bytes, 1024 if large else 256), problem
        assert x * y * z % 32 == 0 and blocks % cluster == 0, problem
        assert cluster <= gpu.cluster_blocks, problem
        if problem.recipe.ordered and plan.scratch_bytes:
            assert schedule.split_length in ORDERED_SPLITS, problem
        assert is_small(plan.scratch_bytes, problem), problem


@needs_the_cuda_library
@pytest.mark.parametrize("name", CUDA_FAMILIES)
def test_each_cuda_family_is_reached(name, monkeypatch):
    monkeypatch.setattr(cuda_backend, "_query", lambda _: SMALL_GPU)
    kernel, op, dtype, layout = CUDA_FAMILIES[name]
    input = layout.make(op, dtype, "cpu")
    problem = problem_of(op, dtype, input.shape, input.stride(), layout.dim)
    assert cuda.plan(problem).name == kernel


@pytest.mark.parametrize("gpu", GPUS)
def test_cute_launches(problems, gpu):
    for problem in problems:
        plan = cute.plan(problem, gpu)
        for _, _, variant, shape, arguments in plan.steps[0].action.launches:
            assert fits_a_gpu(*shape), problem
            if not isinstance(variant, Columns):  # The others shuffle across whole warps.
                assert shape.block_x * shape.block_y * shape.block_z % 32 == 0, problem
            elif problem.recipe.ordered:
                assert arguments.split_length <= shape.block_y * variant.batch_rows << STACK_LEVELS, problem
            if problem.recipe.ordered and plan.scratch_bytes:
                assert arguments.split_length in ORDERED_SPLITS, problem
        assert is_small(plan.scratch_bytes, problem), problem


def row_problems(count):
    """They are planned for `cpu`, which reads columns in place as `cuda` does."""
    rng = random.Random(0)
    while count:
        outer, length, inner = (int(2 ** rng.uniform(0, bits)) for bits in (20, rng.choice([10, 21]), 14))
        op = rng.choice(["softmax", "logsumexp", "SOFTMAX", "LAYER_NORM"])
        length, inner = rng.choice([length, 8 * length]), 1 if op == "LAYER_NORM" else rng.choice([1, inner])
        if outer * length * inner > 2**34:
            continue
        count, dtype = count - 1, rng.choice([torch.float32, torch.float16])
        x = (outer, length, inner), (length * inner, inner, 1), dtype, torch.device("cpu"), 0
        if op.isupper():
            options = op, (1,), dtype, 1.0, 0, dtype, op == "LAYER_NORM"
            yield support.problem_of("_row_backward", x, x, None, None, None, *options, backend="cpu")
        else:
            yield support.problem_of(op, x, 1 if op == "softmax" else (1,), backend="cpu")


@pytest.mark.parametrize("gpu", [*GPUS, H100._replace(cluster_blocks=16, shared_bytes=227 << 10)])
def test_cuda_row_launches(gpu):
    for problem in row_problems(2000):
        (launcher, p, group, streamed), rows = cuda_rows.plan_launch(problem, gpu), problem.rows
        blocks, x, y, _, shared_bytes, _, cluster = p.config
        assert 0 < blocks < 2**31 and x * y in range(32, 513, 32), problem
        assert shared_bytes <= gpu.shared_bytes - (5 << 10), problem
        assert cluster <= gpu.cluster_blocks and blocks % cluster == 0, problem
        assert not rows.parameter_grads or (8192 % group == 0 and blocks // cluster * group >= rows.count)
        if launcher == "row":
            assert (x % 32 == 0 or x.bit_count() == 1) and blocks * y * group >= rows.count, problem
            assert rows.length <= min(x * p.stripes * 16 // rows.element.itemsize, 2 * 8192), problem
        elif launcher == "columns":
            assert x.bit_count() == 1 and y * 32 // rows.operands >= rows.length, problem
            assert blocks * x >= rows.count, problem
        elif launcher == "long_row":
            assert blocks // cluster * group >= rows.count and (streamed or rows.length <= 32 * 8192), problem
            assert p.piece % (8192 if streamed else 1024) == 0, problem
            assert cluster == 1 if streamed else 0 <= cluster * p.piece - rows.length < p.piece, problem
        else:
            assert x * p.steps >= p.width.value * p.down.value and (p.steps == 1 or rows.length <= 32), (
                problem
            )
            assert p.visits * cluster * p.piece >= rows.length and p.pieces <= 16, problem
            assert p.piece == rows.length or 8192 % (p.piece * p.pieces) == 0, problem
            assert p.visits == p.pieces or p.piece * p.pieces == 8192, problem  # Rounds are whole chunks.


def test_a_row_that_does_not_fit_an_old_gpu_is_composed(monkeypatch):
    monkeypatch.setattr(cuda_rows, "compiled_for", lambda _: DeviceInfo(40, 75, 4 << 20, 1, 64 << 10))
    x = torch.empty(3, 20000)
    options = "SOFTMAX", (1,), x.dtype, 1.0, 0, x.dtype, False
    problem = support.problem_of("_row_backward", x, x, None, None, None, *options)
    assert cuda_rows.plan(problem).name.startswith("composed")


@pytest.mark.parametrize(("kernel", "shape"), CUDA_ROW_KERNELS)
def test_each_cuda_row_kernel_is_reached(kernel, shape):
    x = torch.empty(shape, dtype=torch.bfloat16)
    problem = support.problem_of("softmax", x, 1, backend="cpu")
    assert cuda_rows.plan_launch(problem, SMALL_GPU).name == f"fused ({kernel})"


def test_triton_launches(problems):
    from torch_reduce_ops._operators.reduce import triton
    from torch_reduce_ops._operators.reduce.triton.strategies import choose_strategy

    for problem in problems:
        plan, strategy, recipe = triton.plan(problem, H100), choose_strategy(problem), problem.recipe
        for launch, _ in plan.steps:
            assert fits_a_gpu(launch.programs, 32, launch.variant.warps, 1, 0), problem
        assert all(side.bit_count() == 1 for side in (strategy.rows, strategy.width, strategy.unroll)), (
            problem
        )
        assert strategy.rows * strategy.width <= 2**20, problem
        if plan.scratch_bytes:
            assert not recipe.ordered or strategy.split_length in ORDERED_SPLITS, problem
            assert is_small(plan.scratch_bytes, problem), problem


@pytest.mark.parametrize("multiprocessors", [14, 64, 132])
@pytest.mark.parametrize("op", ["argmax", "amax", "sum"])
def test_a_split_is_counted_in_32_bits(multiprocessors, op):
    for columns, stride in itertools.product([1, 16, 4096], [0, 1, 4096]):
        problem = problem_of(op, torch.int8, (2**38 // columns, columns), (stride, 1), 0)
        gpu = H100._replace(multiprocessors=multiprocessors)
        assert all(backend.schedule(problem, gpu).split_length <= 2**30 for backend in (cuda, cute))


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
