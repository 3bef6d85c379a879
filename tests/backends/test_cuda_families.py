"""Each family of the `cuda` backend, with every reducer that it takes and at the ends of a tensor."""

import pytest
import torch
from layouts import CUDA_FAMILIES
from samples import OPS_AND_DTYPES
from support import Fenced, Target, name_of, on_a_small_gpu

import torch_reduce_ops as redux

pytestmark = pytest.mark.gpu
CUDA = Target("cuda", "cuda")


@pytest.fixture(autouse=True)
def _small_gpu():
    """Plans for two multiprocessors, so that small inputs reach the kernels for large ones."""
    with redux.use_backend("cuda"), on_a_small_gpu():
        yield


@pytest.mark.parametrize(("op", "dtype"), OPS_AND_DTYPES, ids=name_of)
def test_every_reducer(op, dtype):
    for family in CUDA_FAMILIES.values():
        if family.layout.suits(op):
            CUDA.check(op, family.layout.make(op, dtype, "cuda"), dim=family.layout.dim)


@pytest.mark.parametrize("name", CUDA_FAMILIES)
def test_every_offset_into_a_fenced_out(name):
    """A fenced `out` lies among bytes that the kernel must leave as they are."""
    kernel, op, dtype, layout = CUDA_FAMILIES[name]
    choices = [{}]
    if (op, dtype) == ("sum", torch.bfloat16):
        choices.append({"dtype": torch.float32})  # Rounding to 16 bits would hide a wrong order.
    assert redux.explain(op, layout.make(op, dtype, "cuda"), dim=layout.dim).kernel == kernel
    for offset in range(16):
        input = layout._replace(offset=offset).make(op, dtype, "cuda")
        for options in choices:
            result = CUDA.check(op, input, dim=layout.dim, **options)
            step = 2 if offset % 3 == 2 else 1
            fenced = Fenced(result, "cuda", step, 15 - offset)
            CUDA.check(op, input, dim=layout.dim, out=fenced.out, **options)
            fenced.assert_intact()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=name_of)
def test_a_long_column_of_extreme_integers_does_not_overflow(dtype):
    limits = torch.iinfo(dtype)
    row = torch.tensor([limits.min, limits.max] * 500 + [1], dtype=dtype, device="cuda")
    assert torch.equal(redux.sum(row.expand(2**25 + 1, 1001), 0), row.long() * (2**25 + 1))
