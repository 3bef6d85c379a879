"""Where the contract is silent, products do what torch's do."""

import pytest
import torch
import torch.nn.functional as F
from samples import op_info
from support import assert_same_bits, name_of

import torch_reduce_ops as redux


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=name_of)
@pytest.mark.parametrize("name", ["matmul", "nn.functional.linear"])
def test_op_db_samples(device, name, dtype):
    info, ours = op_info(name), getattr(redux, name.rpartition(".")[2])
    for case in info.sample_inputs(device, dtype, requires_grad=True):
        inputs = case.input, *case.args
        wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
        actual, expected = ours(*inputs), info.op(*wide)
        grad = torch.randn_like(actual)
        outputs = actual, *torch.autograd.grad(actual, inputs, grad)
        for got, wanted in zip(
            outputs, (expected, *torch.autograd.grad(expected, wide, grad.double())), strict=True
        ):
            scale = 8 * torch.finfo(dtype).eps * (wanted.abs().max().item() if wanted.numel() else 0)
            torch.testing.assert_close(
                got, wanted.to(dtype), rtol=0, atol=scale + 1e-4 * (dtype == torch.float32)
            )


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("matmul", [(3,), (3,)]),
        ("matmul", [(2, 3), (2, 3, 2)]),
        ("matmul", [(2, 1, 2, 3), (2, 3, 2)]),
        ("matmul", [(2, 2, 3), (3,)]),
        ("matmul", [(3,), (2, 3, 2)]),
        ("linear", [(2, 2, 3), (4, 3), (4,)]),
        ("linear", [(2, 3), (3,)]),
        ("linear", [(3,), (2, 3), ()]),
    ],
    ids=name_of,
)
def test_every_derivative(op, shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    batched = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(
        getattr(redux, op), inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert torch.autograd.gradgradcheck(
        getattr(redux, op), inputs, check_fwd_over_rev=True, fast_mode=True, **batched
    )


@pytest.mark.parametrize("left", [(3,), (2, 3), (4, 2, 3)], ids=name_of)
@pytest.mark.parametrize("right", [(3,), (3, 1), (4, 3, 2)], ids=name_of)
def test_vmap(left, right):
    a, b = torch.randn(5, *left), torch.randn(5, *right)
    for dims, inputs in (((0, 0), (a, b)), ((0, None), (a, b[0])), ((None, 0), (a[0], b))):
        samples = [redux.matmul(a[i * (dims[0] == 0)], b[i * (dims[1] == 0)]) for i in range(5)]
        assert_same_bits(torch.vmap(redux.matmul, dims)(*inputs), torch.stack(samples))


def test_a_frozen_weight_saves_no_activation():
    x, weight, saved = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: weight):
        result = redux.linear(x, weight)
    assert [tensor.shape for tensor in saved] == [weight.shape]
    assert_same_bits(torch.autograd.grad(result.sum(), x)[0], redux.matmul(torch.ones(3, 5), weight))


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("matmul", [(), (3,)], "at least 1D"),
        ("matmul", [(2, 3), (4, 5)], r"cannot be multiplied \(2x3 and 4x5\)"),
        ("matmul", [(3,), (4,)], "cannot be multiplied"),
        ("matmul", [(2, 1, 3), (3, 3, 1)], "must match the size"),
        ("linear", [(2, 3), (4, 5)], "cannot be multiplied"),
        ("linear", [(2, 3), (2, 4, 3)], "1 or 2 dims"),
        ("linear", [(2, 3), (4, 3), (5,)], "bias"),
    ],
    ids=name_of,
)
def test_shapes_that_torch_refuses(op, shapes, message):
    inputs = [*map(torch.ones, shapes)]
    with pytest.raises(RuntimeError):
        {"matmul": torch.matmul, "linear": F.linear}[op](*inputs)
    with pytest.raises(RuntimeError, match=message):
        getattr(redux, op)(*inputs)


def test_other_bad_arguments():
    x = torch.ones(3, 3)
    for error, message, call in [
        (RuntimeError, "same dtype", lambda: redux.matmul(x, x.double())),
        (RuntimeError, "same dtype", lambda: redux.linear(x, x, x[0].half())),
        (TypeError, "int64", lambda: redux.matmul(x.long(), x.long())),
        (TypeError, "weight must be a tensor", lambda: redux.linear(x, None)),
        (RuntimeError, "same device", lambda: redux.matmul(x, x.to("meta"))),
        (RuntimeError, "overlap|memory", lambda: redux.matmul(x, x, out=x)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert x.eq(1).all()


def test_autocast(device):
    x, weight = torch.randn(2, 8, 8, device=device).requires_grad_().unbind()
    with torch.autocast(device, torch.bfloat16):
        actual = redux.linear(x, weight, weight[0]), redux.matmul(x, weight.bfloat16())
        assert redux.matmul(x.double(), x.double()).dtype == torch.float64
    assert_same_bits(actual[0], redux.linear(x.bfloat16(), weight.bfloat16(), weight[0].bfloat16()))
    assert_same_bits(actual[1], redux.matmul(x.bfloat16(), weight.bfloat16()))


@pytest.mark.gpu
def test_the_reference_refuses_what_tensor_cores_define():
    x = torch.ones(3, 3, dtype=torch.float16, device="cuda")
    with redux.use_backend("reference"), pytest.raises(RuntimeError, match="tensor cores"):
        redux.matmul(x, x)
