"""A query's result has the same bits however its sequence is batched, padded, packed, paged or cut up."""

import itertools

import pytest
import torch
from attention_cases import (
    CAUSAL,
    EVERYTHING,
    Case,
    as_a_batch_of_one,
    as_float_mask,
    each_dtype,
    each_option_set,
    in_a_cache,
    in_pages,
    offsets_of,
    packed_by_a_mask,
    packed_case,
    padded_case,
    part_of,
    rows_of,
    sequence_of,
    with_limits_as_a_mask,
)
from attention_checks import assert_same_when_decoded
from support import VARLEN, assert_all_same_bits, name_of, on_a_small_gpu

# Tiles, blocks and splits end at these lengths. At 1095 and 2055, the long window starts at a block's edge.
EDGES = [
    edge + step for edge in (2, 16, 32, 64, 128, 256, 1024, 1088, 1095, 2048, 2055) for step in (-1, 0, 1)
]
LENGTH = 2100
ALL = slice(None)


def decoded_at(case, end):
    """Returns the call that decodes query `end - 1` from a sliding cache, which holds only its window."""
    left, _ = case.options["window_size"]
    first = 0 if left < 0 else max(end - 1 - left, 0)
    return part_of(case, ALL, slice(end - 1, end), slice(first, end)).without("window_size")


def last_queries_of(case, count):
    """Returns a packed case with only the last queries of each sequence, and the rows that those had."""
    query, key, value, cu_seq_q, cu_seq_k, _, max_k = case.args
    ranges = [range(max(end - count, start), end) for start, end in itertools.pairwise(cu_seq_q.tolist())]
    rows, offsets = [*itertools.chain(*ranges)], offsets_of(map(len, ranges), query.device)
    return Case(VARLEN, [query[rows], key, value, offsets, cu_seq_k, count, max_k], case.options), rows


@each_dtype
@each_option_set
def test_decoded_from_a_sliding_cache_and_from_a_whole_one(kernel_target, dtype, options):
    case = padded_case(kernel_target, dtype, 1, LENGTH, LENGTH, **options)
    prefilled = case.results()
    for end in EDGES:
        last = slice(end - 1, end)
        assert_all_same_bits(decoded_at(case, end).results(), rows_of(prefilled, last), f"sliding, at {end}")
        assert_all_same_bits(part_of(case, ALL, last, slice(end)).results(), rows_of(prefilled, last), end)


@each_dtype
@each_option_set
def test_prefilled_in_chunks(kernel_target, dtype, options):
    case = padded_case(kernel_target, dtype, 1, LENGTH, LENGTH, **options)
    prefilled = case.results()
    for start, end in itertools.pairwise([0, *EDGES[::2], LENGTH]):
        chunk = part_of(case, ALL, slice(start, end), slice(end))
        assert_all_same_bits(chunk.results(), rows_of(prefilled, slice(start, end)), (start, end))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=name_of)
def test_every_length_up_to_300(kernel_target, dtype):
    case = padded_case(kernel_target, dtype, 1, 300, 300, **CAUSAL)
    prefilled = case.results()
    decoded = torch.cat([decoded_at(case, end).results()[0] for end in range(1, 301)], 2)
    assert_all_same_bits([decoded], prefilled)
    for end in range(1, 301):
        start = part_of(case, ALL, slice(end), slice(end))
        assert_all_same_bits(start.results(), rows_of(prefilled, slice(end)), end)


@each_dtype
@pytest.mark.parametrize("options", [CAUSAL, EVERYTHING], ids=["causal", "everything"])
def test_in_a_cache_of_fixed_length_with_a_mask(kernel_target, dtype, options):
    case = padded_case(kernel_target, dtype, 1, 70, 1200, **options)
    expected, masked = case.results(), with_limits_as_a_mask(case)
    query, key, value = case.args
    for before, after in [(0, 1), (1, 0), (63, 1000), (1025, 64)]:
        caches = [torch.nn.functional.pad(x, (0, 0, before, after), value=torch.nan) for x in (key, value)]
        mask = torch.nn.functional.pad(masked.options["attn_mask"], (before, after))
        cached = masked._replace(args=[query, *caches]).with_options(attn_mask=mask)
        for queries in (ALL, slice(5, 6)):
            actual = part_of(cached, ALL, queries, ALL).results()
            assert_all_same_bits(actual, rows_of(expected, queries), (before, after, queries))


