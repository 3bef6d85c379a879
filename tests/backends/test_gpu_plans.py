"""The launches that each GPU backend plans are ones that a GPU, and its kernels, can take. Needs no GPU."""

import itertools
import random

import pytest
import support
import torch
from layouts import CUDA_FAMILIES
from samples import OPS_AND_DTYPES
from support import H100, SMALL_GPU

from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import DeviceInfo, divisor
from torch_reduce_ops._operators.reduce import cuda, cute
from torch_reduce_ops._operators.reduce.cute.variants import STACK_LEVELS, Columns
from torch_reduce_ops._operators.rows import cuda as cuda_rows

MIG_SLICE = DeviceInfo(16, 90, 6 << 20, cluster_blocks=4)
GPUS = [H100, SMALL_GPU, MIG_SLICE, DeviceInfo(108, 80, 40 << 20), DeviceInfo(14, 86, 2 << 20)]
ORDERED_SPLITS = [2**power for power in range(8, 14)]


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


@pytest.mark.parametrize("gpu", GPUS)
def test_cuda_launches(problems, gpu):
    for problem in problems:
        plan = cuda.plan_launches(problem, gpu)
        for params, _ in plan.params:
            blocks, x, y, z, shared_bytes, _, cluster = params.config
            assert fits_a_gpu(blocks, x, y, z, shared_bytes, 1024 if cluster > 1 else 256), problem
            assert x * y * z % 32 == 0 and blocks % cluster == 0, problem
            assert cluster <= gpu.cluster_blocks, problem
        if problem.recipe.ordered and plan.scratch_bytes:
            assert cuda.schedule(problem, gpu).split_length in ORDERED_SPLITS, problem
        assert is_small(plan.scratch_bytes, problem), problem


@pytest.mark.parametrize("name", CUDA_FAMILIES)
def test_each_cuda_family_is_reached(name):
    kernel, op, dtype, layout = CUDA_FAMILIES[name]
    input = layout.make(op, dtype, "cpu")
    problem = problem_of(op, dtype, input.shape, input.stride(), layout.dim)
    assert cuda.plan_launches(problem, SMALL_GPU).name == kernel


@pytest.mark.parametrize("gpu", GPUS)
def test_cute_launches(problems, gpu):
    for problem in problems:
        plan = cute.plan_launches(problem, gpu)
        for _, _, variant, shape, arguments in plan.launches:
            assert fits_a_gpu(*shape), problem
            if not isinstance(variant, Columns):  # The others shuffle across whole warps.
                assert shape.block_x * shape.block_y * shape.block_z % 32 == 0, problem
            elif problem.recipe.ordered:
                assert arguments.split_length <= shape.block_y * variant.batch_rows << STACK_LEVELS, problem
            if problem.recipe.ordered and plan.scratch_bytes:
                assert arguments.split_length in ORDERED_SPLITS, problem
        assert is_small(plan.scratch_bytes, problem), problem


@pytest.mark.parametrize("gpu", [*GPUS, H100._replace(cluster_blocks=16)])
def test_cuda_row_launches(gpu):
    rng = random.Random(0)
    for _ in range(2000):
        count, length = (int(2 ** rng.uniform(0, 21)) for _ in range(2))
        x = (count, length), (length, 1), rng.choice([torch.float32, torch.float16]), torch.device("cpu"), 0
        backward = x, x, None, None, None, "LAYER_NORM", (1,), x[2], 1.0, 0, x[2], True
        call, per_thread = rng.choice(
            [
                (("softmax", x, 1), 32),
                (("log_softmax", x, 1), 128 // x[2].itemsize),
                (("_row_backward", *backward), 16),
            ]
        )
        kernel, config, _, group = cuda_rows.plan_launch(support.problem_of(*call), gpu)
        blocks, threads, per_block, _, _, _, cluster = config
        assert fits_a_gpu(*config[:5], 512) and threads * per_block % 32 == 0, call
        assert threads % 32 == 0 or threads.bit_count() == 1, call
        assert cluster <= gpu.cluster_blocks and blocks // cluster * per_block * group >= count, call
        assert group in (1, 2, 4, 8, 16, 32, 64) and (group == 1 or (cluster == 1 and length <= 8192)), call
        if kernel is cuda_rows.RowsKernel.STREAMED:
            assert threads * per_thread == 8192, call
        else:
            assert length <= min(cluster * threads * per_thread, 32 * 8192), call


def test_cuda_column_launches():
    for length in range(2, 4200):
        x = (3, length, 5), (5 * length, 5, 1), torch.float32, torch.device("cpu"), 0
        params = cuda_rows.plan_columns(support.problem_of("softmax", x, 1).rows, H100)
        assert (params is None) == (length > 4096)
        if params:
            blocks, across, down, *_ = params.config
            assert across.bit_count() == 1 and across * down in range(32, 513, 32), length
            assert blocks * across >= 15 and down * 32 >= length, length


def test_triton_launches(problems):
    from torch_reduce_ops._operators.reduce.triton import plan_launches
    from torch_reduce_ops._operators.reduce.triton.strategies import choose_strategy

    for problem in problems:
        plan, strategy, recipe = plan_launches(problem, 90), choose_strategy(problem), problem.recipe
        for launch in plan.reads + plan.folds:
            assert fits_a_gpu(launch.programs, 32, launch.variant.warps, 1, 0), problem
        assert all(side.bit_count() == 1 for side in (strategy.rows, strategy.width, strategy.unroll)), (
            problem
        )
        assert strategy.rows * strategy.width <= 2**20, problem
        if plan.folds:
            assert not recipe.ordered or strategy.split_length in ORDERED_SPLITS, problem
            partial_bytes = recipe.accumulator.itemsize + 8 * recipe.indexed
            assert is_small(problem.geometry.rows * plan.splits * partial_bytes, problem), problem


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
