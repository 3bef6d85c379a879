"""Products against the oracle, and against themselves in other batches, layouts and tiles."""

import itertools
import math
from unittest import mock

import oracle
import pytest
import torch
from support import FLOATS, Fenced, Target, assert_same_bits, name_of, randn, replanning, threads, watching

import torch_reduce_ops as redux
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._operators.tile_check import KINDS, disagreeing_tiles

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


@each_dtype
def test_shapes(target, dtype):
    target.require("matmul", dtype, oracle=True)
    shapes = [
        ((5, 70), (70, 9)),
        ((2, 3, 9, 17), (3, 17, 8)),
        ((17,), (2, 17, 5)),
        ((70, 24), (24,)),
        ((9,), (9,)),
    ]
    shapes += [((2, 1, 2, 3, 4), (3, 1, 4, 5)), ((3, 0), (0, 4)), ((0, 3), (3, 4)), ((0, 2, 3), (3, 4))]
    for left, right in [*shapes, ((2, 0, 0, 3, 4), (2, 0, 0, 4, 5))]:
        target.check("matmul", randn(target, dtype, *left), randn(target, dtype, *right))
    x, weight = randn(target, dtype, 2, 7, 24), randn(target, dtype, 10, 24)
    for bias in ((10,), (), (7, 1), (2, 7, 10)):
        target.check("linear", x, weight, randn(target, dtype, *bias))
    target.check("linear", x, weight[0], randn(target, dtype))


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)
def test_past_the_edges_of_tiles(kernel_target, dtype):
    kernel_target.require("linear", dtype, oracle=True)
    for rows, columns, depth in [
        (410, 270, 40),
        (25, 65, 1100),
        (2, 2100, 70),
        (300, 3, 257),
        (70, 33, 1001),
        (3, 70, 256),
    ]:
        x, weight = randn(kernel_target, dtype, rows, depth), randn(kernel_target, dtype, columns, depth)
        kernel_target.check("linear", x, weight, weight[:, 0])
        kernel_target.check("matmul", x.T.contiguous().T, weight.T.contiguous())


def test_tma_in_the_interpreter(target):
    """Each way of storing, operands that are copied for it, and programs that take several tiles."""
    if not target.interpreted:
        pytest.skip("an H100 takes that kernel in every test")
    from torch_reduce_ops._operators.products import triton

    hopper = DeviceInfo(2, 90, 0, shared_bytes=227 << 10)
    with replanning(), mock.patch.object(triton, "target_of", lambda _: hopper):
        for rows, columns, depth in [(1, 72, 16), (3, 9, 513), (70, 9, 8), (250, 504, 8)]:
            x, weight = (
                randn(target, torch.float16, rows, depth),
                randn(target, torch.float16, columns, depth),
            )
            assert "by TMA" in redux.explain("linear", x, weight).kernel
            target.check("linear", x, weight, weight[:, 0])
            target.check("matmul", x.T.contiguous().T, weight.T.contiguous())
        for rows, depth, way in ((3, 128, "by TMA"), (20, 513, "from a copy")):
            x, weight = randn(target, torch.float32, rows, depth), randn(target, torch.float32, 33, depth)
            assert way in redux.explain("linear", x, weight).kernel
            target.check("linear", x, weight)


def test_every_depth(kernel_target):
    kernel_target.require("matmul")
    left, right = randn(kernel_target, torch.float32, 3, 300), randn(kernel_target, torch.float32, 300, 5)
    total = None
    for depth in range(1, 301):
        step = left[:, depth - 1 : depth], right[depth - 1 : depth]
        total = oracle.products.chain(*map(oracle.products.wide, step), total)
        assert_same_bits(redux.matmul(left[:, :depth], right[:depth]), torch.from_numpy(total), depth)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=name_of)
