"""Where the contract is silent, attention does what torch's does."""

import pytest
import torch
import torch.nn.functional as F
from attention_cases import packed_case
from samples import op_info
from support import Target, assert_same_bits, name_of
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


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_the_causal_biases_of_torch(make):
    query, (key, value) = torch.randn(1, 2, 3, 4), torch.randn(2, 1, 2, 5, 4)
    expected = F.scaled_dot_product_attention(query, key, value, make(3, 5))
    torch.testing.assert_close(attend(query, key, value, make(3, 5)), expected)


def test_a_causal_bias_combines_with_a_window():
    query, (key, value) = torch.randn(1, 2, 3, 4), torch.randn(2, 1, 2, 9, 4)
    actual = attend(query, key, value, causal_lower_right(3, 9), window_size=(2, 5))
    assert_same_bits(actual, attend(query, key, value, window_size=(2, 0)))


@pytest.mark.gpu
def test_varlen_attn_of_torch():
    """Only what every supported release of torch has is compared."""
    from torch.nn.attention.varlen import varlen_attn

    case = packed_case(Target("triton", "cuda"), torch.bfloat16, [70, 3], [130, 9], (2, 2)).without(
        "enable_gqa"
    )
    torch.testing.assert_close(case.results(), case.results(varlen_attn), rtol=0.02, atol=0.02)