@each_dtype
@pytest.mark.parametrize("hiding", [-torch.inf, "lowest", -1e9, -1e4])
def test_every_way_to_hide_a_key_in_a_float_mask(kernel_target, dtype, hiding):
    visible = (torch.rand(70, 1200) < 0.7) & (torch.arange(1200) > 2 * torch.arange(70)[:, None])
    case = padded_case(kernel_target, dtype, 1, 70, 1200, attn_mask=visible.to(kernel_target.device))
    hiding = torch.finfo(dtype).min if hiding == "lowest" else hiding
    for mask_dtype in {dtype, torch.float32}:
        mask = as_float_mask(case.options["attn_mask"], mask_dtype, hiding)
        assert_all_same_bits(case.with_options(attn_mask=mask).results(), case.results(), mask_dtype)


@each_dtype
@each_option_set
def test_packed_by_offsets_and_by_a_mask(kernel_target, dtype, options):
    lengths = [65, 1, 1100, 0, 63, 129, 2]
    case = packed_case(kernel_target, dtype, lengths, lengths, **options)
    packed = as_a_batch_of_one(case.results())
    assert_all_same_bits(packed_by_a_mask(case).results(), packed, "packed by a mask")
    for number in range(len(lengths)):
        alone, queries, _ = sequence_of(case, number)
        assert_all_same_bits(alone.results(), rows_of(packed, queries), f"sequence {number}")


@each_dtype
@pytest.mark.parametrize(
    ("options", "page_size"),
    [(CAUSAL, 1), (CAUSAL, 16), (CAUSAL, 256), (EVERYTHING, 10), (CAUSAL, None)],
    ids=["1", "16", "256", "10 with everything", "a cache with no pages"],
)
def test_paged(kernel_target, dtype, options, page_size):
    """A batch has a sequence of each length at an edge. Its last queries are decoded, or taken as a chunk."""
    chunks = packed_case(kernel_target, dtype, [min(length, 20) for length in EDGES], EDGES, **options)
    expected = as_a_batch_of_one(chunks.results())
    for count in (20, 1):
        case, rows = last_queries_of(chunks, count)
        stored = in_pages(case, page_size) if page_size else in_a_cache(case, 3)
        assert_all_same_bits(as_a_batch_of_one(stored.results()), rows_of(expected, rows), count)


@each_dtype
def test_prefills_and_decoding_in_one_paged_call(kernel_target, dtype):
    case = packed_case(
        kernel_target, dtype, [1, 700, 1, 0, 2, 1], [3000, 1200, 5, 1100, 2100, 1025], **CAUSAL
    )
    paged = as_a_batch_of_one(in_pages(case, 16).results())
    for number in range(6):
        alone, queries, _ = sequence_of(case, number)
        assert_all_same_bits(rows_of(paged, queries), alone.results(), number)


@each_dtype
def test_sequences_that_share_their_pages(kernel_target, dtype):
    """Together they have far more keys than the pool holds."""
    lengths = [3100, 1024, 2049, 3100, 1, 3000, 1025]
    one = packed_case(kernel_target, dtype, [len(lengths)], [3100], **CAUSAL)
    paged, (whole, _, _) = in_pages(one, 16), sequence_of(one, 0)
    cu_seq_q = offsets_of([1] * len(lengths), kernel_target.device)
    shared = paged._replace(args=[*paged.inputs, cu_seq_q, None, 1, 3100]).with_options(
        seqused_k=cu_seq_q.new_tensor(lengths),
        block_table=paged.options["block_table"].repeat(len(lengths), 1),
    )
    actual = as_a_batch_of_one(shared.results())
    for number, length in enumerate(lengths):
        query = slice(number, number + 1)
        assert_all_same_bits(
            rows_of(actual, query), part_of(whole, ALL, query, slice(length)).results(), number
        )


@each_dtype
def test_loose_bounds_and_int64_offsets(kernel_target, dtype):
    case = packed_case(kernel_target, dtype, [1, 1, 1], [1100, 3, 70], **CAUSAL)
    *inputs, cu_seq_q, cu_seq_k, _, _ = case.args
    for bounds in [(1, 1101), (2, 1100), (500, 2**40)]:
        loose = case._replace(args=[*inputs, cu_seq_q, cu_seq_k, *bounds])
        assert_all_same_bits(loose.results(), case.results(), bounds)
    wide = case._replace(args=[*inputs, cu_seq_q, cu_seq_k.long(), 1, 1100])
    assert_all_same_bits(wide.results(), case.results())


