"""PyTorch's own samples, reference inputs and error cases for each namesake."""

import itertools
import math
from functools import partial

import oracle
import pytest
import torch
from samples import DTYPES, op_info
from support import NUMBERS, assert_same_bits, name_of

import torch_reduce_ops as redux

OPS = {"add": NUMBERS, **{op: dtypes for op, dtypes in DTYPES.items() if not op.startswith("bitwise")}}


def exclusion(op, case):
    """Why the contract leaves this case out, if it does."""
    values = [case.input, *case.args, *case.kwargs.values()]
    dtypes = {
        each.dtype if isinstance(each, torch.Tensor) else each
        for each in values
        if isinstance(each, (torch.Tensor, torch.dtype))
    }
    if "alpha" in case.kwargs:
        return "add has no alpha"
    if op == "add" and not all(isinstance(each, torch.Tensor) for each in (case.input, *case.args)):
        return "add takes no Python numbers"
    if op == "vector_norm" and (*case.args, case.kwargs.get("ord", 2))[0] not in (1, 2, math.inf):
        return "ord is 1, 2 or inf"
    if not dtypes <= set(OPS[op]):
        return "any other dtype gets a TypeError"
    return None


def included(op, cases):
    return [case for case in cases if not exclusion(op, case)]


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in OPS for dtype in OPS[op]], ids=name_of)
def test_samples_and_reference_inputs(device, op, dtype):
    info = op_info(op)
    cases = included(op, [*info.sample_inputs(device, dtype), *info.reference_inputs(device, dtype)])
    assert cases
    for case in cases:
        ours = getattr(redux, op)(case.input, *case.args, **case.kwargs)
        theirs = info.op(case.input, *case.args, **case.kwargs)
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device), case
        if op == "add":
            assert (
                ours.stride() == theirs.stride() or case.input.dtype != case.args[0].dtype or not ours.numel()
            ), case
            assert_same_bits(ours, oracle.expected("add", case.input, *case.args), case)
        else:
            names = ("ord", "dim", "keepdim") if op == "vector_norm" else ("dim", "keepdim")
            options = {**dict(zip(names, case.args, strict=False)), **case.kwargs}
            assert_same_bits(ours, oracle.expected(op, case.input, **options), case)
        # torch adds in another order, and partly in 16 bits, so its values are only near ours.
        loose = 0.05 if 2 in (dtype.itemsize, ours.itemsize) else 1e-4
        tolerance = {"rtol": loose, "atol": loose} if ours.is_floating_point() else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)


@pytest.mark.parametrize("op", ["add", "amax", "amin", "mean"])
def test_error_cases(device, op):
    for error in op_info(op).error_inputs(device):
        case, reason = error.sample_input, exclusion(op, error.sample_input)
        if reason is None or "TypeError" in reason:
            with pytest.raises(TypeError if reason else error.error_type):
                getattr(redux, op)(case.input, *case.args, **case.kwargs)


def test_no_other_namesake_has_error_cases():
    assert {op for op in OPS if op_info(op).error_inputs_func} <= {"add", "amax", "amin", "mean"}


# The namesakes, and operators whose forward or backward is made of them.
DIFFERENTIATED = "sum mean nansum prod linalg.vector_norm norm nanmean add mul logsumexp dist renorm var"
WAYS = {
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "vmap(vjp)": lambda f, x: torch.vmap(lambda x: torch.func.vjp(f, x)[1](f(x))[0])(torch.stack([x, x])),
    "vectorized": partial(
        torch.autograd.functional.hessian, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", DIFFERENTIATED.split())
def test_the_derivatives_of_torch_under_the_override(name):
    info = op_info(name)
    cases, compared = list(info.sample_inputs("cpu", torch.float64)), 0
    for case, way in itertools.product(cases[:: len(cases) // 12 + 1], WAYS):

        def f(x, case=case):
            return info.op(x, *case.args, **case.kwargs).double().sin().flatten().cumsum(0)[-1:]

        try:
            expected = WAYS[way](f, case.input) if case.input.numel() <= 200 else None
        except (RuntimeError, IndexError, AssertionError):
            continue  # torch cannot do it either.
        if expected is not None:
            with redux.override_torch():
                actual = WAYS[way](f, case.input)
            # Where a derivative does not exist, torch gives NaN and ours may give 0.
            actual = actual.where(expected.isfinite(), expected)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{way} {case}")
            compared += 1
    assert compared >= len(WAYS)
