"""A sequence's gradients have the same bits alone, batched, padded, packed, and under a window or its mask.

The sinks are left out of the comparisons of whole batches, since their gradient is a sum over all sequences.
"""

import pytest
import torch
from attention_cases import (
    CAUSAL,
    EVERYTHING,
    WINDOW,
    as_a_batch_of_one,
    as_float_mask,
    each_dtype,
    heads_first,
    packed_by_a_mask,
    packed_case,
    padded_case,
    part_of,
    rows_of,
    sequence_of,
    with_limits_as_a_mask,
)
from support import assert_all_same_bits, name_of, threads

# Where each sequence of a padded batch lies. Most cross the edge of a piece, which is 256 places long.
SPANS = [slice(0, 600), slice(1, 64), slice(63, 400), slice(257, 600), slice(71, 73), slice(0, 257)]


def without_the_sinks(case, tensors):
    return tensors[: case.result_count + 3]


def assert_each_span_is_as_alone(padded, unpadded):
    """The two cases have the same inputs. The padding gets no gradient."""
    (grad,) = padded.random_grads()
    grad = grad * real_places(grad.device)[:, None, :, None]
    actual = padded.results_and_gradients([grad])
    for number, span in enumerate(SPANS):
        batch = slice(number, number + 1)
        expected = part_of(unpadded, batch, span, span).results_and_gradients(rows_of([grad], span, batch))
        assert_all_same_bits(rows_of(actual, span, batch), expected, span)


def real_places(device):
    places = torch.arange(600, device=device)
    return torch.stack([(places >= span.start) & (places < span.stop) for span in SPANS])


@each_dtype
@pytest.mark.parametrize("hiding", [False, "lowest", -1e4])
def test_padded_on_either_side_under_a_causal_mask(kernel_target, dtype, hiding):
    """With -1e4, a query of the padding on the left has no higher entry, and so sees every key."""
    case = padded_case(kernel_target, dtype, len(SPANS), 600, 600, (2, 1))
    mask = real_places(kernel_target.device)[:, None, None].expand(-1, 1, 600, -1).tril()
    if hiding:
        mask = as_float_mask(mask, dtype, torch.finfo(dtype).min if hiding == "lowest" else hiding)
    assert_each_span_is_as_alone(case.with_options(attn_mask=mask), case.with_options(is_causal=True))


@each_dtype
@pytest.mark.parametrize("is_causal", [False, True])
def test_padded_with_a_mask_of_the_keys_alone(kernel_target, dtype, is_causal):
    """As in BERT, the queries of the padding see the real keys."""
    case = padded_case(kernel_target, dtype, len(SPANS), 600, 600, (2, 1), is_causal=is_causal)
    mask = real_places(kernel_target.device)[:, None, None]
    assert_each_span_is_as_alone(case.with_options(attn_mask=mask), case)


@each_dtype
@pytest.mark.parametrize("options", [CAUSAL, EVERYTHING], ids=["causal", "everything"])
def test_in_a_batch(kernel_target, dtype, options):
    case = padded_case(kernel_target, dtype, 17, 300, 300, **options)
    grads, batch, every_row = case.random_grads(), slice(15, 16), slice(None)
    together = without_the_sinks(case, case.results_and_gradients(grads))
    alone = part_of(case, batch, every_row, every_row).results_and_gradients(rows_of(grads, every_row, batch))
    assert_all_same_bits(rows_of(together, every_row, batch), without_the_sinks(case, alone))


@each_dtype
@pytest.mark.parametrize(
    "options", [{}, CAUSAL, WINDOW, EVERYTHING], ids=["bidirectional", "causal", "window", "everything"]
)
def test_packed_by_offsets_and_by_a_mask(kernel_target, dtype, options):
    queries, keys = [65, 2, 300, 0, 257, 9, 3], [65, 2, 1100, 5, 257, 4, 0]
    case = packed_case(kernel_target, dtype, queries, keys, **options)
    grads, count = case.random_grads(), case.result_count
    packed = case.results_and_gradients(grads)
    packed = [*as_a_batch_of_one(packed[:count]), *map(heads_first, packed[count : count + 3])]
    grads = as_a_batch_of_one(grads)
    masked = packed_by_a_mask(case).results_and_gradients(grads)
    assert_all_same_bits(without_the_sinks(case, masked), packed, "packed by a mask")
    for number in range(len(queries)):
        alone, own_queries, own_keys = sequence_of(case, number)
        expected = without_the_sinks(case, alone.results_and_gradients(rows_of(grads, own_queries)))
        actual = [*rows_of(packed[:-2], own_queries), *rows_of(packed[-2:], own_keys)]
        assert_all_same_bits(actual, expected, f"sequence {number}")


@each_dtype
@pytest.mark.parametrize(
    "limits",
    [
        {"window_size": (0, 0)},
        {"window_size": (5, 0)},
        {"window_size": (63, 64)},
        {"window_size": (1030, -1)},
        {"window_size": (-1, 3)},
        {"window_size": (100, 100), "is_causal": True},
        {"is_causal": True},
    ],
    ids=name_of,
)
def test_a_window_equals_its_mask(kernel_target, dtype, limits):
    for queries, keys in [(300, 300), (70, 1200), (330, 100)]:
        case = padded_case(kernel_target, dtype, 1, queries, keys, (2, 1), **limits)
        grads = case.random_grads()
        expected = with_limits_as_a_mask(case).results_and_gradients(grads)
        assert_all_same_bits(case.results_and_gradients(grads), expected, (queries, keys))


@pytest.mark.parametrize(("queries", "keys"), [(600, 600), (1, 5000)])
def test_any_number_of_threads(kernel_target, queries, keys):
    if kernel_target.on_gpu:
        pytest.skip("only the CPU's kernels use these threads")
    case = padded_case(kernel_target, torch.float32, 1, queries, keys, (2, 1), **CAUSAL)
    grads = case.random_grads()
    expected = case.results_and_gradients(grads)
    for count in (1, 3, 7):
        with threads(count):
            assert_all_same_bits(case.results_and_gradients(grads), expected, count)
