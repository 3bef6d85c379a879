"""Each group against the plain reduction of its rows."""

import math

import numpy as np
import oracle
import pytest
import torch
from oracle.reduce import BITWISE
from samples import DTYPES, sample
from support import Fenced, Target, assert_same_bits, name_of, replanning, run_python, threads

import torch_reduce_ops as redux

OPS = [op for op in DTYPES if not op.startswith("arg")]
each_width = pytest.mark.parametrize("width", [1, 24])


def check_both(target, op, input, lengths, dim=0, **options):
    """As consecutive groups, and shuffled together."""
    target.require("group_reduce")
    input, lengths = input.to(target.device), torch.tensor(lengths, device=target.device)
    target.check("segment_reduce", op, input, torch.cat([lengths[:1] * 0, lengths.cumsum(0)]), dim, **options)
    index = torch.repeat_interleave(lengths).int()
    target.check("group_reduce", op, input, index[torch.randperm(len(index))], len(lengths), dim, **options)


@pytest.mark.parametrize("op", OPS)
def test_every_reduction_and_dtype(target, op):
    lengths = [3, 0, 1, 130, 17]
    for number, dtype in enumerate(
        DTYPES[op] if target.fast else DTYPES[op][OPS.index(op) % 3 :: 3 + 4 * target.interpreted]
    ):
        for width in (2, 9) if target.fast else [(2, 9)[number % 2]]:
            check_both(target, op, sample(op, dtype, (sum(lengths), width), 20), lengths)


@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        ("sum", torch.bfloat16, {"dtype": torch.float32}),
        ("sum", torch.float64, {"dtype": torch.float16}),
        ("sum", torch.int32, {"dtype": torch.int8}),
        ("mean", torch.int64, {"dtype": torch.float64}),
        ("vector_norm", torch.float32, {"ord": 1}),
        ("vector_norm", torch.float16, {"ord": math.inf}),
    ],
    ids=name_of,
)
def test_options(target, op, dtype, options):
    check_both(target, op, sample("sum", dtype, (40,)), [0, 1, 39], **options)


@each_width
def test_every_length(kernel_target, width):
    lengths = [*range(301), 8191, 8192, 8193, 0, 32767, 32768 + 129]
    check_both(kernel_target, "sum", sample("sum", torch.float32, (sum(lengths), width)), lengths)


def test_a_long_group_that_starts_anywhere(target):
    lengths = [77, 8192 + 3 * 128 + 5, 200]
    target.require("segment_reduce")
    input = sample("sum", torch.float32, (sum(lengths),)).to(target.device)
    target.check("segment_reduce", "sum", input, torch.tensor([0, *lengths], device=target.device).cumsum(0))


def test_special_values(target):
    values = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0, 1e-45, 1e30, 1e-30])
    input = torch.cat([values, torch.cartesian_prod(values, values).flatten()])
    for op in ("sum", "amax", "vector_norm"):
        check_both(target, op, input, [1] * 8 + [2] * 64)


def test_an_empty_group_gets_the_identity(target):
    target.require("group_reduce")
    nothing = torch.empty(0, device=target.device)
    for op, identity in {"amax": -math.inf, "amin": math.inf, "mean": math.nan, "prod": 1, "sum": 0}.items():
        assert_same_bits(
            target.run("group_reduce", op, nothing, nothing.long(), 2), nothing.new_full((2,), identity)
        )
    assert target.run("segment_reduce", "sum", nothing, nothing.new_zeros(1).long()).shape == (0,)


@each_width
def test_skew(kernel_target, width):
    kernel_target.require("group_reduce")
    count = 1_000_000 // width
    input = sample("sum", torch.float32, (count, width)).to(kernel_target.device)
    positions = torch.arange(count + 1, device=input.device)
    assert_same_bits(redux.segment_reduce("sum", input, positions), input + 0)
    assert_same_bits(redux.group_reduce("sum", input, positions[:-1].flip(0), count), input.flip(0) + 0)
    expected = torch.cat([torch.zeros(2, width), oracle.expected("sum", input, 0, True)])
    assert_same_bits(redux.segment_reduce("sum", input, positions[[0, 0, 0, -1]]), expected)
    assert_same_bits(redux.group_reduce("sum", input, positions[:-1] * 0 + 2, 3), expected)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_every_layout(target, dim):
    target.require("segment_reduce")
    input = sample("sum", torch.bfloat16, (5, 6, 16)).to(target.device)
    offsets = torch.tensor([1, 9, 2, 9, 5], device=target.device)[::2]
    expected = target.check("segment_reduce", "sum", input, offsets, dim)
    layouts = [(1, 1, None), (2, 0, None), (1, 0, (2, 0, 1))]
    for view in (
        *(Fenced(input, target.device, *layout).out.copy_(input) for layout in layouts),
        torch._neg_view(-input),
    ):
        assert_same_bits(redux.segment_reduce("sum", view, offsets, dim), expected)


