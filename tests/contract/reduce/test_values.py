"""Reductions of chosen values, such as single bits, NaNs, signed zeros and ties."""

import math

import pytest
import torch
from samples import sample
from support import FLOATS, INTEGERS, assert_same_bits, name_of

LENGTHS = [*range(1, 301), 8191, 8192, 8193, 16385, 24577]


def tensor(target, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(target.device)


def test_a_width_that_is_no_power_of_two(target):
    assert target.run("sum", torch.arange(1.0, 49, device=target.device)).item() == 1176


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("dim", [0, 1])
def test_every_length(target, dim, part):
    for length in LENGTHS[part :: 4 * (7 if target.interpreted else 1)]:
        shape = (3, length) if dim else (length, 20)
        target.check("sum", sample("sum", torch.float32, shape).to(target.device), dim=dim)


@pytest.mark.parametrize("op", ["sum", "amax", "amin"])
def test_batches_keep_to_their_own_scratch(target, op):
    input = torch.randint(8, (16, 8, 16)).float().to(target.device)
    assert_same_bits(target.run(op, input, 1), getattr(torch, op)(input, 1))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("length", [3, 8, 130, 1040])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=name_of)
def test_one_bit_at_every_position(target, dtype, length, dim):
    if length > 1000:
        target.skip_if_interpreted()
    bit = (1 << torch.arange(length) % (8 * dtype.itemsize)).to(dtype).to(target.device)
    assert_same_bits(target.run("bitwise_or_reduce", bit.diag(), dim), bit)
    assert_same_bits(target.run("bitwise_and_reduce", ~bit.diag(), dim), ~bit)


@pytest.mark.parametrize("length", [8, 100, 70001])
def test_or_is_idempotent_and_ignores_order(target, length):
    rows = sample("bitwise_or_reduce", torch.int64, (4, length), length).to(target.device)
    once = target.check("bitwise_or_reduce", rows, dim=1)
    for same in (rows.repeat(1, 2), torch.cat([rows, once[:, None]], 1), rows[:, torch.randperm(length)]):
        assert_same_bits(target.run("bitwise_or_reduce", same, 1), once)


def test_all_64_bits_travel(target):
    assert (
        target.run("bitwise_or_reduce", tensor(target, [1 << 62, 1, -(2**63)])).item()
        == (1 << 62) + 1 - 2**63
    )


@pytest.mark.parametrize("shape", [(5,), (1001,), (37, 20)], ids=name_of)
def test_padding_is_the_identity(target, shape):
    def full(value, dtype):
        return torch.full(shape, value, dtype=dtype, device=target.device)

    assert (target.run("amax", full(-math.inf, torch.float32), 0) == -math.inf).all()
    assert (target.run("argmax", full(-math.inf, torch.float32), 0) == 0).all()
    assert (target.run("amax", full(-7, torch.int8), 0) == -7).all()
    assert (target.run("amin", full(200, torch.uint8), 0) == 200).all()
    assert (target.run("bitwise_and_reduce", full(-1, torch.int32), 0) == -1).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, *FLOATS[:2]], ids=name_of)
@pytest.mark.parametrize(("shape", "dim"), [((4, 48), 1), ((3, 64), 0)], ids=["rows", "columns"])
def test_padding_fills_every_element_of_a_vector(target, dtype, shape, dim):
    limits = (torch.finfo if dtype in FLOATS else torch.iinfo)(dtype)
    for ops, value in ((("amax", "argmax"), limits.min + 1), (("amin", "argmin"), limits.max - 1)):
        for op in ops:
            target.check(op, torch.full(shape, value, dtype=dtype, device=target.device), dim=dim)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_nan_survives_a_maximum(target, dtype):
    places = [0, 8191, 8192, 16384, 69999]
    rows = torch.randn(len(places), 70000).to(dtype)
    for row, place in enumerate(places):
        rows[row, place] = rows[row, -1] = -math.nan if row % 2 else math.nan
    rows = rows.to(target.device)
    assert target.run("amax", rows, 1).isnan().all()
    assert target.run("amin", rows, 1).isnan().all()
    assert target.run("argmax", rows, 1).tolist() == places
    assert target.run("argmin", rows, 1).tolist() == places


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=name_of)
def test_signed_zeros_and_infinities(target, dtype):
    specials = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.0], dtype=dtype)
    rows = torch.cartesian_prod(*[specials] * 4).to(target.device)
    for op in ("sum", "nansum", "prod", "amax", "amin", "argmax", "argmin", "any", "all", "vector_norm"):
        target.check(op, rows, dim=1)
    for op in ("sum", "amax", "argmin"):
        target.check(op, rows.t().contiguous(), dim=0)


