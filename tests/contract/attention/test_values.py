"""Attention against the oracle, and against itself however it is run."""

import itertools
from unittest import mock

import oracle
import pytest
import torch
import torch.nn.functional as F
from support import ATTENTION, FLOATS, Fenced, Target, assert_same_bits, name_of, randn, replanning, threads

import torch_reduce_ops as redux
from torch_reduce_ops._backends.gpu import DeviceInfo

attend = redux.scaled_dot_product_attention
each_dtype = pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)


def operands(target, dtype, batch, queries, keys, heads=(4, 2), sizes=(32, 32)):
    target.require(ATTENTION, dtype)
    shapes = (heads[0], queries, sizes[0]), (heads[1], keys, sizes[0]), (heads[1], keys, sizes[1])
    return [randn(target, dtype, batch, *shape) for shape in shapes]


def result_and_grads(inputs, grad, *args, function=attend, **options):
    """Returns the result, and the gradients of the query, key and value."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs, *args, enable_gqa=True, **options)
    return result, *torch.autograd.grad(result, inputs, grad)


def check(target, inputs, mask=None, **options):
    target.require(ATTENTION, inputs[0].dtype, oracle=True)
    options, grad = (
        {"attn_mask": mask, **options},
        randn(target, inputs[0].dtype, *inputs[0].shape[:3], inputs[2].shape[3]),
    )
    expected = oracle.attention.gradients(grad, *inputs, enable_gqa=True, **options)
    expected = oracle.expected(ATTENTION, *inputs, enable_gqa=True, **options), *expected
    actual = result_and_grads(
        inputs, grad, function=lambda *args, **kwargs: target.run(ATTENTION, *args, **kwargs), **options
    )
    for name, got, wanted in zip(("result", "query", "key", "value"), actual, expected, strict=True):
        assert_same_bits(got, wanted, name)


def holes(queries, keys):
    """Returns a random mask that also hides the first keys, a whole block, and everything from one query."""
    seen = torch.rand(queries, keys) < 0.7
    seen[:, :5] = seen[3] = seen[:, 69:133] = False
    return seen


MASKS = {
    "none": lambda queries, keys: None,
    "holes": holes,
    "padded": lambda queries, keys: (
        torch.ones(queries, keys).tril(keys - queries).mul(torch.arange(keys) > 2).bool()
    ),
    "window": lambda queries, keys: (
        torch.ones(queries, keys).tril(keys - queries).triu(keys - queries - 5).bool()
    ),
    "bias for each head": lambda queries, keys: torch.randn(2, queries, keys).masked_fill(
        ~holes(queries, keys), -torch.inf
    ),
}


@pytest.mark.parametrize(
    ("dtype", "mask", "causal"),
    [
        *((torch.float32, mask, False) for mask in MASKS),
        (torch.bfloat16, "none", True),
        (torch.float16, "holes", True),
        (torch.float64, "bias for each head", False),
    ],
    ids=name_of,
)
def test_against_the_oracle(target, dtype, mask, causal):
    queries = 5 if dtype == torch.float64 else 70
    mask = MASKS[mask](queries, 140)
    inputs = operands(target, dtype, 1, queries, 140, (2, 1), (5, 9))
    check(target, inputs, None if mask is None else mask.to(target.device), is_causal=causal)


@pytest.mark.parametrize("sizes", [(1, 1), (80, 40), (256, 256)], ids=name_of)
def test_head_sizes(kernel_target, sizes):
    check(kernel_target, operands(kernel_target, torch.float32, 1, 9, 66, (1, 1), sizes))


def test_special_values(target):
    query, key, value = operands(target, torch.float32, 1, 6, 70, (1, 1), (4, 4))
    query[0, 0, :4, 0] = query.new_tensor([torch.nan, torch.inf, 1e4, -1e30])
    key[0, 0, :, 0], value[0, 0, 0, 0] = key[0, 0, :, 0].abs(), 1e-42
    result = target.check(ATTENTION, query, key, value)
    assert result[0, 0, :2].isnan().all() and result[0, 0, 2:].isfinite().all()


@each_dtype
def test_a_query_that_sees_no_key_gives_zeros(target, dtype):
    inputs = operands(target, dtype, 1, 2, 3, (1, 1), (8, 8))
    for hidden in (
        torch.tensor(False),
        torch.tensor(-torch.inf),
        torch.tensor(torch.finfo(dtype).min, dtype=dtype),
    ):
        actual = result_and_grads(inputs, torch.ones_like(inputs[0]), hidden.to(target.device).expand(2, 3))
        for tensor in actual:
            assert_same_bits(tensor, torch.zeros_like(tensor))
    assert_same_bits(attend(inputs[0], inputs[1][:, :, :0], inputs[2][:, :, :0]), torch.zeros_like(inputs[0]))


@each_dtype
def test_prefilled_in_chunks_and_decoded(kernel_target, dtype):
    query, key, value = operands(kernel_target, dtype, 2, 260, 260)
    prefilled = attend(query, key, value, is_causal=True, enable_gqa=True)
    causal = torch.ones(260, 260, dtype=torch.bool, device=query.device).tril()
    edges = [edge + step for edge in (2, 16, 32, 64, 128, 192, 256) for step in (-1, 0, 1)]
    for begin, end in itertools.pairwise([0, *edges]):
        decoded = attend(query[1:, :, end - 1 : end], key[1:, :, :end], value[1:, :, :end], enable_gqa=True)
        assert_same_bits(decoded, prefilled[1:, :, end - 1 : end], f"decoded at {end}")
        short = attend(
            *(tensor[:, :, :end] for tensor in (query, key, value)), is_causal=True, enable_gqa=True
        )
        assert_same_bits(short, prefilled[:, :, :end], f"the first {end}")
        for keys in (end, 260):  # A cache that grows, and one of a fixed length.
            chunk = query[:, :, begin:end], key[:, :, :keys], value[:, :, :keys], causal[begin:end, :keys]
            assert_same_bits(attend(*chunk, enable_gqa=True), prefilled[:, :, begin:end], f"chunk to {end}")
    repeated = [tensor.repeat_interleave(2, 1) for tensor in (key, value)]
    assert_same_bits(
        attend(query[:, 3:], *(tensor[:, 3:] for tensor in repeated), is_causal=True), prefilled[:, 3:]
    )


@each_dtype
@pytest.mark.parametrize("additive", [False, True], ids=["boolean", "additive"])
def test_padded_on_either_side_in_a_batch(kernel_target, dtype, additive):
    """The gradients are checked too."""
    spans = [(0, 200), (1, 64), (63, 128), (65, 200), (71, 72), (0, 129)]
    inputs = operands(kernel_target, dtype, len(spans), 200, 200)
    positions = torch.arange(200, device=kernel_target.device)
    real = torch.stack([(positions >= begin) & (positions < end) for begin, end in spans])[:, None]
    mask, grad = (
        real[:, :, None] & (positions <= positions[:, None]),
        torch.randn_like(inputs[0]) * real[..., None],
    )
    if additive:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)
    padded = result_and_grads(inputs, grad, mask)
    for row, span in enumerate(spans):
        part = slice(row, row + 1), slice(None), slice(*span)
        for got, wanted in zip(
            padded,
            result_and_grads([tensor[part] for tensor in inputs], grad[part], is_causal=True),
            strict=True,
        ):
            assert_same_bits(got[part], wanted, span)


@pytest.mark.parametrize("size", [96, 128])
def test_a_decoded_query_in_a_large_batch_and_a_misaligned_cache(kernel_target, size):
    """On an H100, few queries share out the values' columns, and only aligned keys go through wgmma."""
    query, key, value = operands(kernel_target, torch.bfloat16, 40, 130, 130, sizes=(size, size))
    prefilled = attend(query, key, value, is_causal=True, enable_gqa=True)
    for batch, offset in ((1, 0), (40, 0), (1, 1)):
        cache = (
            Fenced(tensor[:batch], tensor.device, 1, offset).out.copy_(tensor[:batch])
            for tensor in (key, value)
        )
        decoded = attend(query[:batch, :, -1:], *cache, enable_gqa=True)
        assert_same_bits(decoded, prefilled[:batch, :, -1:], (batch, offset))


