import math
from functools import partial

import oracle
import pytest
import torch
from samples import FLOAT_OPS, namesake, sample
from support import FLOATS, assert_same_bits, name_of
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import torch_reduce_ops as redux

VARIANTS = [(op, {}) for op in FLOAT_OPS] + [("vector_norm", {"ord": 1}), ("vector_norm", {"ord": math.inf})]
each_variant = pytest.mark.parametrize(("op", "options"), VARIANTS, ids=name_of)
EVERY_MODE = {"check_batched_grad": True, "check_forward_ad": True, "check_batched_forward_grad": True}


def awkward(device):
    """Ties, one zero, two zeros, and a zero norm."""
    rows = [[2, 2, -1, -1], [0, 3, -3, 0.5], [0, 0, 2, 4], [0, 0, 0, 0], [1.5, -2, 0.25, 4]]
    return torch.tensor(rows, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("op", ["sum", "amax", "amin", "nansum", "mean"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_gradients_have_the_bits_of_torch_on_the_cpu(device, op, dtype):
    x = torch.randint(3, (4, 5, 6), device=device).to(dtype).requires_grad_()
    for dim, keepdim in ((1, False), ([0, 2], True), ([], False)):
        ours, theirs = getattr(redux, op)(x, dim, keepdim), namesake(op)(x.cpu(), dim, keepdim)
        grad = torch.randn_like(ours)
        assert_same_bits(*(torch.autograd.grad(each, x, grad.to(each))[0] for each in (ours, theirs)))


@each_variant
def test_ties_and_zeros_give_the_values_of_torch(device, op, options):
    x = awkward(device)
    grad, tangent = torch.randn_like(x[:, 0]), torch.randn_like(x)

    def derivatives(function):
        function = partial(function, dim=1, **options)
        (first,) = torch.autograd.grad(function(x), x, grad, create_graph=True)
        second = (
            torch.autograd.grad(first, x, tangent, materialize_grads=True)
            if first.requires_grad
            else (0 * x,)
        )
        # At a zero norm, torch's second derivative is NaN.
        return first, second[0][[0, 1, 2, 4]], torch.func.jvp(function, (x.detach(),), (tangent,))[1]

    torch.testing.assert_close(derivatives(getattr(redux, op)), derivatives(namesake(op)))


@each_variant
@pytest.mark.parametrize(
    ("shape", "dim", "keepdim"),
    [((3, 4), 1, False), ((2, 3, 2), (0, 2), True), ((), None, False)],
    ids=name_of,
)
def test_gradcheck(device, op, options, shape, dim, keepdim):
    function = partial(getattr(redux, op), dim=dim, keepdim=keepdim, **options)
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, **EVERY_MODE)
    assert torch.autograd.gradgradcheck(function, x, check_batched_grad=True, check_fwd_over_rev=True)


def test_gradcheck_of_prod_at_zeros(device):
    function = partial(redux.prod, dim=1)
    assert torch.autograd.gradcheck(function, awkward(device), **EVERY_MODE)
    assert torch.autograd.gradgradcheck(
        function, awkward(device), check_batched_grad=True, check_fwd_over_rev=True
    )


@pytest.mark.parametrize("shapes", [((3, 4), (3, 4)), ((3, 1), (2, 1, 4)), ((), (3,))], ids=name_of)
def test_gradcheck_of_add(device, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(redux.add, inputs, **EVERY_MODE)
    assert torch.autograd.gradgradcheck(redux.add, inputs, check_batched_grad=True, check_fwd_over_rev=True)


def test_the_gradient_of_a_broadcast_is_summed_in_the_fixed_order(device):
    x, bias = (torch.zeros(shape, device=device, requires_grad=True) for shape in ((9000, 5), (5,)))
    grad = sample("sum", torch.float32, x.shape).to(device)
    redux.add(x, bias).backward(grad)
    assert_same_bits(x.grad, grad)
    assert_same_bits(bias.grad, oracle.expected("sum", grad, 0))


@each_variant
def test_no_backward_uses_a_sum_of_torch(op, options):
    x = (torch.rand(3, 4) + 1).requires_grad_()
    grad = torch.ones(3, requires_grad=True)
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Watch():
        (first,) = torch.autograd.grad(getattr(redux, op)(x, dim=1, **options), x, grad, create_graph=True)
        first.backward(torch.ones_like(first))
    assert "redux.sum.default" in seen
    assert not [name for name in seen if name.startswith("aten.sum")]


def test_gradients_take_the_dtype_and_device_of_each_input(device):
    half = torch.ones(3, dtype=torch.float16, device=device, requires_grad=True)
    scalar = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    redux.sum(redux.add(half, scalar), dtype=torch.float32).backward()
    assert_same_bits(half.grad, torch.ones_like(half))
    assert_same_bits(scalar.grad, torch.tensor(3.0, dtype=torch.float64))


def test_results_that_are_not_floats_have_no_gradient(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    for result in (redux.argmax(x), redux.any(x), redux.sum(x, dtype=torch.int64)):
        assert not result.requires_grad


@pytest.mark.parametrize(
    "call", [lambda x, out: redux.sum(x[None], 0, out=out), lambda x, out: redux.add(x, x, out=out)]
)
def test_out_refuses_a_tensor_that_wants_a_derivative(call):
    plain, wanting = torch.ones(3), torch.ones(3, requires_grad=True)
    for x, out in ((wanting, plain), (plain, wanting)):
        with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
            call(x, out)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
        call(forward_ad.make_dual(plain, plain), torch.empty(3))
    with torch.no_grad():
        assert call(wanting, torch.empty(3)).all()


@pytest.mark.parametrize(
    ("dtype", "large"),
    [(torch.float16, 300), (torch.bfloat16, 1e25), (torch.float32, 1e25), (torch.float64, 1e200)],
    ids=name_of,
)
def test_a_product_that_overflows_beside_zeros(device, dtype, large):
    x = torch.tensor(
        [[large, 0, 0, large], [large, large, 0, 1]], dtype=dtype, device=device, requires_grad=True
    )
    (grad,) = torch.autograd.grad(redux.prod(x, 1), x, torch.ones_like(x[:, 0]))
    assert grad.tolist() == [[0, 0, 0, 0], [0, 0, math.inf, 0]]
    assert torch.func.jvp(redux.prod, (x[0].detach(),), (torch.ones_like(x[0]),))[1] == 0


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 2.0**9), (torch.float32, 2.0**80)], ids=name_of)
def test_a_product_that_overflows_where_its_gradient_does_not(device, dtype, large):
    x = torch.tensor([[large, large, 1, 1], [0, 1 / large, large, large]], dtype=dtype, device=device)
    grad = torch.vmap(torch.func.grad(redux.prod))(x)
    assert grad.tolist() == [[large, large, math.inf, math.inf], [large, 0, 0, 0]]


@pytest.mark.parametrize(
    "function",
    [redux.amax, redux.amin, partial(redux.vector_norm, ord=math.inf)],
    ids=["amax", "amin", "norm"],
)
def test_more_ties_than_float16_can_count(device, function):
    x = torch.ones(2, 70000, dtype=torch.float16, device=device)
    function = partial(function, dim=1)
    (grad,) = torch.func.vjp(function, x)[1](x[:, 0])
    assert_same_bits(grad, torch.full_like(x, 1 / 70000))
    assert torch.func.jvp(function, (x,), (x,))[1].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("dtype", "small"), [(torch.float16, 2.0**-13), (torch.float32, 2.0**-100)], ids=name_of
)
def test_a_product_that_underflows_where_its_gradient_does_not(device, dtype, small):
    x = torch.tensor([small, small, 0.25], dtype=dtype, device=device)
    assert torch.func.grad(redux.prod)(x).tolist() == [small / 4, small / 4, 0]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("op", "strides"), [("sum", (1, 0)), ("mean", (4, 1))])
