"""NaN, infinities, huge and tiny numbers, and queries that see nothing."""

import math

import pytest
import torch
from attention_cases import (
    CAUSAL,
    EVERYTHING,
    WINDOW,
    each_dtype,
    in_pages,
    offsets_of,
    packed_case,
    padded_case,
    visible_keys,
    with_limits_as_a_mask,
)
from attention_checks import check, check_with_gradients
from support import assert_all_same_bits, assert_same_bits

NOT_FINITE = [math.nan, math.inf, -math.inf]


def test_queries_that_are_huge_or_not_finite(target):
    case = padded_case(target, torch.float32, 1, 7, 70, (2, 1))
    query, key, value = case.args
    query[0, 0, :5, 0] = query.new_tensor([math.nan, math.inf, 1e4, -1e4, -1e30])
    key[0, 0, :, 0], value[0, 0, 0, 0] = key[0, 0, :, 0].abs(), 1e-42
    (out,) = check(target, case)
    assert out[0, 0, :2].isnan().all() and out[0, 0, 2:].isfinite().all()


def test_denormal_values_and_weights(kernel_target):
    case = padded_case(kernel_target, torch.float32, 1, 5, 1100, (2, 1), scale=8.0)
    case.args[2][..., :8] *= 1e-40
    out, *_ = check_with_gradients(kernel_target, case)
    assert out[..., :8].any()


def test_a_soft_cap_tames_infinite_scores(kernel_target):
    case = padded_case(kernel_target, torch.float32, 1, 5, 70, (2, 1), softcap=2.5)
    case.args[1][0, 0, 3, 0] = math.inf
    assert check(kernel_target, case)[0].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("special", NOT_FINITE)
@pytest.mark.parametrize("name", ["key", "value"])
def test_a_visible_key_or_value_that_is_not_finite(kernel_target, name, special):
    """Each sequence has it at another place: first, last, or at the edge of a block or a split."""
    places = [0, 63, 64, 1023, 1024, 1099]
    case = padded_case(kernel_target, torch.float32, len(places), 2, 1100, (2, 1), **CAUSAL)
    case.args[1 if name == "key" else 2][range(len(places)), 0, places, 0] = special
    check(kernel_target, case)


@each_dtype
@pytest.mark.parametrize("way", ["causal", "window", "mask"])
def test_what_lies_outside_its_keys_never_reaches_a_query(kernel_target, dtype, way):
    case = padded_case(kernel_target, dtype, 1, 200, 1150, (2, 1), **(CAUSAL if way == "causal" else WINDOW))
    case = with_limits_as_a_mask(case) if way == "mask" else case
    (clean,), visible = case.results(), visible_keys(case).to(kernel_target.device)
    for place, special in zip([0, 900, 1023, 1024, 1100, 1149], NOT_FINITE * 2, strict=True):
        query, key, value = (tensor.clone() for tensor in case.args)
        key[:, :, place], value[:, :, place] = math.nan, special
        (out,), sees_it = case.with_inputs([query, key, value]).results(), visible[..., place]
        assert_same_bits(out[~sees_it], clean[~sees_it], place)
        assert out[sees_it].isnan().all()


@each_dtype
def test_a_packed_sequence_of_nan_does_not_reach_its_neighbours(kernel_target, dtype):
    case = packed_case(kernel_target, dtype, [150, 30, 150], [150, 30, 150], **CAUSAL)
    grads, others = case.random_grads(), [*range(150), *range(180, 330)]
    clean = [tensor[others] for tensor in case.results_and_gradients(grads)]
    for tensor in (*case.inputs, *grads):
        tensor[150:180] = math.nan
    assert_all_same_bits([tensor[others] for tensor in case.results_and_gradients(grads)], clean)


def test_an_infinite_value_outside_a_window(target):
    case = padded_case(target, torch.float32, 1, 6, 6, (2, 1), window_size=(1, 0))
    case.args[2][0, 0, 2, 0] = math.inf
    (out,) = check(target, case)
    assert out[0, 0, :, 0].isfinite().tolist() == [True, True, False, False, True, True]