@pytest.mark.parametrize("sizes", [(128, 32), (64, 16), (32, 128)], ids=name_of)
def test_misaligned_heads_of_two_sizes(kernel_target, sizes):
    inputs = operands(kernel_target, torch.float16, 1, 70, 130, sizes=sizes)
    grad = randn(kernel_target, torch.float16, 1, 4, 70, sizes[1])
    moved = [Fenced(tensor, tensor.device, 1, 1).out.copy_(tensor) for tensor in inputs]
    for got, wanted in zip(result_and_grads(moved, grad), result_and_grads(inputs, grad), strict=True):
        assert_same_bits(got, wanted)


def test_every_layout(target):
    inputs = operands(
        target, torch.float32 if target.backend == "reference" else torch.bfloat16, 2, 5, 9, (2, 1), (8, 8)
    )
    grad = torch.randn_like(inputs[0])
    expected = result_and_grads(inputs, grad)
    for layout in [(1, 0, (0, 2, 1, 3)), (1, 1, None), (2, 0, None), (1, 0, (0, 1, 3, 2))]:
        *moved, moved_grad = (
            Fenced(tensor, target.device, *layout).out.copy_(tensor) for tensor in (*inputs, grad)
        )
        for got, wanted in zip(result_and_grads(moved, moved_grad), expected, strict=True):
            assert_same_bits(got, wanted, layout)
    cache = torch.cat([inputs[1]] * 2, 2)[:, :, :9]
    assert "copy" not in redux.explain(ATTENTION, inputs[0], cache, cache, enable_gqa=True).kernel


