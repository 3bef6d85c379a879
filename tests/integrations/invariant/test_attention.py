"""Under `invariant`, torch's dropout, causal biases and `varlen_attn` run on our fused attention."""

import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, peak_bytes, run_python
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import torch_reduce_ops as redux

attend = redux.scaled_dot_product_attention
needs_pages = pytest.mark.skipif(
    "block_table" not in inspect.signature(varlen.varlen_attn).parameters,
    reason="this torch's varlen_attn takes no pages",
)


def leaf(device, *shape):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def padded_inputs(device, queries=70, keys=70, head_size=64):
    return [leaf(device, 2, 2, length, head_size) for length in (queries, keys, keys)]


def packed_inputs(device):
    """Returns the arguments of `varlen_attn` for sequences of 30 and 70 tokens."""
    offsets = torch.tensor([0, 30, 100], dtype=torch.int32, device=device)
    return [*(leaf(device, 100, 2, 64) for _ in "qkv"), offsets, offsets, 70, 70]


def results_and_gradients(function, inputs):
    """Returns every result of a seeded call, and the gradients that its first result gives."""
    torch.manual_seed(1)
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(results[0], inputs[:3], results[0].detach())


def assert_computes_as(torch_function, our_function, inputs):
    with redux.invariant(strict=True):
        actual = results_and_gradients(torch_function, inputs)
    for tensor, expected in zip(actual, results_and_gradients(our_function, inputs), strict=True):
        assert_same_bits(tensor, expected)


def torch_with_dropout(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.25, is_causal=True)


def ours_with_dropout(query, key, value):
    return attend(query, key, value, dropout_p=0.25, is_causal=True)


def torch_causal_varlen(*inputs):
    return varlen.varlen_attn(*inputs, window_size=(-1, 0), return_aux=varlen.AuxRequest(lse=True))


def our_causal_varlen(*inputs):
    return redux.varlen_attn(*inputs, window_size=(-1, 0), return_lse=True)


def test_dropout_is_fused(device):
    assert_computes_as(torch_with_dropout, ours_with_dropout, padded_inputs(device))