@pytest.mark.parametrize("op", BITWISE)
def test_bitwise_groups_are_those_of_numpy(device, op):
    input, index = sample(op, torch.int64, (5000,), 50), torch.randint(100, (5000,))
    expected = np.full(100, BITWISE[op].identity)
    BITWISE[op].at(expected, index.numpy(), input.numpy())
    assert redux.group_reduce(op, input.to(device), index.to(device), 100).tolist() == expected.tolist()
    offsets = torch.arange(71) ** 2
    actual = redux.segment_reduce(op, input.to(device), offsets.to(device))
    assert actual.tolist() == BITWISE[op].reduceat(input.numpy(), offsets.numpy())[:-1].tolist()


@each_width
def test_any_number_of_threads(width):
    lengths = [5, 30000, *[7] * 600]
    for count in (1, 3, 7):
        with threads(count):
            check_both(
                Target("cpu", "cpu"), "sum", sample("sum", torch.float32, (sum(lengths), width)), lengths
            )


@pytest.mark.huge
def test_offsets_over_2_to_the_31(kernel_target):
    kernel_target.require("group_reduce")
    small = sample("sum", torch.uint8, (3, 16)).to(kernel_target.device)
    far_apart = small.new_empty(2**31 + 64).as_strided((3, 16), (2**30 + 16, 1)).copy_(small)
    kernel_target.check("group_reduce", "sum", far_apart, torch.tensor([1, 0, 1], device=small.device), 2)
    kernel_target.check("cumsum", far_apart, 0)


BAD_GROUPS = [
    ("group_reduce", [0, 1, 3], (3,), IndexError),
    ("group_reduce", [0, -1, 2], (3,), IndexError),
    ("group_reduce", [0, 2**40, 2], (3,), IndexError),
    ("group_reduce", [0, 0, 0], (0,), IndexError),
    ("segment_reduce", [0, 2, 1], (), RuntimeError),
    ("segment_reduce", [-1, 2], (), IndexError),
    ("segment_reduce", [0, 2**40], (), IndexError),
]


@pytest.mark.parametrize(("name", "grouping", "size", "error"), BAD_GROUPS, ids=name_of)
def test_bad_groups(target, name, grouping, size, error):
    target.require(name)
    if (target.backend, target.device) != ("triton", "cuda"):
        with pytest.raises(error, match=r"out of bounds|decrease"):
            getattr(redux, name)(
                "sum", torch.ones(3, device=target.device), torch.tensor(grouping).to(target.device), *size
            )
        return
    script = f"""
        import torch, torch_reduce_ops as redux
        redux.{name}("sum", torch.ones(3).cuda(), torch.tensor({grouping}).cuda(), *{size})
        torch.cuda.synchronize()
    """
    assert "device-side assert" in run_python(script=script, check=False).stderr


@each_width
@pytest.mark.parametrize("lines", [0, 1])
@pytest.mark.parametrize(("name", "grouping", "size", "error"), BAD_GROUPS[:3] + BAD_GROUPS[4:], ids=name_of)
def test_a_repeated_call_refuses_bad_groups_with_the_same_error(name, grouping, size, error, lines, width):
    """C++ skips a program's checks, so the CPU's kernels must notice, even where there is no result."""
    input, bad, messages = torch.ones(lines, 3, width), torch.tensor(grouping), []
    with replanning():
        for _ in range(2):
            with pytest.raises(error) as raised:
                getattr(redux, name)("amax", input, bad, *size, 1)
            messages.append(str(raised.value))
            getattr(redux, name)("amax", input, torch.zeros_like(bad), *size, 1)
    assert messages[0] == messages[1]


def test_calls_with_copies_and_empty_calls(target):
    """`check` also makes sure that a repeat stays in C++."""
    input = sample("sum", torch.int32, (6, 4, 4)).to(target.device)[:, :3, :3]
    index = torch.tensor([2, 9, 0, 9, 2, 9, 1, 9, 0, 9, 2, 9], dtype=torch.int32, device=target.device)[::2]
    for rows in (input, input[:, :0]):
        target.check("group_reduce", "sum", rows, index, 4, dtype=torch.int8)
        target.check("segment_reduce", "sum", rows, index[1:3], dtype=torch.int8)


@pytest.mark.parametrize("size", [255, 256, 257, 65536, 65537])
def test_as_many_groups_as_a_sort_key_has_values(kernel_target, size):
    index = torch.tensor([size - 1, 0, size // 2, size - 1, size // 2 - 1], device=kernel_target.device)
    values = torch.arange(1.0, 41, device=index.device).view(5, 8)
    expected = values.new_zeros(size, 8).index_add_(0, index, values)
    assert_same_bits(kernel_target.run("group_reduce", "sum", values, index, size), expected)
