"""The private operators behind torch's scatters, on each backend."""

import itertools
from unittest import mock

import pytest
import torch
from oracle import scatter as oracle
from support import (
    FLOATS,
    Fenced,
    assert_same_bits,
    calls_in_python,
    name_of,
    plan_of,
    randn,
    replanning,
    threads,
)

from torch_reduce_ops._operators.groups.scatter.triton import tuning


def call_twice(target, op, *arguments, reset=lambda: None):
    """Returns the result of a repeated call, which must stay in C++ on a compiled backend."""
    target.require(op)
    overload = getattr(torch.ops.redux, op)
    assert plan_of(op, *arguments, backend=target.backend).selector.choices[0].backend == target.backend
    result = overload(*arguments)
    if target.backend == "reference" or target.interpreted:
        return result
    reset()
    calls_before = calls_in_python()
    result = overload(*arguments)
    assert calls_in_python() == calls_before
    return result


def scatter(target, table, index, values, dim, like="scatter", op="sum", include_self=True, scale=1.0):
    """Changes `table` in place, and returns it."""
    arguments, before = (table, index, values, dim, like, op, include_self, scale), table.clone()
    call_twice(target, "_scatter_", *arguments, reset=lambda: table.copy_(before))
    return table


def random_index(target, size, *shape, dtype=torch.int64):
    return torch.randint(size, shape, dtype=dtype).to(target.device)


@pytest.mark.parametrize(
    ("op", "include_self", "dtype"),
    [
        (*options, dtype)
        for options, dtype in zip(
            itertools.product(["sum", "mean", "prod"], [True, False]), FLOATS * 2, strict=False
        )
    ],
    ids=name_of,
)
def test_each_reduction_of_values_and_of_rows(target, op, include_self, dtype):
    table, values = randn(target, dtype, 6, 8), randn(target, dtype, 21, 8)
    index, rows = random_index(target, 5, 21, 8), random_index(target, 5, 21, dtype=torch.int32)
    expected = oracle.scatter_reduce(table, 0, index, values, op, include_self)
    assert_same_bits(scatter(target, table.clone(), index, values, 0, "scatter", op, include_self), expected)
    expected = oracle.index_reduce(table, 0, rows, values, op, include_self)
    assert_same_bits(scatter(target, table.clone(), rows, values, 0, "index_add", op, include_self), expected)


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
    table, values = randn(target, torch.float32, lines, size), randn(target, torch.float32, lines, entries)
    index = random_index(target, size, lines, entries)
    expected = oracle.scatter_reduce(table, 1, index, values)
    assert_same_bits(scatter(target, table, index, values, 1), expected)


@pytest.mark.parametrize("size", [1, 3, 90, 256, 70_000])
def test_the_radix_sort(target, size):
    """Short lines take it here, so that Triton's interpreter reaches it too."""
    table, values = randn(target, torch.float32, 2, size), randn(target, torch.float32, 2, 40)
    index = random_index(target, size, 2, 40)
    limits = dict.fromkeys(
        ["LONGEST_RANKED_LINE_ENTRIES", "MOST_RANKED_PAIRS_OF_ONE_LINE", "MOST_RANKED_PAIRS_OF_LINES"], 0
    )
    with replanning(), mock.patch.multiple(tuning, SORT_BLOCK_ENTRIES=32, **limits):
        for lines in (slice(1), slice(2)):
            expected = oracle.scatter_reduce(table[lines], 1, index[lines], values[lines])
            assert_same_bits(scatter(target, table[lines].clone(), index[lines], values[lines], 1), expected)


@pytest.mark.parametrize(
    ("dim", "step", "offset", "order"),
    [(0, 1, 1, None), (1, 2, 0, None), (2, 1, 0, (2, 0, 1)), (1, 3, 1, (1, 2, 0))],
)
def test_any_layout_and_nothing_outside_it_is_written(target, dim, step, offset, order):
    table, values = (
        randn(target, torch.float16, 4, 5, 8),
        randn(target, torch.float16, 8, 5, 4).permute(2, 1, 0),
    )
    for like, index, expect in [
        ("scatter", random_index(target, 4, 3, 4, 7), oracle.scatter_reduce),
        ("index_add", random_index(target, 4, 2 * table.shape[dim])[::2], oracle.index_reduce),
    ]:
        fenced = Fenced(table, target.device, step, offset, order)
        scatter(target, fenced.out.copy_(table), index, values, dim, like, scale=0.3)
        assert_same_bits(fenced.out, expect(table, dim, index, values, "sum", True, 0.3))
        fenced.assert_intact()