def test_heads_of_512_are_fused(device):
    inputs = padded_inputs(device, head_size=512)
    with torch.no_grad(), redux.invariant(strict=True):
        assert_same_bits(F.scaled_dot_product_attention(*inputs), attend(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("keys", [3, 6, 12, 40])
def test_queries_that_are_not_finite(dtype, keys):
    """A NaN query gives NaN, one whose visible scores are all -inf gives zeros, and a third is unaffected."""
    query, key, value = (torch.rand(1, 1, length, 8, dtype=dtype) + 0.5 for length in (3, keys, keys))
    query[0, 0, :2, 0] = torch.tensor([torch.nan, -torch.inf])
    key[0, 0, 2:, 0] = -1  # The second query's scores are -inf for the keys it sees, and inf for the others.
    with redux.invariant(strict=True):
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True)[0, 0]
    assert out[0].isnan().all() and not out[1].any()
    weights = (query[0, 0, 2].double() @ key[0, 0, :3].double().T / 8**0.5).softmax(0)
    torch.testing.assert_close(out[2], (weights @ value[0, 0, :3].double()).to(dtype))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(randomness):
    x = torch.randn(2, 9, 8).expand(2, 2, 9, 8)
    with redux.invariant(strict=True):
        first, second = torch.vmap(torch_with_dropout, randomness=randomness)(x, x, x)
    assert torch.equal(first, second) == (randomness == "same")


def test_a_checkpoint_drops_the_same_weights_again():
    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(torch_with_dropout, *inputs, use_reentrant=False)

    assert_computes_as(checkpointed, ours_with_dropout, padded_inputs("cpu"))


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_reentrant_checkpoint_with_dropout_needs_the_backward_inside(dropout_p):
    x = torch.randn(2, 3, 20, 16, requires_grad=True)

    def attention(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout_p)

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(attention, x, use_reentrant=True)

    def gradient(function, around_the_backward):
        x.grad = None
        torch.manual_seed(0)
        with redux.invariant(strict=True):
            total = function(x).sum()
        with around_the_backward:
            total.backward()
        return x.grad

    expected = gradient(attention, redux.invariant())
    assert_same_bits(gradient(checkpointed, redux.invariant()), expected)
    if dropout_p:
        with pytest.raises(RuntimeError, match="inside torch_reduce_ops"):
            gradient(checkpointed, contextlib.nullcontext())
        assert x.grad is None
    else:
        torch.testing.assert_close(gradient(checkpointed, contextlib.nullcontext()), expected)


@pytest.mark.parametrize("make_bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("queries", [30, 70])
def test_a_causal_bias_gives_the_bits_of_its_mask(device, make_bias, queries):
    bias, diagonal = make_bias(queries, 70), 70 - queries if make_bias is causal_lower_right else 0
    mask = torch.ones(queries, 70, dtype=torch.bool, device=device).tril(diagonal)
    assert_computes_as(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, attn_mask=bias, scale=0.2),
        lambda *inputs: attend(*inputs, mask, scale=0.2),
        padded_inputs(device, queries),
    )


def test_torch_still_refuses_a_bad_causal_bias():
    inputs = padded_inputs("cpu", queries=30)
    with redux.invariant(strict=True):
        with pytest.raises(ValueError, match="causal=True"):
            F.scaled_dot_product_attention(*inputs, causal_lower_right(30, 70), is_causal=True)
        with pytest.raises(RuntimeError, match="cannot be expanded"):
            F.scaled_dot_product_attention(*inputs, causal_lower_right(30, 71))


@pytest.mark.parametrize("way", ["dropout", "causal_lower_right", "MultiheadAttention"])
def test_memory_is_linear_in_the_length(way):
    length = 2048
    x, bias = leaf("cpu", 1, length, 8), causal_lower_right(length - 1, length)
    layer = torch.nn.MultiheadAttention(8, 1, dropout=0.1, batch_first=True)
    call = {
        "dropout": lambda: torch_with_dropout(x, x, x),
        "causal_lower_right": lambda: F.scaled_dot_product_attention(x[:, 1:], x, x, bias),
        "MultiheadAttention": lambda: layer(x, x, x, need_weights=False)[0],
    }[way]
    with redux.invariant(strict=True):
        assert peak_bytes(lambda: call().sum().backward(), "cpu") < length * length // 2


def test_varlen_attn_has_our_result_lse_and_gradients(device):
    assert_computes_as(torch_causal_varlen, our_causal_varlen, packed_inputs(device))


@pytest.mark.parametrize("window_size", [(-1, -1), (9, 0), (3, 5)])
@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_varlen_attn_keeps_its_options_and_ignores_autocast(window_size, mode):
    inputs, options = packed_inputs("cpu"), {"window_size": window_size, "scale": 0.3}
    expected = redux.varlen_attn(*inputs, **options)
    with redux.invariant(strict=True), mode():
        assert_same_bits(varlen.varlen_attn(*inputs, **options), expected)


def test_varlen_attn_lays_its_result_out_as_its_query():
    _, *rest = packed_inputs("cpu")
    query = torch.randn(2, 100, 64).transpose(0, 1)
    with redux.invariant(strict=True):
        assert varlen.varlen_attn(query, *rest).stride() == query.stride()


@needs_pages
@pytest.mark.parametrize("is_compiled", [False, True])
def test_varlen_attn_out_decodes_from_pages(is_compiled, fresh_compiler):
    query, pools = torch.randn(2, 4, 8), torch.randn(2, 6, 5, 2, 8)
    inputs = query, *pools, torch.arange(3, dtype=torch.int32), None, 1, 15
    options = {
        "enable_gqa": True,
        "seqused_k": torch.tensor([7, 15], dtype=torch.int32),
        "block_table": torch.tensor([[4, 1, 0], [2, 5, 3]], dtype=torch.int32),
    }
    function, out = varlen.varlen_attn_out, torch.empty_like(query)
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function
    with redux.invariant(strict=True), torch.inference_mode():
        _, lse = function(out, *inputs, **options, num_splits=1, return_aux=varlen.AuxRequest(lse=True))
        assert_same_bits(varlen.varlen_attn(*inputs, **options), out)
        with pytest.raises(RuntimeError, match="out has shape"):
            varlen.varlen_attn_out(out[None], *inputs, **options)
    expected, expected_lse = redux.varlen_attn(*inputs, **options, return_lse=True)
    assert_same_bits(out, expected)
    assert_same_bits(lse, expected_lse)


def test_compiled_calls_are_fused_too(device, fresh_compiler):
    bias = causal_lower_right(30, 70)

    def with_bias(*inputs):
        return F.scaled_dot_product_attention(*inputs, bias)

    cases = [
        (torch_with_dropout, ours_with_dropout, padded_inputs(device)),
        (with_bias, lambda *inputs: attend(*inputs, bias), padded_inputs(device, queries=30)),
        (torch_causal_varlen, our_causal_varlen, packed_inputs(device)),
    ]
    # Inductor would otherwise draw the seeds from a generator of its own.
    with torch._inductor.config.patch(fallback_random=True):
        for torch_function, our_function, inputs in cases:
            assert_computes_as(torch.compile(torch_function, fullgraph=True), our_function, inputs)


def test_compiled_dropout_draws_anew_and_its_backward_drops_the_same_weights(fresh_compiler):
    query, key, _ = padded_inputs("cpu", queries=8, keys=8, head_size=8)
    identity = torch.eye(8).repeat(2, 2, 1, 1).requires_grad_()
    compiled = torch.compile(torch_with_dropout, fullgraph=True, dynamic=True)
    with redux.invariant(strict=True):
        weights, other_weights = (compiled(query, key, identity) for _ in range(2))
        (grad,) = torch.autograd.grad(weights, identity, identity.detach())
    assert not torch.equal(weights, other_weights)
    torch.testing.assert_close(grad, weights.mT)


@pytest.mark.parametrize("cpp_runtime", [True, False], ids=["C++ runtime", "only Python"])
def test_torchs_modules_may_be_imported_inside_and_leaving_restores_them(cpp_runtime):
    script = f"""
        import sys, pytest, torch
        if not {cpp_runtime}:
            torch.__version__ += ".other"
        import torch_reduce_ops as redux

        x, offsets = torch.randn(9, 2, 8), torch.tensor([0, 4, 9], dtype=torch.int32)
        packed, padded = (x, x, x, offsets, offsets, 5, 5), (x[:, :1], x, x)
        with redux.invariant(strict=True):
            assert not {{"torch.nn.attention.varlen", "torch.nn.attention.bias"}} & set(sys.modules)
            from torch.nn.attention.bias import CausalBias, causal_lower_right
            from torch.nn.attention.varlen import varlen_attn

            compiled = torch.compile(varlen_attn, backend="aot_eager", fullgraph=True)
            for function in (varlen_attn, compiled):
                assert torch.equal(function(*packed), redux.varlen_attn(*packed))
            assert CausalBias._dispatch.__module__.startswith("torch_reduce_ops")
            actual = torch.nn.functional.scaled_dot_product_attention(*padded, causal_lower_right(1, 2))
            assert torch.equal(actual, redux.scaled_dot_product_attention(*padded))
        assert CausalBias._dispatch.__module__ == "torch.nn.attention.bias"
        for function in (varlen_attn, compiled):
            with pytest.raises(NotImplementedError, match="CPU"):
                function(*packed)
    """
    run_python(script=script)


def test_a_direct_call_of_torchs_kernel_is_reported():
    query, key, value, *sequences = packed_inputs("cpu")
    with (
        redux.invariant(strict=True),
        pytest.raises(RuntimeError, match=r"vouch for .*_flash_attention_forward"),
    ):
        torch.ops.aten._flash_attention_forward(query, key, value, *sequences, 0.0, False, False)


@pytest.mark.gpu
def test_an_audit_does_not_report_what_invariant_would_cover():
    packed, padded = packed_inputs("cuda"), padded_inputs("cuda", queries=30)
    with redux.audit() as report:
        results_and_gradients(torch_causal_varlen, packed)
        F.scaled_dot_product_attention(*padded, causal_lower_right(30, 70)).backward(padded[0].detach())
    assert not report.uncovered


def test_flops_follow_each_sequences_own_length():
    def flops(function, inputs):
        with FlopCounterMode(display=False) as counter:
            results_and_gradients(function, inputs)
        return counter.get_total_flops()

    flops_of_a_score = 7 * 2 * 64  # There are two products forward, and five backward.
    assert flops(our_causal_varlen, packed_inputs("cpu")) == 2 * (30 * 30 + 70 * 70) * flops_of_a_score
    assert flops(ours_with_dropout, padded_inputs("cpu", queries=30)) == 4 * 30 * 70 * flops_of_a_score
    with FlopCounterMode(display=False) as counter:  # Offsets without values count as the longest sequence.
        our_causal_varlen(*packed_inputs("meta"))
    assert counter.get_total_flops() == 2 * (2 * 70 * 70) * (2 * 2 * 64)