def test_other_ranks_and_broadcasts(target):
    target.require(ATTENTION)
    for shapes, options in [
        ([(3, 4), (5, 4), (5, 2), (3, 5)], {}),
        ([(2, 3, 4), (5, 4), (2, 5, 4), (5,)], {}),
        ([(2, 1, 3, 2, 4), (1, 2, 1, 5, 4), (3, 5, 4), (2, 1, 1, 1, 5)], {}),
        ([(1, 6, 2, 4), (2, 2, 5, 4), (2, 3, 5, 4)], {"enable_gqa": True}),
    ]:
        target.check(ATTENTION, *(randn(target, torch.float32, *shape) for shape in shapes), **options)


def test_any_number_of_threads():
    inputs = operands(Target("cpu", "cpu"), torch.float32, 1, 300, 300)
    grad = torch.randn_like(inputs[0])
    expected = result_and_grads(inputs, grad, is_causal=True)
    for count in (1, 3, 7):
        with threads(count):
            for got, wanted in zip(result_and_grads(inputs, grad, is_causal=True), expected, strict=True):
                assert_same_bits(got, wanted)


def test_over_65535_heads(kernel_target):
    inputs = operands(kernel_target, torch.float32, 2, 1, 2, (35000, 35000), (4, 4))
    assert_same_bits(
        attend(*inputs)[1:, -3:], oracle.expected(ATTENTION, *(tensor[1:, -3:] for tensor in inputs))
    )


@pytest.mark.huge
def test_offsets_over_2_to_the_31(kernel_target):
    small = operands(kernel_target, torch.bfloat16, 1, 3, 3, (1, 1))[0]
    storage = small.new_empty(2**31 + 4096)
    far_apart = storage.as_strided(small.shape, (0, 0, 2**30 + 8, 1)).copy_(small)
    for got, wanted in zip(
        result_and_grads([far_apart] * 3, far_apart), result_and_grads([small] * 3, small), strict=True
    ):
        assert_same_bits(got, wanted)


def errors(function, inputs, grad, **options):
    """Returns the root mean square error of the result and of each gradient, against float64."""
    exact = result_and_grads(
        [tensor.double() for tensor in inputs],
        grad.double(),
        function=F.scaled_dot_product_attention,
        **options,
    )
    actual = result_and_grads(inputs, grad, function=function, **options)
    return torch.stack(
        [(got - wanted).square().mean().sqrt() for got, wanted in zip(actual, exact, strict=True)]
    )


@each_dtype
@pytest.mark.parametrize("size", [64, 256])
def test_the_error_is_at_most_twice_that_of_torch(kernel_target, dtype, size):
    inputs = operands(kernel_target, dtype, 1, 300, 300, sizes=(size, size))
    grad = torch.randn_like(inputs[0])
    ours, of_torch = (
        errors(function, inputs, grad, is_causal=True)
        for function in (attend, F.scaled_dot_product_attention)
    )
    assert (ours <= 2 * of_torch).all(), (ours, of_torch)


def test_the_16_bit_steps_of_a_gpu_in_the_interpreter(target):
    if not target.interpreted:
        pytest.skip("a GPU takes them in every test")
    from torch_reduce_ops._operators.attention import triton

    inputs = operands(target, torch.float16, 1, 20, 70, (1, 1), (8, 8))
    grad, mask = torch.randn_like(inputs[0]), torch.randn(20, 70).masked_fill(~holes(20, 70), -9)
    with replanning(), mock.patch.object(triton, "target_of", lambda _: DeviceInfo(2, 90, 0)):
        actual = result_and_grads(inputs, grad, mask)
    with redux.use_backend("cpu"):
        expected = result_and_grads(inputs, grad, mask)
    assert not torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
