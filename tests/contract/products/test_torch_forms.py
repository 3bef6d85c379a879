"""The private operators behind torch's `addmm` and its kin, and products with few results."""

import pytest
import torch
from oracle import products as oracle
from support import FLOATS, assert_same_bits, name_of, randn, threads, watching

import torch_reduce_ops as redux

SHAPES = {
    "_addmm": [(20, 40), (40, 17), (17,)],
    "_addmv": [(20, 40), (40,), (20,)],
    "_baddbmm": [(2, 3, 40), (2, 40, 5), (3, 1)],
}


def run(target, op, *inputs, **factors):
    with watching(op) as ran:
        result = getattr(torch.ops.redux, op)(*inputs, **factors)
    assert ran == [target.backend]
    return result


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("op", SHAPES)
def test_alpha_and_beta_come_before_the_only_rounding(target, op, dtype):
    target.require("matmul", dtype, oracle=True)
    left, right, bias = (randn(target, dtype, *shape) for shape in SHAPES[op])
    for beta, alpha in [(1, 1), (-0.3, 0.7)]:
        actual = run(target, op, left, right, bias, beta=beta, alpha=alpha)
        assert_same_bits(actual, oracle.scaled_product(bias, left, right, beta, alpha))


def test_a_term_whose_factor_is_zero_is_not_read(target):
    target.require("matmul")
    ones = torch.ones(3, 3, device=target.device)
    assert run(target, "_addmm", ones * torch.nan, ones, ones, beta=2, alpha=0).eq(2).all()
    assert run(target, "_addmm", ones, ones, ones * torch.nan, beta=0, alpha=2).eq(6).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize(
    ("batch", "size", "depth"), [(1, 1, 70_001), (19, 1, 130), (1, 3, 66_000), (40, 3, 3)]
)
def test_few_results(target, dtype, batch, size, depth):
    """Their runs, or their matrices, are shared out differently from those of a large product."""
    target.require("matmul", dtype, oracle=True)
    if depth > 130:
        target.skip_if_interpreted()
        if target.backend == "reference":
            pytest.skip("it has one way for every shape, and is slow")
    target.check("matmul", randn(target, dtype, batch, size, depth), randn(target, dtype, batch, depth, size))


def test_a_long_dot_product_is_that_of_a_matrix(device):
    left, right = torch.randn(2, 20, 1_000_003, device=device)
    expected = redux.matmul(left, right.T).diagonal()
    for count in (1, 3):
        with threads(count):
            assert_same_bits(redux.matmul(left[7], right[7]), expected[7])