@each_dtype
def test_a_query_that_sees_no_key_gives_zeros(target, dtype):
    case = padded_case(target, dtype, 1, 2, 3, (2, 1))
    grads, lowest = case.random_grads(), torch.finfo(dtype).min
    for entry in (
        torch.tensor(False),
        torch.tensor(-math.inf, dtype=dtype),
        torch.tensor(lowest, dtype=dtype),
    ):
        hidden = case.with_options(attn_mask=entry.repeat(2, 3).to(target.device))
        for tensor in hidden.results_and_gradients(grads):
            assert_same_bits(tensor, torch.zeros_like(tensor))


def test_the_log_sum_exp_of_no_keys_is_the_sink_or_minus_infinity(target):
    case = padded_case(target, torch.float32, 1, 2, 0, **EVERYTHING)
    sinks = case.options["sinks"]
    sinks[0] = -math.inf
    out, lse, *_ = check_with_gradients(target, case)
    assert_all_same_bits([out, lse], [torch.zeros_like(out), sinks[None, :, None].expand_as(lse)])
    _, lse = padded_case(target, torch.float32, 1, 2, 0, return_lse=True).results()
    assert (lse == -math.inf).all()


def test_sinks_far_above_and_below_the_scores(kernel_target):
    case = padded_case(kernel_target, torch.float32, 1, 5, 70, **EVERYTHING)
    case.options["sinks"].copy_(torch.tensor([1e4, -1e4, -math.inf, 90]))
    out, *_ = check_with_gradients(kernel_target, case)
    assert not out[0, 0].any() and out.isfinite().all()


def test_which_entries_of_a_float_mask_hide_a_key(target):
    """The first key's value is NaN, so a query's result shows whether it saw that key."""
    rows = {
        (-8192, 0): False,
        (-1e4 + 30, 30): False,
        (-8191, 0): True,
        (-1e4, -5000): False,
        (-1e4, -5001): True,
        (-1e4, -1e4): True,
        (-1e9, -1e4): False,
        (-1e9, -1e9): True,
    }
    mask = torch.tensor(list(rows), dtype=torch.float32, device=target.device)
    case = padded_case(target, torch.float32, 1, len(rows), 2, (2, 1), attn_mask=mask)
    case.args[2][:, :, 0] = math.nan
    assert check(target, case)[0][0, 0, :, 0].isnan().tolist() == list(rows.values())


def test_entries_outside_the_window_do_not_count_as_the_largest(target):
    mask = torch.tensor([[-1e4, 0], [-1e4, 0]], device=target.device)
    case = padded_case(target, torch.float32, 1, 2, 2, (2, 1), attn_mask=mask, is_causal=True)
    (out,) = check(target, case)
    assert_same_bits(out[:, :1], case.args[2])


@pytest.mark.parametrize("options", [CAUSAL, EVERYTHING], ids=["causal", "everything"])
def test_rows_outside_every_sequence(target, options):
    case = packed_case(target, torch.float32, [20], [30], (2, 1), **options)
    query, key, value = case.args[:3]
    query[:2] = query[13:] = key[:5] = key[25:] = value[:5] = value[25:] = math.nan
    offsets = offsets_of([4, 7], target.device, start=2), offsets_of([9, 11], target.device, start=5)
    case = case._replace(args=[query, key, value, *offsets, 7, 11])
    out, *others = check_with_gradients(target, case)
    assert not out[:2].any() and not out[13:].any()
    assert not any(tensor.isnan().any() for tensor in others)


@pytest.mark.parametrize(
    ("queries", "keys"), [([], []), ([0], [0]), ([0, 0], [3, 4]), ([3, 4], [0, 0])], ids=str
)
def test_packed_calls_with_nothing_to_do(target, queries, keys):
    case = packed_case(target, torch.float32, queries, keys, **CAUSAL)
    for tensor in [*case.results_and_gradients(case.random_grads()), *in_pages(case, 16).results()]:
        assert_same_bits(tensor, torch.zeros_like(tensor))
