"""Very many heads, sequences and elements, the largest sizes that are taken, and a call's memory."""

import pytest
import torch
from attention_cases import CAUSAL, EVERYTHING, in_pages, packed_case, padded_case
from support import assert_all_same_bits, peak_bytes
from torch.nn.attention.bias import causal_lower_right

import torch_reduce_ops as redux


def test_over_65535_heads(kernel_target):
    case = padded_case(kernel_target, torch.float32, 1, 2, 2, (70_000, 35_000))
    (query, key, value), (grad,) = case.args, case.random_grads()
    expected = case.with_inputs([query[:, -4:], key[:, -2:], value[:, -2:]]).expected([grad[:, -4:]])
    pairs = zip(case.results_and_gradients([grad]), expected, strict=True)
    assert_all_same_bits([got[:, -wanted.shape[1] :] for got, wanted in pairs], expected)


@pytest.mark.slow
def test_over_65535_sequences(kernel_target):
    case = packed_case(kernel_target, torch.float32, [2] * 70_000, [2] * 70_000, (2, 1))
    (grad,) = case.random_grads()
    packed = [x.unflatten(0, (-1, 2)).transpose(1, 2) for x in case.results_and_gradients([grad])]
    *inputs, grad = (x.unflatten(0, (-1, 2)).transpose(1, 2) for x in (*case.inputs, grad))
    padded = padded_case(kernel_target, torch.float32, 0, 2, 2).with_inputs(inputs)
    assert_all_same_bits(padded.results_and_gradients([grad]), packed)
    expected = padded.with_inputs([x[-2:] for x in inputs]).expected([grad[-2:]])
    assert_all_same_bits([x[-2:] for x in packed], expected)


def spread_out(tensor, dim):
    """Returns a copy whose last entry along `dim` lies over 2^31 elements after its first."""
    strides = list(tensor.stride())
    strides[dim] = (2**31 // (tensor.shape[dim] - 1) // 4096 + 1) * 4096
    storage = tensor.new_empty(strides[dim] * (tensor.shape[dim] - 1) + tensor.numel())
    return storage.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.huge
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_over_2_to_the_31(kernel_target, dim):
    case = padded_case(kernel_target, torch.bfloat16, 3, 3, 3, (6, 3))
    small = case.args[0]
    found = [
        case.with_inputs([x, x[:, 3:], x[:, ::2]]).results_and_gradients([x])
        for x in (spread_out(small, dim), small)
    ]
    assert_all_same_bits(*found)


@pytest.mark.huge
def test_packed_rows_and_pages_over_2_to_the_31(kernel_target):
    packed = packed_case(kernel_target, torch.bfloat16, [3, 3], [40, 70], **CAUSAL)
    for case in (packed, in_pages(packed, 16)):
        query, key, _ = case.inputs
        if case is not packed:  # The pool's last page must be one that is read.
            case.options["block_table"][1, 0], key[-1] = len(key) - 1, 1
        found = [case.with_inputs([query, x, x]).results() for x in (spread_out(key, 0), key)]
        assert_all_same_bits(*found)


def test_over_2_to_the_30_keys_are_refused(device):
    query = torch.ones(1, 1, 16, device=device)
    key = query.expand(1, 2**30 + 1, 16)
    with pytest.raises(RuntimeError, match=r"at most 2\^30 keys"):
        redux.scaled_dot_product_attention(query, key, key)


def test_the_limits_of_a_gpu():
    with torch._subclasses.FakeTensorMode():
        offsets = torch.empty(2, dtype=torch.int32, device="cuda")
        for attend in (
            lambda x: redux.scaled_dot_product_attention(x, x, x),
            lambda x: redux.varlen_attn(x, x, x, offsets, offsets, 2, 2),
        ):
            assert attend(torch.empty(2, 1, 512, device="cuda")).shape == (2, 1, 512)
            with pytest.raises(RuntimeError, match="at most 512"):
                attend(torch.empty(2, 1, 513, device="cuda"))
            with pytest.raises(TypeError, match="on a GPU"):
                attend(torch.empty(2, 1, 8, dtype=torch.float64, device="cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["everything", "dropout", "causal_lower_right", "padding mask", "packed"])
def test_memory_is_linear_in_the_length(kernel_target, way):
    length = 4096
    if way == "packed":
        case = packed_case(kernel_target, torch.float32, [length, 5], [length, 5], (2, 1), **CAUSAL)
    else:
        options = {
            "everything": lambda: EVERYTHING,
            "dropout": lambda: {"dropout_p": 0.1, "is_causal": True},
            "causal_lower_right": lambda: {"attn_mask": causal_lower_right(length - 9, length)},
            "padding mask": lambda: {"attn_mask": torch.arange(length, device=kernel_target.device) > 3000},
        }
        case = padded_case(kernel_target, torch.float32, 1, length - 9, length, (2, 1), **options[way]())
    grads = case.random_grads()
    # Even a boolean mask that the heads share would take twice this.
    assert peak_bytes(lambda: case.results_and_gradients(grads), kernel_target.device) < length * length // 2
