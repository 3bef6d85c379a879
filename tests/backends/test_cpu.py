"""What is particular to the cpu backend: its special loops, and its threads."""

import itertools
import math

import pytest
import torch
from row_calls import arguments, check
from samples import sample
from support import FLOATS, INTEGER_OF_SIZE, Target, name_of, threads

import torch_reduce_ops as redux

CPU = Target("cpu", "cpu")


@pytest.fixture(autouse=True)
def _on_cpu():
    with redux.use_backend("cpu"):
        yield


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
def test_every_16_bit_float(dtype):
    values = torch.arange(2**16).to(torch.int16).view(dtype)
    for other in (values, values.roll(1), values[torch.randperm(2**16)]):
        CPU.check("add", values[1:], other[1:])
    # Each value alone in a row, at each place of a vector in turn.
    rows = values.new_zeros(2**16, 64).scatter(1, torch.arange(2**16)[:, None] % 64, values[:, None])
    for op in ("sum", "nansum", "vector_norm"):
        CPU.check(op, rows, dim=1, dtype=torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("length", [200, 1100])
def test_extremes_found_by_comparing_bits(dtype, length):
    limits = torch.finfo(dtype)
    positive = torch.tensor([0, limits.tiny * limits.eps, 1, limits.max, math.inf, math.nan], dtype=dtype)
    bits = positive.view(INTEGER_OF_SIZE[dtype.itemsize])
    values = torch.cat([bits, bits | torch.iinfo(bits.dtype).min])
    triples = values[torch.tensor(list(itertools.product(range(len(values)), repeat=3)))]
    rows = (
        triples[:, :1].repeat(1, length).scatter(1, torch.randint(length, (len(triples), 2)), triples[:, 1:])
    )
    for input in (rows.view(dtype), rows.view(dtype)[:, ::2]):
        CPU.check("amax", input, dim=1)
        CPU.check("amin", input, dim=1)
        CPU.check("vector_norm", input, ord=math.inf, dim=1)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_any_number_of_threads(count):
    with threads(count):
        # With 20 rows, few threads share the rows, and more share each row's chunks.
        for shape, dim in [((1, 300_001), 1), ((20, 30_001), 1), ((30_001, 20), 0), ((5000, 100), 1)]:
            for op in ("sum", "prod", "argmax"):
                CPU.check(op, sample(op, torch.float32, shape, shape[dim]), dim=dim)
        for shape in [(2 * 8192 + 77, 40), (301, 1030)]:
            check(CPU, "layer_norm", *arguments("layer_norm", torch.randn(shape)))
