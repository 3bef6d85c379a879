"""Every reduction and dtype has the oracle's bits in every layout of tests/layouts.py."""

import math

import pytest
import torch
from layouts import LAYOUTS, Layout
from samples import OPS_AND_DTYPES, sample
from support import FLOATS, Fenced, assert_same_bits, name_of


@pytest.mark.parametrize(("op", "dtype"), OPS_AND_DTYPES, ids=name_of)
def test_every_operator_and_dtype(target, op, dtype):
    layouts = [layout for layout in LAYOUTS.values() if layout.suits(op)]
    if not target.fast:
        # Neighbouring cases take different layouts, so each layout meets many reducers.
        layouts = layouts[OPS_AND_DTYPES.index((op, dtype)) * 7 % 15 :: 15]
    for layout in layouts:
        target.check(op, layout.make(op, dtype, target.device), dim=layout.dim)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_into_a_fenced_out(target, name):
    layout = LAYOUTS[name]
    for op, dtype, step in (
        ("sum", torch.float32, 1),
        ("sum", torch.float32, 3),
        ("bitwise_xor_reduce", torch.uint8, 1),
    ):
        input = layout.make(op, dtype, target.device)
        fenced = Fenced(target.check(op, input, dim=layout.dim), target.device, step)
        target.check(op, input, dim=layout.dim, out=fenced.out)
        fenced.assert_intact()


@pytest.mark.parametrize("name", LAYOUTS)
def test_16_bit_floats_keep_the_order(target, name):
    """Rounding to 16 bits would hide a wrong order, so the result is asked for in float32."""
    layout = LAYOUTS[name]
    target.check(
        "sum", layout.make("sum", torch.bfloat16, target.device), dim=layout.dim, dtype=torch.float32
    )


@pytest.mark.parametrize("ord", [1, math.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_other_norms(target, ord, dtype):
    for layout in list(LAYOUTS.values())[:: 1 if target.fast else 15]:
        target.check("vector_norm", layout.make("sum", dtype, target.device), dim=layout.dim, ord=ord)


@pytest.mark.parametrize("op", ["sum", "nansum", "prod", "mean", "vector_norm"])
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)
def test_widening_to_float64(target, op, dtype):
    for layout in list(LAYOUTS.values())[FLOATS.index(dtype) + 4 :: 1 if target.fast else 23]:
        target.check(op, layout.make(op, dtype, target.device), dim=layout.dim, dtype=torch.float64)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1200, 9000), 1),
        ((1100, 33000), 1),
        ((70000, 24), 1),
        ((300000, 3), 1),
        ((9000, 1104), 0),
        ((3000, 1001), 0),
        ((16, 300000), 0),
        ((2000, 40, 96), 1),
        ((60000, 6, 5), 1),
    ],
    ids=name_of,
)
@pytest.mark.slow
def test_inputs_that_fill_a_gpu(target, shape, dim):
    target.skip_if_interpreted()
    for op, dtype in (("sum", torch.float32), ("argmax", torch.bfloat16)):
        target.check(op, Layout(shape, dim).make(op, dtype, target.device), dim=dim)


@pytest.mark.parametrize("shape", [(2**25 + 8192 * 3 + 5,), (2**24 + 77, 2)], ids=name_of)
def test_thousands_of_chunks(target, shape):
    target.skip_if_interpreted()
    target.check("sum", torch.randn(shape).to(target.device), dim=0)


@pytest.mark.parametrize("length", [5, 1000, 20000])
def test_a_row_does_not_depend_on_its_batch_or_layout(target, length):
    rows = sample("sum", torch.float32, (33, length)).to(target.device)
    alone = target.run("sum", rows[7], 0)
    assert_same_bits(target.run("sum", rows, 1)[7], alone)
    assert_same_bits(target.run("sum", rows.t().contiguous(), 0)[7], alone)