@each_dtype
@pytest.mark.parametrize("density", [0.002, 0.05, 0.9])
@pytest.mark.parametrize("has_bias", [False, True], ids=["boolean", "bias"])
def test_random_sparse_masks(kernel_target, dtype, density, has_bias):
    """Each query of each head has a first key of its own."""
    mask = torch.rand(2, 4, 70, LENGTH) < density
    if has_bias:
        mask = torch.randn(mask.shape).masked_fill(~mask, -torch.inf).to(dtype)
    case = padded_case(kernel_target, dtype, 2, 70, LENGTH, attn_mask=mask.to(kernel_target.device))
    assert_same_when_decoded(case, case.results(), samples=20)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize(
    "options", [CAUSAL, {**EVERYTHING, "window_size": (66_000, 0)}], ids=["causal", "everything"]
)
def test_70000_keys(kernel_target, dtype, options):
    case = packed_case(kernel_target, dtype, [3, 70], [67, 70_000], (2, 1), **options)
    alone, queries, _ = sequence_of(case, 1)
    expected, packed = alone.results(), as_a_batch_of_one(case.results())
    assert_all_same_bits(rows_of(packed, queries), expected, "packed")
    assert_all_same_bits(packed_by_a_mask(case).results(), packed, "packed by a mask")
    assert_same_when_decoded(alone, expected)
    last, rows = last_queries_of(case, 1)
    paged = in_pages(last, 10 if "sinks" in options else 16)
    assert_all_same_bits(as_a_batch_of_one(paged.results()), rows_of(packed, rows), "paged")


@pytest.mark.slow
@each_dtype
@each_option_set
def test_a_prefill_of_70000(kernel_target, dtype, options):
    if options is CAUSAL and not kernel_target.on_gpu:
        pytest.skip("too much work for a CPU")
    case = padded_case(kernel_target, dtype, 1, 70_000, 70_000, (2, 1), **options)
    prefilled = case.results()
    for end in (1025, 65_535, 65_536, 65_537, 70_000):
        assert_all_same_bits(decoded_at(case, end).results(), rows_of(prefilled, slice(end - 1, end)), end)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("queries", [1, 5])
def test_any_size_of_batch(kernel_target, dtype, queries):
    """A GPU spreads a small batch's splits over its multiprocessors, but walks a large one's in turn."""
    for keys, sizes in [(1100, (1, 2, 15, 16, 17, 255, 256, 257)), (70, (5000,))]:
        case = padded_case(kernel_target, dtype, 3, queries, keys, (2, 1), **CAUSAL)
        (expected,) = case.results()
        for size in sizes:
            picked = torch.arange(size) % 3
            batch = case.with_inputs([tensor[picked] for tensor in case.inputs])
            assert_all_same_bits(batch.results(), [expected[picked]], size)
        if kernel_target.on_gpu:
            with on_a_small_gpu():
                assert_all_same_bits(case.results(), [expected], "on two multiprocessors")


@each_dtype
def test_one_long_sequence_among_short_and_empty_ones(kernel_target, dtype):
    keys = [0, 3, 70] * 10 + [20_000] + [64, 0, 1] * 11
    case = packed_case(kernel_target, dtype, [1] * len(keys), keys, (2, 1), **CAUSAL)
    paged = as_a_batch_of_one(in_pages(case, 16).results())
    for number in range(len(keys)):
        alone, queries, _ = sequence_of(case, number)
        assert_all_same_bits(rows_of(paged, queries), alone.results(), number)


@pytest.mark.parametrize("queries", [1, 70])
def test_a_head_alone_and_in_a_group(kernel_target, queries):
    case = padded_case(kernel_target, torch.bfloat16, 1, queries, 1100, (16, 2), (128, 128), **CAUSAL)
    query, key, value = case.args
    alone = case.with_inputs([query[:, 11:12], key[:, 1:], value[:, 1:]])
    assert_all_same_bits(alone.results(), [case.results()[0][:, 11:12]])


@pytest.mark.parametrize("size", [96, 128, 256])
def test_the_larger_heads_of_models_decode_as_they_prefill(kernel_target, size):
    case = padded_case(kernel_target, torch.bfloat16, 1, 70, 1100, (2, 1), (size, size), **CAUSAL)
    assert_same_when_decoded(case, case.results())
