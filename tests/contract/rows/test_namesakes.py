"""The row operators behave as torch's do: values, errors, derivatives and transforms."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, name_of

import torch_reduce_ops as redux

TARGET = torch.tensor([1, -100, 3])
CALLS = {
    "softmax": lambda module, x, w: module.softmax(x, 1),
    "log_softmax": lambda module, x, w: module.log_softmax(x, 0),
    "logsumexp": lambda module, x, w: module.logsumexp(x, [1]),
    "var": lambda module, x, w: module.var(x, 1),
    "std": lambda module, x, w: module.std(x, correction=0, keepdim=True),
    "cross_entropy": lambda module, x, w: module.cross_entropy(x, TARGET.to(x.device)),
    "rms_norm": lambda module, x, w: module.rms_norm(x, x.shape[-1:], w, 1e-3),
    "layer_norm": lambda module, x, w: module.layer_norm(x, x.shape[-1:], w, w * w),
}
each_op = pytest.mark.parametrize("op", CALLS)


def both(op):
    """Returns our function and torch's, each of an input and a weight."""
    return partial(CALLS[op], redux), partial(CALLS[op], F if op.endswith(("norm", "entropy")) else torch)


def inputs(device="cpu", dtype=torch.float64, length=4):
    return [
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in ((3, length), (length,))
    ]


@each_op
def test_op_db(device, op):
    pytest.importorskip("expecttest", reason="op_db needs the extra [test]")
    from torch.testing._internal.common_methods_invocations import op_db  # Slow to import.

    info = next(
        info for info in op_db if info.name in (op, f"nn.functional.{op}") and not info.variant_test_name
    )
    compared = 0
    for case in info.sample_inputs(device, torch.float32):
        # The contract has no class weights, probabilities as targets, or `unbiased`.
        if {"unbiased", "label_smoothing"} & set(case.kwargs):
            continue
        if op in ("var", "std") and any(isinstance(arg, bool) for arg in case.args[:2]):
            continue
        if op == "cross_entropy" and ("weight" in case.kwargs or case.args[0].is_floating_point()):
            continue
        ours, theirs = (call(case.input, *case.args, **case.kwargs) for call in (getattr(redux, op), info.op))
        torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4, msg=str(case))
        compared += 1
    assert compared >= 3


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_the_error_is_at_most_twice_torch_s(device, op, dtype):
    (ours, theirs), errors = both(op), []
    for _ in range(50):
        x, w = (tensor.detach() * 3 for tensor in inputs(device, dtype, 3000))
        exact = theirs(x.double(), w.double())
        errors.append(torch.stack([(function(x, w) - exact).abs().max() for function in (ours, theirs)]))
    our_worst, their_worst = torch.stack(errors).amax(0)
    # On the CPU torch takes a float32 variance in float64, where the contract has float32 sums.
    widened = op in ("var", "std") and dtype == torch.float32 and x.device.type == "cpu"
    assert our_worst <= (4 if widened else 2) * their_worst


@each_op
def test_gradcheck(device, op):
    function, args = both(op)[0], inputs(device)
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, args, check_fwd_over_rev=True, check_batched_grad=True)


@each_op
def test_vectorized_jacobians_and_hessians(op):
    def vectorized(function):
        torch.manual_seed(0)
        args, functional = tuple(inputs()), torch.autograd.functional
        kept = functional.jacobian(function, args, vectorize=True, create_graph=True)[0]
        return [
            functional.jacobian(function, args, vectorize=True)[0],
            functional.hessian(lambda x, w: function(x, w).sin().sum(), args, vectorize=True)[0][0],
            torch.autograd.grad(kept.square().sum(), args[0])[0],
        ]

    torch.testing.assert_close(*map(vectorized, both(op)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_norms_parameters_get_gradients_of_their_own(device, create_graph):
    x, weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 8), 8, 8))
    loss = redux.layer_norm(x, [8], weight, bias).sin().sum()
    grads = torch.autograd.grad(loss, [weight, bias], create_graph=create_graph)
    assert len({grad.untyped_storage().data_ptr() for grad in grads}) == 2
    assert all(grad._base is None for grad in grads)


def test_an_infinite_input_does_not_reach_the_bias(device):
    x, bias = torch.randn(5, 8, device=device), torch.zeros(8, device=device, requires_grad=True)
    x[0, 0] = torch.inf
    grad = torch.randn_like(x, requires_grad=True)
    (of_bias,) = torch.autograd.grad(redux.layer_norm(x, [8], None, bias), bias, grad, create_graph=True)
    assert_same_bits(torch.autograd.grad(of_bias.sum(), grad)[0], torch.ones_like(x))


@each_op
def test_func_transforms_give_the_values_of_torch(op):
    x, w = (tensor.detach() for tensor in inputs())

    def transformed(function):
        scalar = lambda x, w: function(x, w).sin().sum()  # noqa: E731
        return [
            torch.func.jacrev(function, (0, 1))(x, w),
            torch.func.jacfwd(function, (0, 1))(x, w),
            torch.vmap(function, (0, None))(torch.stack([x, 2 * x]), w),
            torch.vmap(torch.func.grad(scalar, (0, 1)))(torch.stack([x, 2 * x]), torch.stack([w, -w])),
            torch.func.hessian(scalar)(x, w),
        ]

    torch.testing.assert_close(*map(transformed, both(op)))


