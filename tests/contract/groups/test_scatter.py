"""The private operators behind torch's scatters, on each backend."""

import itertools
from unittest import mock

import pytest
import torch
from oracle import scatter as oracle
from support import FLOATS, Fenced, assert_same_bits, name_of, randn, replanning, threads, watching

from torch_reduce_ops._backends.triton import tuning


def scatter(target, held, index, values, dim, like="scatter", op="sum", include_self=True, scale=1.0):
    target.require("_scatter_")
    with watching("_scatter_") as ran:
        torch.ops.redux._scatter_(held, index, values, dim, like, op, include_self, scale)
    assert ran == [target.backend]
    return held


def places(target, size, *shape, dtype=torch.int64):
    return torch.randint(size, shape, dtype=dtype).to(target.device)


@pytest.mark.parametrize(
    ("op", "include_self", "dtype"),
    [
        (*each, dtype)
        for each, dtype in zip(
            itertools.product(["sum", "mean", "prod"], [True, False]), FLOATS * 2, strict=False
        )
    ],
    ids=name_of,
)
def test_each_reduction_of_values_and_of_rows(target, op, include_self, dtype):
    held, values = randn(target, dtype, 6, 8), randn(target, dtype, 21, 8)
    index, rows = places(target, 5, 21, 8), places(target, 5, 21, dtype=torch.int32)
    expected = oracle.scatter_reduce(held, 0, index, values, op, include_self)
    assert_same_bits(scatter(target, held.clone(), index, values, 0, "scatter", op, include_self), expected)
    expected = oracle.index_reduce(held, 0, rows, values, op, include_self)
    assert_same_bits(scatter(target, held.clone(), rows, values, 0, "index_add", op, include_self), expected)


@pytest.mark.parametrize(
    ("entries", "size", "lines"),
    [
        (1, 1, 1),
        (127, 3, 2),
        (129, 1000, 3),
        (300, 2, 1),
        (9000, 1, 1),
        (20_000, 3, 1),
        (20_000, 50_000, 1),
        (9000, 40, 2),
        (17 * 1024, 256, 1),
        (1_100_000, 300, 1),
    ],
)
def test_groups_of_any_length(target, entries, size, lines):
    if entries > 300:
        target.skip_if_interpreted()
    held, values = randn(target, torch.float32, lines, size), randn(target, torch.float32, lines, entries)
    index = places(target, size, lines, entries)
    expected = oracle.scatter_reduce(held, 1, index, values)
    assert_same_bits(scatter(target, held, index, values, 1), expected)


@pytest.mark.parametrize("size", [1, 3, 90, 256, 70_000])
def test_the_way_of_long_lines(target, size):
    """A short line takes it here, so that Triton's interpreter reaches it too."""
    held, values = randn(target, torch.float32, 2, size), randn(target, torch.float32, 2, 40)
    index = places(target, size, 2, 40)
    limits = dict.fromkeys(["LONGEST_RANKED_LINE", "MOST_RANKED_PAIRS", "MOST_RANKED_PAIRS_OF_LINES"], 0)
    with replanning(), mock.patch.multiple(tuning, SORT_BLOCK=32, **limits):
        for lines in (slice(1), slice(2)):
            expected = oracle.scatter_reduce(held[lines], 1, index[lines], values[lines])
            assert_same_bits(scatter(target, held[lines].clone(), index[lines], values[lines], 1), expected)


@pytest.mark.parametrize(
    ("dim", "step", "offset", "order"),
    [(0, 1, 1, None), (1, 2, 0, None), (2, 1, 0, (2, 0, 1)), (1, 3, 1, (1, 2, 0))],
)
def test_any_layout_and_nothing_outside_it_is_written(target, dim, step, offset, order):
    held, values = (
        randn(target, torch.float16, 4, 5, 8),
        randn(target, torch.float16, 8, 5, 4).permute(2, 1, 0),
    )
    for like, index, expect in [
        ("scatter", places(target, 4, 3, 4, 7), oracle.scatter_reduce),
        ("index_add", places(target, 4, 2 * held.shape[dim])[::2], oracle.index_reduce),
    ]:
        fenced = Fenced(held, target.device, step, offset, order)
        scatter(target, fenced.out.copy_(held), index, values, dim, like, scale=0.3)
        assert_same_bits(fenced.out, expect(held, dim, index, values, "sum", True, 0.3))
        fenced.assert_intact()


def test_special_values_stay_in_their_own_place(target):
    held = torch.tensor([-0.0, -0.0, 1, 1, torch.nan, 1], device=target.device)
    values = torch.tensor([-0.0, torch.inf, -torch.inf, torch.inf, 2, 1e-45], device=target.device)
    index = torch.tensor([1, 2, 2, 3, 4, -1], device=target.device)
    expected = torch.tensor([-0.0, -0.0, torch.nan, torch.inf, torch.nan, 1])
    assert_same_bits(scatter(target, held, index, values, 0, "index_put"), expected)


@pytest.mark.parametrize("wrong", [-1, 4, 2**40])
def test_an_index_out_of_range_writes_nothing(target, wrong):
    if target.on_gpu and target.backend != "reference":
        pytest.skip("it trips a device-side assertion")
    held, ones = torch.zeros(4, device=target.device), torch.ones(3, device=target.device)
    scatter(target, held, torch.tensor([0, 1, 2], device=target.device), ones, 0)
    with pytest.raises(IndexError, match="out of bounds"):
        torch.ops.redux._scatter_(
            held, held.new_tensor([0, 1, wrong]).long(), ones, 0, "scatter", "sum", True, 1.0
        )
    assert held.tolist() == [1, 1, 1, 0]


def test_any_number_of_threads():
    held, values, index = torch.randn(500, 40), torch.randn(30_000, 40), torch.randint(500, (30_000, 40))
    for like, given in (("scatter", index), ("index_add", index[:, 0])):
        found = []
        for count in (1, 2, 7):
            with threads(count):
                found.append(torch.ops.redux._scatter(held, given, values, 0, like, "sum", True, 1.0))
            assert_same_bits(found[-1], found[0])


@pytest.mark.parametrize(
    ("shape", "dim", "size"),
    [((9,), 0, 4), ((3, 40), 1, 10**12), ((40, 3), 0, 30), ((2, 300, 2), 1, 900), ((100_000,), 0, 300_000)],
)
def test_last_writes(target, shape, dim, size):
    target.require("_last_writes")
    if shape[0] > 300:
        target.skip_if_interpreted()
    pool = torch.randint(-size, size, (shape[dim] // 2,))
    index = pool[torch.randint(len(pool), shape)].to(target.device)
    with watching("_last_writes") as ran:
        assert_same_bits(torch.ops.redux._last_writes(index, dim, size), oracle.last_writes(index, dim, size))
    assert ran == [target.backend]
