"""The spellings that torch takes, and the errors for those that it does not."""

import math

import numpy as np
import pytest
import torch
from samples import DTYPES, sample
from support import assert_same_bits

import torch_reduce_ops as redux


@pytest.mark.parametrize("op", DTYPES)
def test_other_spellings_of_dim_and_keepdim(op):
    function, x = getattr(redux, op), sample(op, DTYPES[op][2], (3, 4, 5))
    expected = function(x, dim=1, keepdim=True)
    dims = [np.int64(1), np.uint8(1), np.array(1), torch.tensor(1)]
    if not op.startswith("arg"):
        dims += [(np.int32(1),), [torch.tensor(1)], torch.Size([1]), np.array([1]), range(1, 2)]
    for dim in dims:
        assert_same_bits(function(x, dim=dim, keepdim=np.True_), expected)
        assert redux.explain(op, x, axis=dim).backend == "cpu"
    assert_same_bits(function(x=x, axis=1, keepdims=True), expected)


def test_other_spellings_of_dtype_ord_and_inputs():
    x = torch.rand(3, 4)
    for dtype in (float, int, bool):
        assert redux.sum(x, dtype=dtype).dtype == torch.sum(x, dtype=dtype).dtype
    for ord in (np.float32(1), np.int64(1), torch.tensor(1.0)):
        assert_same_bits(redux.vector_norm(x, ord), redux.vector_norm(x, 1))
    assert_same_bits(redux.add(x1=x, x2=x), x + x)


@pytest.mark.usefixtures("fresh_compiler")
def test_other_spellings_compile_and_each_function_compiles_by_itself():
    x = torch.ones(3, 4, dtype=torch.int32)
    compiled = torch.compile(
        lambda x: redux.sum(x, axis=1, keepdims=True, dtype=float), fullgraph=True, backend="eager"
    )
    assert_same_bits(compiled(x), redux.sum(x, 1, True, dtype=torch.float64))
    for op, dtypes in DTYPES.items():
        function, input = getattr(redux, op), x if x.dtype in dtypes else x.float()
        assert_same_bits(torch.compile(function, fullgraph=True, backend="eager")(input), function(input))


def test_torch_fx_traces_the_functions():
    traced = torch.fx.symbolic_trace(lambda x: redux.sum(redux.add(x, x), x.dim() - 1))
    assert traced(torch.ones(2, 3)).tolist() == [6, 6]


X = torch.ones(2, 3)
BAD_ARGUMENTS = [
    ("add", (X, 1), {}, "other must be a tensor, but got 1"),
    ("add", (2.5, X), {}, "input must be a tensor"),
    ("sum", (None,), {}, "input must be a tensor, but got None"),
    ("amax", (np.ones(3),), {}, "input must be a tensor"),
    ("sum", (X,), {"out": [1]}, "out must be a tensor"),
    ("sum", (X, 1.0), {}, "dim must be an int, a sequence of ints or None, but got 1.0"),
    ("mean", (X, "0"), {}, "dim must be"),
    ("any", (X, [0, None]), {}, "dim must be"),
    ("prod", (X, torch.tensor(1.0)), {}, "dim must be"),
    ("argmax", (X, [1]), {}, "dim must be an int or None"),
    ("amin", (X, 1, "yes"), {}, "keepdim must be a bool"),
    ("sum", (X,), {"dtype": "float32"}, "dtype must be a torch.dtype"),
    ("sum", (X,), {"dtype": np.float32}, "dtype must be a torch.dtype"),
    ("vector_norm", (X, "fro"), {}, "ord must be 1, 2 or inf"),
    ("vector_norm", (X, None), {}, "ord must be 1, 2 or inf"),
    ("sum", (X,), {"dim": 0, "axis": 0}, "both dim and axis"),
    ("argmax", (X, 1), {"dtype": torch.float32}, "dtype"),
    ("any", (X, 1), {"dtype": torch.float32}, "dtype"),
    ("sum", (X, 1), {"ord": 1}, "ord"),
]


@pytest.mark.parametrize(("op", "args", "kwargs", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(op, args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        getattr(redux, op)(*args, **kwargs)
    with pytest.raises(TypeError, match=message):
        redux.explain(op, *args, **kwargs)


def test_a_refused_explain_changes_no_later_call():
    x = torch.randn(1000, 7)
    with pytest.raises(TypeError):
        redux.explain("argmax", x, 1, dtype=torch.float32)
    assert_same_bits(redux.argmax(x, 1), x.argmax(1))


def test_explain_refuses_the_tensors_that_the_operator_refuses():
    x, freed = torch.ones(3, 3), torch.ones(3)
    freed.untyped_storage().resize_(0)
    with torch.inference_mode():
        inferred = torch.ones(3)
    calls = {
        "overlaps an input": ((x, 1), x[0]),
        "automatic differentiation": ((x.clone().requires_grad_(), 1), torch.ones(3)),
        "inference tensor": ((x, 1), inferred),
        "past its storage": ((freed,), None),
    }
    for message, (args, out) in calls.items():
        with pytest.raises(RuntimeError, match=message):
            redux.explain("sum", *args, out=out)
    with pytest.raises(ValueError, match="1, 2 or inf"):
        redux.explain("vector_norm", x, -math.inf)


def test_a_decorator_without_parentheses():
    with pytest.raises(TypeError, match=r"parentheses: @override_torch\(\)"):
        redux.override_torch(lambda: None)
    with pytest.raises(TypeError, match="backend must be a string"):
        redux.use_backend(lambda: None)