@each_op
def test_a_gradient_has_the_same_bits_however_it_is_taken(device, op):
    function, args = both(op)[0], inputs(device, torch.float32, 300)
    grad = torch.randn_like(function(*args))
    (plain,) = torch.autograd.grad(function(*args), args[0], grad)
    assert_same_bits(torch.autograd.grad(function(*args), args[0], grad, create_graph=True)[0], plain)
    assert_same_bits(torch.func.vjp(function, *args)[1](grad)[0], plain)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_with_dynamic_shapes(device):
    def function(x, w):
        return [CALLS[op](redux, x, w) for op in CALLS]

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length in (50, 77):
        args = inputs(device, torch.float32, length)
        results = compiled(*args), function(*args)
        for actual, expected in zip(*results, strict=True):
            assert_same_bits(actual, expected)
        grads = [torch.randn_like(result) for result in results[0]]
        torch.testing.assert_close(
            *(torch.autograd.grad(outputs, args, grads) for outputs in results), rtol=1e-4, atol=1e-4
        )


@each_op
def test_autocast_and_empty_tensors(device, op):
    ours, theirs = both(op)
    args = inputs(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert ours(*args).dtype == theirs(*args).dtype
    if op != "cross_entropy":
        empty = inputs(device, torch.float32, 0)
        torch.testing.assert_close(ours(*empty), theirs(*empty), equal_nan=True)


def test_opcheck_on_a_permuted_input(device):
    x, w = (
        torch.randn(4, 3, device=device).t().requires_grad_(),
        torch.randn(4, device=device, requires_grad=True),
    )
    for op, args in [
        ("softmax", (x, 0)),
        ("var", (x, [1])),
        ("layer_norm", (x, [4], w)),
        ("cross_entropy", (x, TARGET.to(device))),
    ]:
        torch.library.opcheck(getattr(torch.ops.redux, op).default, args)


def test_infinities():
    x = torch.tensor([[-math.inf, -math.inf], [math.inf, 1], [-math.inf, 1], [math.inf, math.nan]])
    for op in ("softmax", "log_softmax", "logsumexp"):
        torch.testing.assert_close(getattr(redux, op)(x, 1), getattr(torch, op)(x, 1), equal_nan=True)


X = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("op", "args", "options"),
    [
        ("softmax", (X, 2), {}),
        ("var", (X, [0, 0]), {}),
        ("layer_norm", (X, [3]), {}),
        ("layer_norm", (X, []), {}),
        ("layer_norm", (X, [4], X[0, :3]), {}),
        ("rms_norm", (X, [2, 3, 4]), {}),
        ("cross_entropy", (X, TARGET[:2]), {}),
        ("cross_entropy", (X[..., None], TARGET[:, None].expand(3, 2)), {}),
        ("cross_entropy", (X, TARGET), {"reduction": "total"}),
    ],
)
def test_bad_input_gets_the_error_of_torch(op, args, options):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as theirs:
        getattr(F if hasattr(F, op) else torch, op)(*args, **options)
    with pytest.raises(theirs.type, match=f"redux::{op}"):
        getattr(redux, op)(*args, **options)


def test_a_byte_target_is_not_mistaken_for_the_ignored_index(device):
    x, target = torch.ones(1, 200, device=device), torch.tensor([156], device=device)  # -100 as a byte.
    ramp = torch.arange(200.0, device=device)[None]
    narrow, wide = (
        torch.func.jvp(partial(redux.cross_entropy, target=indices), (x,), (ramp,))[1]
        for indices in (target.byte(), target)
    )
    assert_same_bits(narrow, wide)
    assert wide.item() == pytest.approx(99.5 - 156, rel=1e-4)


def test_vmap_over_an_empty_batch(device):
    empty = torch.ones(0, 4, device=device, requires_grad=True)
    losses = torch.vmap(redux.cross_entropy)(empty, torch.zeros(0, dtype=torch.int64, device=device))
    normed = torch.vmap(partial(redux.rms_norm, torch.ones(3, 4, device=device), [4]))(empty)
    assert (losses.shape, normed.shape) == ((0,), (0, 3, 4))
    assert torch.autograd.grad(losses.sum() + normed.sum(), empty)[0].shape == empty.shape


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_an_ignored_rows_tangent_counts_for_nothing(reduction):
    x, tangent, target = torch.randn(3, 5), torch.randn(3, 5), torch.tensor([-100, 1, 2])
    tangent[0] = torch.nan
    ours, theirs = (
        torch.func.jvp(lambda x, f=f: f(x, target, reduction=reduction), (x,), (tangent,))[1]
        for f in (redux.cross_entropy, torch.nn.functional.cross_entropy)
    )
    torch.testing.assert_close(ours, theirs)