def test_the_gradient_of_a_sum_is_a_view_and_that_of_a_mean_is_dense(op, strides, create_graph):
    x, grad = torch.ones(3, 4, requires_grad=True), torch.ones(3, requires_grad=True)
    assert (
        torch.autograd.grad(getattr(redux, op)(x, 1), x, grad, create_graph=create_graph)[0].stride()
        == strides
    )


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@each_variant
def test_a_missing_gradient_stays_missing(op, options):
    w = torch.rand(3, requires_grad=True)
    NoGradient.apply(getattr(redux, op)(redux.add(w, w), **options)).backward()
    assert w.grad is None


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_a_node_that_saves_nothing_runs_twice(op):
    w = torch.ones(4, requires_grad=True)
    shared = getattr(redux, op)(redux.add(w, w))
    for _ in range(2):
        (shared + 1).backward()
    assert w.grad.tolist() == [4 if op == "sum" else 1] * 4


def test_gradients_reach_16_bits_through_float32(device):
    x = torch.ones(2, dtype=torch.float16, device=device, requires_grad=True)
    grad = torch.tensor(1 + 2**-11 + 2**-30, dtype=torch.float64, device=device)
    assert torch.autograd.grad(redux.sum(x, dtype=torch.float64), x, grad)[0].tolist() == [1, 1]
    assert torch.autograd.grad(redux.add(x, grad.expand(2)), x, grad.expand(2))[0].tolist() == [1, 1]
