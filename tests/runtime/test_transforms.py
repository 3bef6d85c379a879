"""torch.func, autocast, inference mode and meta tensors."""

from functools import partial

import pytest
import torch
from samples import DTYPES, FLOAT_OPS, namesake, sample
from support import FLOATS, assert_same_bits, name_of
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_reduce_ops as redux


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "redux"
        return func(*args, **(kwargs or {}))


def assert_one_call_with_the_bits_of_the_loop(function, in_dims, *inputs):
    with Calls() as calls:
        batched = torch.vmap(function, in_dims)(*inputs)
    samples = [
        [x if dim is None else x.select(dim, i) for x, dim in zip(inputs, in_dims, strict=True)]
        for i in range(3)
    ]
    assert_same_bits(batched, torch.stack([function(*each) for each in samples]))
    assert calls.count == 1


@pytest.mark.parametrize("op", DTYPES)
def test_vmap(device, op):
    dtype = torch.int32 if op.startswith("bitwise") else torch.float32
    x = sample(op, dtype, (5, 3, 40), 40).to(device)
    for dim in [None, 0, -1] + ([] if op.startswith("arg") else [[], [0, 1]]):
        for keepdim in (False, True):
            assert_one_call_with_the_bits_of_the_loop(
                partial(getattr(redux, op), dim=dim, keepdim=keepdim), (1,), x
            )
    assert_one_call_with_the_bits_of_the_loop(partial(getattr(redux, op), dim=0), (0,), x[0, :, 0])
    with pytest.raises(IndexError):
        torch.vmap(partial(getattr(redux, op), dim=-3))(x)


def test_vmap_of_add(device):
    wide, half = torch.randn(4, 3, device=device), torch.randn(3, 2, 4, device=device).half()
    assert_one_call_with_the_bits_of_the_loop(redux.add, (1, 0), wide, half)
    assert_one_call_with_the_bits_of_the_loop(redux.add, (1, None), wide, half)
    assert_one_call_with_the_bits_of_the_loop(redux.add, (0, 0), wide[0], half)
    assert_one_call_with_the_bits_of_the_loop(redux.add, (None, 0), wide[0, 0], half[:, 0, 0])


@pytest.mark.parametrize("op", ["add", *FLOAT_OPS])
def test_func_transforms_give_the_values_of_torch(device, op):
    x, tangent = torch.randn(2, 3, 4, dtype=torch.float64, device=device)

    def transformed(function):
        f = (
            (lambda x: function(x, x[0].sin()) ** 2)
            if op == "add"
            else (lambda x: function(x.sin(), dim=1) ** 2)
        )
        scalar = lambda x: f(x).flatten()[0]  # noqa: E731
        return [
            torch.func.grad(scalar)(x),
            torch.func.jvp(f, (x,), (tangent,)),
            torch.func.jacrev(f)(x),
            torch.func.jacfwd(f)(x),
            torch.func.hessian(scalar)(x),
            torch.func.jacfwd(torch.func.jacfwd(scalar))(x),
            torch.func.jacrev(torch.func.jacfwd(scalar))(x),
            torch.func.jacrev(torch.func.jacrev(scalar))(x),
            torch.vmap(torch.func.grad(scalar))(torch.stack([x, tangent])),
        ]

    torch.testing.assert_close(transformed(getattr(redux, op)), transformed(namesake(op)))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_inside_compiled_code(backend):
    def by_duals(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(redux.sum(forward_ad.make_dual(x, tangent), 1)).tangent

    x, tangent = torch.randn(2, 3, 4)
    for function in (
        by_duals,
        lambda x, tangent: torch.func.jvp(lambda x: redux.sum(x, 1), (x,), (tangent,))[1],
    ):
        assert_same_bits(
            torch.compile(function, backend=backend, fullgraph=True)(x, tangent), redux.sum(tangent, 1)
        )


@pytest.mark.parametrize("op", ["add", "any", "argmax", *FLOAT_OPS])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_autocast_is_that_of_the_namesake(device, op, dtype):
    x = torch.randn(3, 40, device=device).to(dtype)
    for options in [{"other": x}] if op == "add" else [{"dim": 1}]:
        with torch.autocast(device, torch.bfloat16):
            ours, theirs = getattr(redux, op)(x, **options), namesake(op)(x, **options)
        assert ours.dtype == theirs.dtype
        widened = x.to(ours.dtype) if ours.is_floating_point() else x
        assert_same_bits(ours, getattr(redux, op)(widened, **options))


@pytest.mark.parametrize("op", FLOAT_OPS)
def test_inference_mode_and_meta_tensors(device, op):
    function, x = partial(getattr(redux, op), dim=1), torch.randn(3, 40, device=device, requires_grad=True)
    with torch.inference_mode():
        inferred = function(x)
    assert inferred.is_inference() and not inferred.requires_grad
    assert_same_bits(inferred, function(x))
    meta = torch.empty(3, 40, device="meta", requires_grad=True)
    (grad,) = torch.autograd.grad(function(meta), meta, torch.empty(3, device="meta"))
    assert (function(meta).shape, grad.shape, grad.device.type) == ((3,), (3, 40), "meta")


def _compiled_autograd(f, x):
    x = x.clone().requires_grad_()
    loss = f(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    return x.grad


def _without_grad_inside(f, x):
    def partly_constant(x):
        with torch.no_grad():
            constant = f(x)
        return constant * f(x)

    return torch.func.jacrev(torch.func.grad(partly_constant))(x)


WAYS_TO_DIFFERENTIATE = {
    "compiled autograd": _compiled_autograd,
    "vectorized forward-mode hessian": lambda f, x: torch.autograd.functional.hessian(
        f, x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "vectorized hessian": lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
    "vectorized forward-mode jacobian": lambda f, x: torch.autograd.functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "hvp": lambda f, x: torch.autograd.functional.hvp(f, x, x)[1],
    "functionalize(grad)": lambda f, x: torch.func.functionalize(torch.func.grad(f))(x),
    "grad(functionalize)": lambda f, x: torch.func.grad(torch.func.functionalize(f))(x),
    "functionalize(hessian)": lambda f, x: torch.func.functionalize(torch.func.jacrev(torch.func.grad(f)))(x),
    "linearize": lambda f, x: torch.func.linearize(f, x)[1](x),
    "no_grad inside grad": _without_grad_inside,
    "checkpoint": lambda f, x: torch.autograd.grad(checkpoint(f, x.requires_grad_(), use_reentrant=False), x),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("way", WAYS_TO_DIFFERENTIATE)
@pytest.mark.parametrize("op", ["add", *FLOAT_OPS])
def test_every_way_to_differentiate(op, way):
    x = torch.rand(2, 3, dtype=torch.float64) + 0.5

    def by(function):
        def f(x):
            result = function(x * x, x[0]) if op == "add" else function(x * x, dim=1)
            return (result * result).flatten()[1]

        return WAYS_TO_DIFFERENTIATE[way](f, x.clone())

    expected = by(namesake(op))
    torch.testing.assert_close(by(getattr(redux, op)), expected)
    with redux.override_torch():
        torch.testing.assert_close(by(namesake(op)), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_with_a_dim_that_changes():
    x = torch.rand(4, 4) + 1
    for dim in (1, 0):
        f = lambda x, dim=dim: redux.amax(x, dim)[0]  # noqa: E731
        assert_same_bits(_compiled_autograd(f, x), torch.func.grad(f)(x))
