"""Under `invariant`, every way to call a covered operator of torch gives the bits of our operator."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits

import torch_reduce_ops as redux

attend = redux.scaled_dot_product_attention


def repeating_index(x, count):
    """Returns an index below `count` for each row of `x`."""
    return torch.arange(len(x), device=x.device) * 7 % count


def summed(x, count=5):
    return redux.group_reduce("sum", x, repeating_index(x, count), count)


def zeros(x):
    return x.new_zeros(5, x.shape[1])


def expanded_index(x):
    return repeating_index(x, 5)[:, None].expand_as(x)


def heads(x):
    return x.view(1, -1, 3, 100).transpose(1, 2)


# From two matrices of 200 by 300: torch's call, and ours.
PAIRS = {
    "matmul": (lambda x, w: x @ w.T, lambda x, w: redux.matmul(x, w.T)),
    "linear": (
        lambda x, w: F.linear(x.view(2, 100, 300).transpose(0, 1), w, w[:, 0]),
        lambda x, w: redux.linear(x.view(2, 100, 300).transpose(0, 1), w, w[:, 0]),
    ),
    "mm": (lambda x, w: x.mm(w.T), lambda x, w: redux.matmul(x, w.T)),
    "addmm": (lambda x, w: torch.addmm(w[:, 0], x, w.T), lambda x, w: redux.linear(x, w, w[:, 0])),
    "addmm_": (lambda x, w: w[:, :200].clone().addmm_(x, w.T), lambda x, w: redux.linear(x, w, w[:, :200])),
    "baddbmm": (
        lambda x, w: torch.baddbmm(w[:, 0], x[None], w.T[None], alpha=2),
        lambda x, w: redux.matmul(x, w.T)[None] * 2 + w[:, 0],
    ),
    "mv": (lambda x, w: x.mv(w[0]), lambda x, w: redux.matmul(x, w[0])),
    "dot": (lambda x, w: x[0].dot(w[0]), lambda x, w: redux.matmul(x[0], w[0])),
    "einsum": (lambda x, w: torch.einsum("ik,jk->ij", x, w), lambda x, w: redux.matmul(x, w.T)),
    "attention": (
        lambda x, w: F.scaled_dot_product_attention(heads(x), heads(w), heads(w), is_causal=True),
        lambda x, w: attend(heads(x), heads(w), heads(w), is_causal=True),
    ),
    "softmax": (lambda x, w: (x * w).softmax(0), lambda x, w: redux.softmax(x * w, 0)),
    "log_softmax": (lambda x, w: torch.nn.LogSoftmax(1)(x * w), lambda x, w: redux.log_softmax(x * w, 1)),
    "logsumexp": (lambda x, w: (x * w).logsumexp(1), lambda x, w: redux.logsumexp(x * w, 1)),
    "std": (lambda x, w: (x * w).std(1), lambda x, w: redux.std(x * w, 1)),
    "var_mean": (lambda x, w: torch.var_mean(x * w)[0], lambda x, w: redux.var(x * w)),
    "layer_norm": (
        lambda x, w: F.layer_norm(x, [300], w[0], w[1]),
        lambda x, w: redux.layer_norm(x, [300], w[0], w[1]),
    ),
    "rms_norm": (lambda x, w: F.rms_norm(x, [300], w[0]), lambda x, w: redux.rms_norm(x, [300], w[0])),
    "group_norm": (
        lambda x, w: F.group_norm(x * w, 3),
        lambda x, w: redux.layer_norm((x * w).view(200, 3, 100), [100]).flatten(1),
    ),
    "cross_entropy": (
        lambda x, w: F.cross_entropy(x * w, repeating_index(x, 300)),
        lambda x, w: redux.cross_entropy(x * w, repeating_index(x, 300)),
    ),
    "nll_loss": (
        lambda x, w: F.nll_loss(x * w, repeating_index(x, 1), reduction="sum"),
        lambda x, w: redux.sum(-(x * w)[:, 0]),
    ),
    "cumsum": (lambda x, w: (x * w).cumsum(1), lambda x, w: redux.cumsum(x * w, 1)),
    "cumsum_": (lambda x, w: (x * w).cumsum_(0), lambda x, w: redux.cumsum(x * w, 0)),
    "index_add_": (
        lambda x, w: zeros(x).index_add_(0, repeating_index(x, 5), x * w),
        lambda x, w: summed(x * w),
    ),
    "scatter_add": (
        lambda x, w: zeros(x).scatter_add(0, expanded_index(x).contiguous(), x * w),
        lambda x, w: summed(x * w),
    ),
    "scatter_reduce": (
        lambda x, w: zeros(x).scatter_reduce(0, expanded_index(x), x * w, "sum", include_self=False),
        lambda x, w: summed(x * w),
    ),
    "index_put_": (
        lambda x, w: zeros(x).index_put_((repeating_index(x, 5) - 5,), x * w, accumulate=True),
        lambda x, w: summed(x * w),
    ),
}


def forward_and_backward(function, inputs):
    inputs = [input.detach().requires_grad_() for input in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, result.detach())


@pytest.mark.parametrize("name", PAIRS)
def test_eager_forward_and_backward(device, name):
    (through_torch, ours), inputs = PAIRS[name], torch.randn(2, 200, 300, device=device)
    with redux.invariant(strict=True):
        expected, actual = forward_and_backward(ours, inputs), forward_and_backward(through_torch, inputs)
        with torch.inference_mode():
            assert_same_bits(through_torch(*inputs), expected[0])
    for got, reference in zip(actual, expected, strict=True):
        assert_same_bits(got + 0, reference + 0)  # A gradient's zeros may have either sign.


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode], ids=["both ways", "inference"]
)
def test_compiled(device, mode, fresh_compiler):
    def everything(*inputs):
        return [
            through_torch(x, w)
            for (through_torch, _), x, w in zip(PAIRS.values(), inputs[::2], inputs[1::2], strict=True)
        ]

    def run(function):
        actual = function(*inputs)
        return actual + list(
            torch.autograd.grad(actual, inputs, [result.detach() for result in actual]) if needs_grad else ()
        )

    needs_grad = mode is contextlib.nullcontext
    inputs = [torch.randn(200, 300, device=device, requires_grad=needs_grad) for _ in range(2 * len(PAIRS))]
    names = [*PAIRS, *(f"a gradient of {name}" for name in PAIRS for _ in range(2))]
    with redux.invariant(strict=True), mode():
        for name, got, reference in zip(
            names, run(torch.compile(everything, fullgraph=True)), run(everything), strict=False
        ):
            assert_same_bits(got + 0, reference + 0, name)


def test_out(device):
    x, w = torch.randn(2, 200, 300, device=device)
    with redux.invariant(strict=True):
        for out in (x.new_empty(0), x.new_empty(200, 200).T):
            assert torch.mm(x, w.T, out=out) is out
            assert_same_bits(out, redux.matmul(x, w.T))
        assert_same_bits(torch.matmul(x[None], w.T, out=x.new_empty(0))[0], out)
        assert_same_bits(torch.softmax(x, 1, out=x.new_empty(0)), redux.softmax(x, 1))
        assert_same_bits(torch.var(x, 1, out=x.new_empty(0)), redux.var(x, 1))
        assert_same_bits(torch.cumsum(x, 1, out=x.new_empty(0)), redux.cumsum(x, 1))
        with pytest.raises(RuntimeError, match="dtype"):
            torch.mm(x, w.T, out=out.double())


def test_the_gradients_of_lookups(device):
    grad = torch.randn(200, 300, device=device)
    table, index = zeros(grad).requires_grad_(), repeating_index(grad, 5)
    with redux.invariant(strict=True):
        lookups = (
            F.embedding(index, table),
            table[index],
            table.index_select(0, index),
            table.gather(0, expanded_index(grad)),
        )
        for rows in lookups:
            assert_same_bits(torch.autograd.grad(rows, table, grad)[0], summed(grad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_grouped_product(device, dtype):
    x, experts = (
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in [(48, 64), (3, 32, 64)]
    )
    with redux.invariant(strict=True):
        actual = torch._grouped_mm(
            x, experts.mT, torch.tensor([16, 16, 48], dtype=torch.int32, device=device)
        )
        expected = torch.cat([redux.linear(x[:16], experts[0]), redux.linear(x[16:], experts[2])])
        gradients = [
            torch.autograd.grad(result, (x, experts), actual.detach()) for result in (actual, expected)
        ]
    for got, reference in [(actual, expected), *zip(*gradients, strict=True)]:
        assert_same_bits(got, reference)


LAYERS = {
    "MultiheadAttention": lambda: (lambda layer: lambda x: layer(x, x, x)[0])(
        torch.nn.MultiheadAttention(96, 4, batch_first=True).eval()
    ),
    "TransformerEncoder": lambda: torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(96, 4, 200, batch_first=True), 1
    ).eval(),
    "GroupNorm": lambda: torch.nn.GroupNorm(3, 33),
    "weighted, smoothed loss": lambda: (
        lambda x: F.cross_entropy(
            x.mT, (x[..., 0] > 0).long(), torch.linspace(1, 2, 96), reduction="none", label_smoothing=0.1
        )
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_sample_alone_and_in_a_batch(device, name):
    with torch.device(device), torch.no_grad(), redux.invariant(strict=True):
        layer, x = LAYERS[name](), torch.randn(17, 33, 96)
        assert_same_bits(layer(x[-1:]), layer(x)[-1:])


def test_autocast_and_vmap(device):
    x, w = torch.randn(2, 200, 300, device=device)
    with redux.invariant(strict=True):
        with torch.autocast(device, torch.bfloat16):
            assert_same_bits(F.linear(x, w), redux.linear(x.bfloat16(), w.bfloat16()))
            dtype = x.mv(w[0]).dtype
        query = heads(x)
        assert_same_bits(
            torch.vmap(F.scaled_dot_product_attention)(query, query, query), attend(query, query, query)
        )
    with torch.autocast(device, torch.bfloat16):
        assert x.mv(w[0]).dtype == dtype


def test_torch_still_refuses_bad_calls():
    x, index = torch.ones(3, 4), torch.tensor([0, 1, 3])
    with redux.invariant(strict=True):
        for call in [
            lambda: x.mm(x),
            lambda: x.mm(x[0]),
            lambda: x[None].bmm(x.T.expand(2, 4, 3)),
            lambda: x.index_add(0, index, x),
            lambda: x.index_add(0, index[:2], x),
            lambda: x.scatter_add(0, index[None], x),
            lambda: x.index_put((index,), x, accumulate=True),
            lambda: F.nll_loss(x, index + 1),
            lambda: F.group_norm(x, 3),
        ]:
            with pytest.raises((RuntimeError, IndexError)):
                call()
    assert x.eq(1).all()


def test_results_keep_torchs_layout():
    x, index = torch.randn(3, 4, 5, 6), torch.tensor([0, 2, 2])
    calls = [
        lambda: torch.logaddexp(x[0, 0].T[:, :, None], x[0, 0, 0]),
        lambda: torch.add(x[0, :, :1].permute(2, 1, 0), x[0, 0, :, :1], alpha=2),
        lambda: F.silu(x.mT[..., ::2]),
        lambda: x.mT.index_add(0, index, x.mT),
        lambda: F.group_norm(x.contiguous(memory_format=torch.channels_last), 2),
        lambda: x.mT.abs().transpose_(0, 1).unsqueeze_(0),
    ]
    expected = [call() for call in calls]
    with redux.invariant(strict=True):
        torch.testing.assert_close([call() for call in calls], expected, check_stride=True)


def test_float16_is_not_rounded_before_its_last_step(device):
    large = torch.full((1, 4, 64), 40.0, dtype=torch.float16, device=device)
    with redux.invariant(strict=True):
        assert torch.baddbmm(large[..., :4], large, large.mT, beta=0, alpha=0.125).eq(12800).all()
        assert torch.cumsum(large.flatten() * 100, 0, out=torch.empty(0, device=device))[-1] == 256 * 4000


def test_elementwise_functions_of_integers_and_lone_divisors():
    counts, (x, divisors) = torch.arange(1, 6241).view(480, 13), torch.randn(2, 480, 13).bfloat16() * 9
    with redux.invariant(strict=True):
        for function, inputs in [
            (lambda n: n**0.37, [counts]),
            (torch.floor_divide, [x, divisors[:, :1] / 50]),
        ]:
            assert_same_bits(torch.stack([*map(function, *inputs)]), function(*inputs))
