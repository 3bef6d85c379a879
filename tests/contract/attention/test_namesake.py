"""Where the contract is silent, attention does what torch's does."""

import pytest
import torch
import torch.nn.functional as F
from samples import op_info
from support import assert_same_bits, name_of
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_reduce_ops as redux

attend = redux.scaled_dot_product_attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_op_db_samples(device, dtype):
    for case in op_info("nn.functional.scaled_dot_product_attention").sample_inputs(
        device, dtype, requires_grad=True
    ):
        inputs, options = (case.input, *case.args), {**case.kwargs}
        options.pop("dropout_p", None)
        actual, wide = (
            attend(*inputs, **options),
            [tensor.detach().double().requires_grad_() for tensor in inputs],
        )
        if (mask := options.get("attn_mask")) is not None:
            options["attn_mask"] = mask.double()
        expected, grad = F.scaled_dot_product_attention(*wide, **options), torch.randn_like(actual)
        ours = actual, *torch.autograd.grad(actual, inputs, grad)
        for got, wanted in zip(
            ours, (expected, *torch.autograd.grad(expected, wide, grad.double())), strict=True
        ):
            scale = wanted.abs().max().item() + 1 if wanted.numel() else 0
            torch.testing.assert_close(
                got, wanted.to(dtype), rtol=0, atol=scale * (1e-4 if dtype == torch.float32 else 0.1)
            )


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 2, 3), (1, 2, 3, 3), (1, 2, 3, 2), (4, 1, 3)], {"enable_gqa": True}),
        ([(3, 2), (2, 4, 2), (4, 2)], {"is_causal": True, "scale": 0.3}),
        ([(6, 2, 2), (2, 3, 2), (3, 3, 2)], {"enable_gqa": True}),
    ],
)
def test_every_derivative(shapes, options):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(*inputs):
        return attend(*inputs, **options)

    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)
    plain, again = (
        torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=flag) for flag in (False, True)
    )
    for got, wanted in zip(again, plain, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0), (None, 0, 0, None), (0, None, None, None), (None, None, None, 0)], ids=name_of
)
def test_vmap(dims):
    inputs = *torch.randn(3, 5, 2, 3, 4), torch.rand(5, 3, 3) < 0.7
    arguments = [tensor if dim == 0 else tensor[0] for tensor, dim in zip(inputs, dims, strict=True)]
    for function in (attend, torch.func.grad(lambda *inputs: attend(*inputs).sum(), 1)):
        samples = [
            function(*(x[i * (dim == 0)] for x, dim in zip(inputs, dims, strict=True))) for i in range(5)
        ]
        assert_same_bits(torch.vmap(function, dims)(*arguments), torch.stack(samples))


def test_the_result_keeps_heads_inside_rows():
    query = torch.randn(2, 5, 3, 8).transpose(1, 2)
    assert attend(query, query, query).transpose(1, 2).is_contiguous()


def test_what_torch_refuses():
    x = torch.ones(2, 4, 3, 8)
    for message, inputs, options in [
        ("same dtype", (x, x.half(), x), {}),
        ("2 dimensional", (x, x[0, 0, 0], x), {}),
        ("one head size", (x, x[..., :4], x), {}),
        ("one length", (x, x, x[:, :, :2, :4]), {}),
        ("must match the size", (x, x[:, :2], x[:, :2]), {}),
        ("must divide", (x, x[:, :3], x[:, :3]), {"enable_gqa": True}),
        ("attn_mask dtype", (x, x, x, torch.ones(3, 3).long()), {}),
        ("cannot be expanded", (x, x, x, torch.ones(3, 4)), {}),
        ("same device", (x, x, x.to("meta")), {}),
    ]:
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(*inputs, **options)
        with pytest.raises(RuntimeError, match=message):
            attend(*inputs, **options)
    with pytest.raises(RuntimeError, match="do not suit"):
        torch.ops.redux._attention_backward(x, x, x, None, x, x[:1], False, None)


def test_the_limits_of_a_gpu():
    with torch._subclasses.FakeTensorMode():
        wide = torch.empty(1, 1, 2, 257, device="cuda")
        with pytest.raises(RuntimeError, match="at most 256"):
            attend(wide, wide, wide)
        with pytest.raises(TypeError, match="on a GPU"):
            attend(*[torch.empty(2, 8, dtype=torch.float64, device="cuda")] * 3)


def test_autocast(device):
    x, mask = torch.randn(1, 2, 5, 8, device=device), torch.randn(5, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = attend(x, x.bfloat16(), x, mask)
    assert_same_bits(actual, attend(*[x.bfloat16()] * 3, mask.bfloat16()))


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_the_causal_biases_of_torch(make):
    query, (key, value) = torch.randn(1, 2, 3, 4), torch.randn(2, 1, 2, 5, 4)
    expected = F.scaled_dot_product_attention(query, key, value, make(3, 5))
    torch.testing.assert_close(attend(query, key, value, make(3, 5)), expected)


def test_the_gradients_of_an_empty_batch():
    inputs = [torch.randn(0, heads, 5, 8, requires_grad=True) for heads in (6, 2, 3)]
    actual = torch.autograd.grad(attend(*inputs, enable_gqa=True).sum(), inputs, create_graph=True)
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in inputs]