@pytest.mark.parametrize("length", [1, 8, 8192, 20000])
def test_a_zero_sum_is_positive(target, length):
    total = target.run("sum", torch.full((length,), -0.0, device=target.device))
    assert_same_bits(total, torch.tensor(0.0))


def test_partial_sums_are_wide(target):
    assert target.run("sum", tensor(target, [8.0] * 20000 + [-8.0] * 20000, torch.float16)).item() == 0
    ones = torch.ones(70000, dtype=torch.bfloat16, device=target.device)
    assert target.run("sum", ones, dtype=torch.float32).item() == 70000
    assert target.run("mean", ones.half()).item() == 1


def test_denormals_are_kept(target):
    tiny = tensor(target, [1e-45] * 8)
    assert target.run("sum", tiny).view(torch.int32).item() == 8
    for op in ("mean", "amax", "any"):
        assert target.check(op, tiny).item() != 0
    assert target.check("vector_norm", tensor(target, [1e-21] * 8)).item() != 0
    assert target.check("sum", tensor(target, [1e-40] * 8, torch.bfloat16)).item() != 0
    half = tensor(target, [6e-8], torch.float16)
    assert target.run("add", half, half).view(torch.int16).item() == 2


def test_any_nonzero_byte_is_true(target):
    flags = tensor(target, [2, 1], torch.uint8).view(torch.bool)
    assert target.run("bitwise_and_reduce", flags).view(torch.uint8).item() == 1
    assert target.run("bitwise_xor_reduce", flags).view(torch.uint8).item() == 0
    assert target.run("sum", flags).item() == 2
    assert target.run("sum", flags, dtype=torch.float32).item() == 2


@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_ties_go_to_the_first(target, op):
    assert target.run(op, torch.ones(100000, device=target.device)).item() == 0
    assert not target.run(op, torch.ones(5000, 24, device=target.device), 0).any()


def test_empty_dims(target):
    empty = torch.empty(3, 0, dtype=torch.int32, device=target.device)
    for op, value in (
        ("sum", 0),
        ("prod", 1),
        ("bitwise_or_reduce", 0),
        ("bitwise_and_reduce", -1),
        ("all", True),
    ):
        assert target.run(op, empty, 1).tolist() == [value] * 3
    for dtype in (torch.bool, torch.uint8, torch.uint64):
        target.check("bitwise_and_reduce", empty.to(dtype), dim=1)
    assert target.run("mean", empty.float(), 1).isnan().all()
    with pytest.raises(IndexError, match="non-zero size"):
        target.run("amax", empty, 1)
    assert target.run("amax", empty.t(), 1).shape == (0,)


def test_the_norm_of_one_element_does_not_overflow(target):
    column = tensor(target, [[-1e30], [1e-30]])
    assert_same_bits(target.run("vector_norm", column, dim=1), column[:, 0].abs())


@pytest.mark.parametrize(
    "source", [torch.bool, torch.int8, torch.int64, torch.float16, torch.float64], ids=name_of
)
def test_dtype_converts_the_elements_first(target, source):
    input = (torch.rand(5, 40) * 100 * (torch.rand(5, 40) > 0.02)).to(source).to(target.device)
    for dtype in (torch.bool, *INTEGERS[::2], *FLOATS):
        target.check("sum", input, dim=1, dtype=dtype)
    for dtype in (torch.bool, torch.int16):
        target.check("prod", input[:, :4], dim=1, dtype=dtype)


def test_nansum_drops_nan_before_it_converts(target):
    assert target.run("nansum", tensor(target, [math.nan, 2.5, 1.5]), dtype=torch.int32).item() == 3


@pytest.mark.parametrize(
    ("dtype", "half_ulp"), [(torch.float16, 2**-11), (torch.bfloat16, 2**-8)], ids=name_of
)
def test_16_bit_floats_are_reached_through_float32(target, dtype, half_ulp):
    """One rounding, as newer versions of torch make, would round these up."""
    wide = torch.tensor([1 + half_ulp + 2**-30], dtype=torch.float64, device=target.device)
    assert target.run("sum", wide, dtype=dtype) == 1
    for scalar in (wide[0], wide[0].cpu()):
        assert target.run("add", torch.zeros(1, dtype=dtype, device=target.device), scalar) == 1
    large = torch.tensor([2**40 + 2**32 + 1], device=target.device)
    assert target.run("sum", large, dtype=torch.bfloat16) == 2**40