def test_special_values_stay_in_their_own_destination(target):
    table = torch.tensor([-0.0, -0.0, 1, 1, torch.nan, 1], device=target.device)
    values = torch.tensor([-0.0, torch.inf, -torch.inf, torch.inf, 2, 1e-45], device=target.device)
    index = torch.tensor([1, 2, 2, 3, 4, -1], device=target.device)
    expected = torch.tensor([-0.0, -0.0, torch.nan, torch.inf, torch.nan, 1])
    assert_same_bits(scatter(target, table, index, values, 0, "index_put"), expected)


def test_dims_that_do_not_merge_are_copied(target):
    table = randn(target, torch.float32, 4, 4, 4, 4, 4)
    values, index = randn(target, torch.float32, 3, 3, 3, 3, 3), random_index(target, 4, 2, 2, 2, 2, 2)
    expected = oracle.scatter_reduce(table, 0, index, values)
    arguments = index, values, 0, "scatter", "sum", True, 1.0
    assert "copy" in plan_of("_scatter_", table, *arguments).program.name
    assert_same_bits(call_twice(target, "_scatter", table, *arguments), expected)
    assert_same_bits(scatter(target, table, index, values, 0), expected)
    index = random_index(target, 4, 3, 3, 3)[:, :2, :2]
    assert_same_bits(call_twice(target, "_last_writes", index, 0, 4), oracle.last_writes(index, 0, 4))


def test_no_entries(target):
    table, index = randn(target, torch.float32, 4), random_index(target, 4, 0)
    assert_same_bits(scatter(target, table.clone(), index, table[:0], 0), table)
    assert call_twice(target, "_last_writes", index, 0, 4).shape == (0,)


@pytest.mark.parametrize("wrong", [-1, 4, 2**40])
@pytest.mark.parametrize("shape", [(3,), (2, 2, 2, 2, 2)], ids=["in place", "through copies"])
def test_an_index_out_of_range_writes_nothing(target, wrong, shape):
    """The call has run before, so C++ tries it first."""
    if target.on_gpu and target.backend != "reference":
        pytest.skip("it trips a device-side assertion")
    table, ones = torch.zeros([4] * len(shape), device=target.device), torch.ones(shape, device=target.device)
    index = random_index(target, 4, *shape)
    before = scatter(target, table, index, ones, 0).clone()
    index.view(-1)[-1] = wrong
    with pytest.raises(IndexError, match=f"index {wrong} is out of bounds for a dimension of size 4"):
        torch.ops.redux._scatter_(table, index, ones, 0, "scatter", "sum", True, 1.0)
    assert_same_bits(table, before)


@pytest.mark.parametrize(
    ("method", "entries", "size", "slices"),
    [
        ("shared sort", 100, 30, 3),
        ("open trees", 9000, 3, 1),
        ("counting sort", 100, 30, 1),
        ("radix sort", 3000, 9000, 1),
        ("radix sort", 100, 300, 1),
        ("radix sort", 16, 33, 1),
        ("radix sort", 5, 300, 1),
        ("shared sort", 100, 3000, 3),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=name_of)
def test_each_method_of_the_cpu(method, entries, size, slices, dtype):
    table, values = torch.randn(size, slices).to(dtype), torch.randn(entries, slices).to(dtype)
    arguments = table, torch.randint(size, (entries,)), values, 0, "index_add", "mean", True, 0.5
    assert plan_of("_scatter_", *arguments, backend="cpu").program.name == method
    expected = oracle.index_reduce(table, 0, arguments[1], values, "mean", True, 0.5)
    assert_same_bits(torch.ops.redux._scatter(*arguments), expected)


def test_any_number_of_threads():
    table, values, index = torch.randn(500, 40), torch.randn(30_000, 40), torch.randint(500, (30_000, 40))
    for like, entries in (("scatter", index), ("index_add", index[:, 0])):
        results = []
        for count in (1, 2, 7):
            with threads(count):
                results.append(torch.ops.redux._scatter(table, entries, values, 0, like, "sum", True, 1.0))
            assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize(
    ("shape", "dim", "size"),
    [((9,), 0, 4), ((3, 40), 1, 10**12), ((40, 3), 0, 30), ((2, 300, 2), 1, 900), ((100_000,), 0, 300_000)],
)
def test_last_writes(target, shape, dim, size):
    if shape[0] > 300:
        target.skip_if_interpreted()
    pool = torch.randint(-size, size, (shape[dim] // 2,))
    index = pool[torch.randint(len(pool), shape)].to(target.device)
    assert_same_bits(
        call_twice(target, "_last_writes", index, dim, size), oracle.last_writes(index, dim, size)
    )