def test_runs_are_added_from_left_to_right(target, dtype):
    """Each run but the first sums to 2, by steps that a total of 2^25 would lose."""
    target.require("linear", dtype)
    if not target.fast and not target.on_gpu:
        pytest.skip("takes a step in Python for each element")
    x = torch.zeros(2, 2 * 32768 + 17, dtype=dtype, device=target.device)
    x[0, 32767], x[1, 0] = 2**24, 1
    x[0, [32768, 32784, 65536, 65552]] = 1
    weight, bias = torch.ones_like(x[:1]), x.new_tensor([-(2**24)])
    assert target.run("linear", x, weight, bias)[0].item() == 4
    if target.has_oracle("linear", dtype):
        target.check("linear", randn(target, dtype, 2, 32769), randn(target, dtype, 3, 32769))


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=name_of)
def test_special_values(target, dtype):
    target.require("matmul", dtype)
    limits = torch.finfo(dtype)
    positive = [
        0,
        limits.tiny * limits.eps,
        limits.tiny,
        limits.tiny**0.5,
        1 + limits.eps,
        limits.max,
        math.inf,
    ]
    values = torch.tensor([math.nan, *positive, *(-value for value in positive)], dtype=dtype)
    pairs = torch.cartesian_prod(values, values).to(target.device)
    target.check("matmul", pairs[::3], pairs[::4].T)
    tiny = torch.full((1, 1), limits.tiny, dtype=dtype, device=target.device)
    assert target.run("matmul", tiny, -tiny).signbit()  # No zeros that pad a tile may add to it.


def test_a_16_bit_product_accumulates_wide(target):
    target.require("matmul", torch.float16)
    x = torch.tensor([300.0, 300, 1, -300, -300], dtype=torch.float16, device=target.device)
    assert target.run("matmul", x, x.abs()).item() == 1


@pytest.mark.parametrize(
    ("dtype", "depth"), [*((dtype, 136) for dtype in FLOATS), (torch.float32, 512)], ids=name_of
)
def test_a_row_in_every_batch(kernel_target, dtype, depth):
    """On a GPU, deep float32 rows are taken one by one if they are few, and else from a copy."""
    kernel_target.require("linear", dtype)
    x, weight = randn(kernel_target, dtype, 8192, depth), randn(kernel_target, dtype, 200, depth)
    all_rows = redux.linear(x, weight, weight[:, 0])
    for rows in [*range(1, 301), 5000]:
        assert_same_bits(redux.linear(x[-rows:], weight, weight[:, 0]), all_rows[-rows:], rows)


def layouts(matrix):
    """Yields the same matrix transposed in memory, misaligned, stepped, and lazily negated."""

    def placed(step, offset, order):
        return Fenced(matrix, matrix.device, step, offset, order).out.copy_(matrix)

    yield from (
        placed(*layout) for layout in [(1, 0, (1, 0)), (1, 1, (0, 1)), (2, 0, (0, 1)), (1, 3, (1, 0))]
    )
    yield torch._neg_view(-matrix)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=name_of)
def test_every_layout(target, dtype):
    target.require("matmul", dtype)
    depth = 520 if target.backend == "triton" and target.on_gpu else 40  # Then TMA gets aligned copies.
    left, right = randn(target, dtype, 24, depth), randn(target, dtype, depth, 72)
    expected = target.run("matmul", left, right)
    for a, b in itertools.chain(
        zip(layouts(left), itertools.repeat(right)), zip(itertools.repeat(left), layouts(right))
    ):
        assert_same_bits(redux.matmul(a, b), expected, (a.stride(), b.stride()))
    assert "cop" not in redux.explain("matmul", right.T, left.T).kernel
    assert_same_bits(redux.matmul(right.T, left.T), expected.T)
    assert_same_bits(redux.matmul(left[:1].expand(5, 3, -1), right), expected[:1].expand(5, 3, -1))
    for step, offset, order in [(1, 1, (0, 1)), (2, 0, (1, 0))]:
        fenced = Fenced(expected, target.device, step, offset, order)
        assert_same_bits(redux.matmul(left, right, out=fenced.out), expected)
        fenced.assert_intact()


def test_any_number_of_threads():
    cpu = Target("cpu", "cpu")
    for rows, columns in [(1, 3000), (700, 700), (3000, 5)]:
        x, weight = torch.randn(rows, 600), torch.randn(columns, 600)
        expected = cpu.run("linear", x, weight)
        assert_same_bits(expected[-2:, -3:], oracle.expected("linear", x[-2:], weight[-3:]))
        for count in (1, 3, 7):
            with threads(count):
                assert_same_bits(cpu.run("linear", x, weight), expected)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)
def test_every_tile_gives_the_same_bits(target, dtype):
    if target.backend != "triton" or (target.interpreted and dtype != torch.bfloat16):
        pytest.skip("only Triton has tiles, and its interpreter is slow")
    for kind in KINDS:
        assert (
            disagreeing_tiles(kind, torch.device(target.device), dtype, 24 if target.interpreted else 272)
            == []
        )


