"""No stride, offset, rank or broadcast of an argument changes a bit."""

import pytest
import torch
from attention_cases import CAUSAL, EVERYTHING, each_dtype, in_pages, packed_case, padded_case
from attention_checks import assert_same_when_decoded
from support import ATTENTION, Fenced, assert_all_same_bits, name_of, randn

import torch_reduce_ops as redux


def laid_out(tensor, step=1, offset=0, order=None):
    return Fenced(tensor, tensor.device, step, offset, order).out.copy_(tensor)


def other_layouts(tensor):
    """Yields the tensor at an odd offset, stepped, and with its heads or its last dim transposed."""
    *batch, first, second, last = range(tensor.dim())
    yield laid_out(tensor, offset=1)
    yield laid_out(tensor, step=2)
    yield laid_out(tensor, order=(*batch, second, first, last))
    yield laid_out(tensor, order=(*batch, first, last, second))


def assert_no_layout_matters(case):
    """Changes the layout of the query, key, value and gradient, one at a time."""
    tensors = [*case.inputs, *case.random_grads()]
    expected = case.results_and_gradients(tensors[3:])
    for position, tensor in enumerate(tensors):
        for changed in other_layouts(tensor):
            *inputs, grad = *tensors[:position], changed, *tensors[position + 1 :]
            actual = case.with_inputs(inputs).results_and_gradients([grad])
            assert_all_same_bits(actual, expected, (position, changed.stride(), changed.storage_offset()))


@each_dtype
def test_each_padded_operand(kernel_target, dtype):
    assert_no_layout_matters(padded_case(kernel_target, dtype, 2, 70, 130, **CAUSAL))


def test_each_packed_operand(kernel_target):
    assert_no_layout_matters(packed_case(kernel_target, torch.bfloat16, [70, 3], [130, 9], **CAUSAL))


@pytest.mark.slow
def test_all_operands_at_once(target):
    case = padded_case(target, torch.float32, 2, 5, 9, (2, 1))
    (grad,) = case.random_grads()
    expected = case.results_and_gradients([grad])
    for *inputs, changed_grad in zip(*map(other_layouts, (*case.inputs, grad)), strict=True):
        assert_all_same_bits(case.with_inputs(inputs).results_and_gradients([changed_grad]), expected)


def test_expanded_operands(kernel_target):
    case = padded_case(kernel_target, torch.bfloat16, 2, 70, 130, **CAUSAL)
    tensors = [*case.inputs, *case.random_grads()]
    for dim in range(4):
        *inputs, grad = (tensor.narrow(dim, 0, 1).expand_as(tensor) for tensor in tensors)
        dense = case.with_inputs([tensor.contiguous() for tensor in inputs])
        expected = dense.results_and_gradients([grad.contiguous()])
        assert_all_same_bits(case.with_inputs(inputs).results_and_gradients([grad]), expected, dim)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=name_of)
def test_masks(kernel_target, mask_dtype):
    visible = torch.rand(2, 4, 70, 130, device=kernel_target.device) < 0.5
    mask = visible if mask_dtype == torch.bool else torch.randn_like(visible.float()).where(visible, -1e9)
    case = padded_case(kernel_target, torch.float32, 2, 70, 130)
    grads = case.random_grads()
    for changed in [*other_layouts(mask), *(mask.narrow(dim, 0, 1) for dim in range(4))]:
        expected = case.with_options(attn_mask=changed.expand_as(mask).contiguous()).results_and_gradients(
            grads
        )
        actual = case.with_options(attn_mask=changed).results_and_gradients(grads)
        assert_all_same_bits(actual, expected, (changed.shape, changed.stride()))


def test_pools_tables_and_sinks(kernel_target):
    case = in_pages(packed_case(kernel_target, torch.bfloat16, [1, 1], [130, 9], **EVERYTHING), 10)
    query, key, value, cu_seq_q, *rest = case.args
    expected = case.results()
    for pools in zip(other_layouts(key), other_layouts(value), strict=True):
        assert_all_same_bits(case._replace(args=[query, *pools, cu_seq_q, *rest]).results(), expected)
    for layout in ({"offset": 1}, {"step": 2}):
        options = {
            name: laid_out(case.options[name], **layout) for name in ("seqused_k", "block_table", "sinks")
        }
        changed = case._replace(args=[query, key, value, laid_out(cu_seq_q, **layout), *rest])
        assert_all_same_bits(changed.with_options(**options).results(), expected, layout)


@pytest.mark.parametrize("sizes", [(128, 32), (32, 128)], ids=name_of)
def test_misaligned_heads_of_two_sizes(kernel_target, sizes):
    case = padded_case(kernel_target, torch.float16, 1, 70, 130, sizes=sizes)
    grads, shifted = case.random_grads(), case.with_inputs([laid_out(x, offset=1) for x in case.inputs])
    assert_all_same_bits(shifted.results_and_gradients(grads), case.results_and_gradients(grads))


def test_decoded_from_a_misaligned_cache(kernel_target):
    case = padded_case(kernel_target, torch.bfloat16, 1, 70, 1100, **CAUSAL)
    assert_same_when_decoded(case.with_inputs([laid_out(x, offset=1) for x in case.inputs]), case.results())


def test_the_start_of_a_longer_cache_is_not_copied(target):
    case = padded_case(target, torch.float32, 2, 5, 18)
    query, key, value = case.args
    assert (
        "copy" not in redux.explain(ATTENTION, query, key[:, :, :9], value[:, :, :9], enable_gqa=True).kernel
    )


@pytest.mark.slow
def test_other_ranks_and_broadcasts(target):
    target.require(ATTENTION)
    for shapes, options in [
        ([(3, 16), (5, 16), (5, 16), (3, 5)], {}),
        ([(2, 3, 16), (5, 16), (2, 5, 16), (5,)], {}),
        ([(2, 1, 3, 2, 16), (1, 2, 1, 5, 16), (3, 5, 16), (2, 1, 1, 1, 5)], {}),
        ([(1, 6, 2, 16), (2, 2, 5, 16), (2, 3, 5, 16)], {"enable_gqa": True}),
    ]:
        target.check(ATTENTION, *(randn(target, torch.float32, *shape) for shape in shapes), **options)
