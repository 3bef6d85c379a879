"""Seeded Hypothesis cases over shapes, strides, dims and dtypes."""

import math

import oracle
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support import NUMBERS, OPS_AND_DTYPES, Fenced, strided

SIZES = st.one_of(st.integers(1, 9), st.sampled_from([0, 1, 2, 16, 17, 32, 48, 100, 257, 1024, 4099, 9000]))
SHAPES = st.lists(SIZES, max_size=5).filter(lambda shape: math.prod(max(n, 1) for n in shape) <= 150_000)


@st.composite
def strides_for(draw, shape):
    """Dense in some order of the dims, now and then padded, stepped or expanded."""
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    strides, span = [0] * len(shape), 1
    for dim in reversed(order):
        change = draw(st.sampled_from(["none"] * 5 + ["padded", "stepped", "expanded"]))
        if change != "expanded":
            strides[dim] = span * (2 if change == "stepped" else 1)
            span = strides[dim] * max(shape[dim], 1) + (draw(st.integers(1, 16)) if change == "padded" else 0)
    return tuple(strides)


def draw_input(data, op, dtype, device, shape, length=1):
    offset = data.draw(st.sampled_from([0, 0, 1, 3, 8]))
    return strided(op, dtype, device, shape, data.draw(strides_for(shape)), offset, length)


def check_both_forms(data, target, op, *inputs, **options):
    result = target.check(op, *inputs, **options)
    if data.draw(st.booleans()):
        order = data.draw(st.permutations(range(result.dim())))
        fenced = Fenced(
            result, target.device, data.draw(st.integers(1, 2)), data.draw(st.integers(0, 3)), order
        )
        target.check(op, *inputs, out=fenced.out, **options)
        fenced.assert_intact()
    return result


def run_cases(target, part, case):
    limits = settings(
        max_examples=100 if target.fast else 12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    seed(part)(limits(given(st.data())(case)))()


@pytest.mark.parametrize("part", range(8))
def test_reductions(target, part):
    def case(data):
        torch.manual_seed(part)
        op, dtype = data.draw(st.sampled_from(OPS_AND_DTYPES))
        shape = data.draw(SHAPES)
        if op not in (*oracle.BITWISE, "sum", "nansum", "prod", "mean", "any", "all"):
            shape = [max(size, 1) for size in shape]
        rank = max(len(shape), 1)
        one = st.integers(-rank, rank - 1)
        several = st.lists(one, max_size=rank, unique_by=lambda dim: dim % rank)
        dim = data.draw(
            st.one_of(one, st.none()) if op.startswith("arg") else st.one_of(one, several, st.none())
        )
        length = math.prod(
            shape[each] for each in ([dim] if isinstance(dim, int) else dim or range(rank)) if shape
        )
        input = draw_input(data, op, dtype, target.device, shape, length)
        check_both_forms(data, target, op, input, dim=dim, keepdim=data.draw(st.booleans()))

    run_cases(target, part, case)


@pytest.mark.parametrize("part", range(3))
def test_add(target, part):
    def case(data):
        torch.manual_seed(part)
        shape, dtype = data.draw(SHAPES), data.draw(st.sampled_from(NUMBERS))
        inputs = []
        for _ in range(2):
            own = [data.draw(st.sampled_from([size] * 4 + [1])) for size in shape]
            inputs.append(
                draw_input(data, "add", dtype, target.device, own[data.draw(st.sampled_from([0, 0, 1])) :])
            )
        assert check_both_forms(data, target, "add", *inputs).stride() == torch.add(*inputs).stride()

    run_cases(target, part, case)