def test_gradients_are_products_and_ordered_sums(target):
    target.require("linear")
    x, weight, bias = (
        randn(target, torch.float32, *shape).requires_grad_() for shape in [(3, 5, 7), (9, 7), (9,)]
    )
    grad = randn(target, torch.float32, 3, 5, 9)
    gradients, rows = (
        torch.autograd.grad(target.run("linear", x, weight, bias), (x, weight, bias), grad),
        grad.view(15, 9),
    )
    assert_same_bits(gradients[0], oracle.expected("matmul", grad, weight))
    assert_same_bits(gradients[1], oracle.expected("matmul", rows.T, x.view(15, 7)))
    assert_same_bits(gradients[2], oracle.expected("sum", rows, 0))


def test_over_65535_matrices(kernel_target):
    kernel_target.require("matmul")
    kernel_target.check("matmul", *randn(kernel_target, torch.float32, 2, 70000, 2, 2))


@pytest.mark.huge
def test_offsets_over_2_to_the_31(kernel_target):
    kernel_target.require("matmul", torch.bfloat16)
    storage = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=kernel_target.device)
    small = randn(kernel_target, torch.bfloat16, 3, 16)
    far_apart = storage.as_strided((3, 16), (2**30 + 8, 1)).copy_(small)
    assert_same_bits(redux.matmul(far_apart, far_apart.T), redux.matmul(small, small.T))
    assert_same_bits(redux.matmul(far_apart.T, far_apart), redux.matmul(small.T, small))


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=name_of)
@pytest.mark.parametrize("cut", ["rows", "columns", "depth"])
def test_the_grouped_product_is_one_product_for_each_group(target, dtype, cut):
    target.require("matmul", dtype)
    ends = [0, 3, 3, 140, 141, 205]
    parts = [*map(slice, [0, *ends], ends)]
    long, experts = randn(target, dtype, 208, 16), randn(target, dtype, len(ends), 16, 24)
    offsets = torch.tensor(ends, dtype=torch.int32, device=target.device)
    expected = torch.cat(
        [
            *(redux.matmul(long[part], experts[group]) for group, part in enumerate(parts)),
            experts[0, :3] * 0 + 0,
        ]
    )
    operands = long, experts
    if cut == "columns":
        operands, expected = (experts.mT, long.T.contiguous()), expected.T
    elif cut == "depth":
        operands, expected = (
            (long.T.contiguous(), long),
            torch.stack([redux.matmul(long[part].T, long[part]) for part in parts]),
        )
    with watching("_grouped_matmul") as ran:
        assert_same_bits(torch.ops.redux._grouped_matmul(*operands, offsets), expected)
    assert ran == [target.backend]
    torch.ops.redux._grouped_matmul(*operands, offsets)  # The next call with these layouts may run in C++.
    assert_same_bits(torch.ops.redux._grouped_matmul(*operands, offsets), expected)
    if not target.on_gpu:
        for bad in (offsets.flip(0), offsets + 4):
            with pytest.raises(RuntimeError, match="offsets must"):
                torch.ops.redux._grouped_matmul(*operands, bad)


@pytest.mark.parametrize(("groups", "rows"), [(300, 700), (3, 700), (0, 5)])
def test_the_grouped_product_with_many_groups_and_large_ones(target, groups, rows):
    """A GPU has other tiles for small and for large groups, and looks 256 offsets up at a time."""
    target.require("matmul", torch.bfloat16)
    width = 264 if target.on_gpu else 8
    if target.interpreted and groups > 256:
        pytest.skip("too large for Triton's interpreter")
    ends = torch.randint(rows - 2, (groups,)).sort().values.tolist()
    offsets, parts = (
        torch.tensor(ends, dtype=torch.int32, device=target.device),
        [*map(slice, [0, *ends], ends)],
    )
    x, experts = (
        randn(target, torch.bfloat16, rows, width),
        randn(target, torch.bfloat16, groups, width, width),
    )
    expected = torch.zeros_like(x)
    for part, expert in zip(parts, experts, strict=True):
        expected[part] = redux.matmul(x[part], expert)
    for _ in range(2):  # The second result takes the first one's memory.
        assert_same_bits(found := torch.ops.redux._grouped_matmul(x, experts, offsets), expected)
        found.fill_(math.nan)
        del found
    for part, gradient in zip(parts, torch.ops.redux._grouped_matmul(x.T, x, offsets), strict=True):
        assert_same_bits(gradient, redux.matmul(x[part].T, x[part]))
