"""Results and gradients have the bits of docs/attention.md's formulas, as the oracle computes them.

Most cases are small enough for Triton's interpreter, yet they cross the edges of blocks, pieces and splits.
"""

import pytest
import torch
from attention_cases import (
    CAUSAL,
    EVERYTHING,
    WINDOW,
    as_float_mask,
    each_dtype,
    in_a_cache,
    in_pages,
    packed_case,
    padded_case,
)
from attention_checks import check, check_with_gradients
from support import name_of

ONE_GROUP = 2, 1  # Heads of queries, and of keys.
NARROW_EVERYTHING = {**EVERYTHING, **WINDOW}
OPTIONS = {
    "none": {},
    "is_causal": {"is_causal": True, "scale": -0.7},
    "window": {"window_size": (66, 3)},
    "softcap": {"softcap": 2.5},
    "sinks": {"sinks": True},
    "return_lse": {"return_lse": True},
    "dropout": {"dropout_p": 0.3},
    "all": {**NARROW_EVERYTHING, "is_causal": True, "dropout_p": 0.3},
}


def holes(queries, keys):
    """Returns a random mask that also hides the first keys, a whole block, and everything from one query."""
    visible = torch.rand(queries, keys) < 0.7
    visible[:, :5] = visible[3] = visible[:, 69:133] = False
    return visible


def packing(length, starts):
    """Returns the causal mask of sequences that begin at these places."""
    sequence = torch.bucketize(torch.arange(length), torch.tensor(starts), right=True)
    return (sequence[:, None] == sequence).tril()


MASKS = {
    "packed": lambda: packing(140, [3, 71, 72])[70:],
    "holes": lambda: holes(70, 140),
    "sparse": lambda: torch.rand(70, 140) < 0.02,
    "padded keys": lambda: torch.arange(140) > 2,
    "a bias for each head": lambda: torch.randn(2, 70, 140).masked_fill(~holes(70, 140), -torch.inf),
    "-1e4": lambda: as_float_mask(holes(70, 140), torch.float32, -1e4),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(target, name):
    check_with_gradients(target, padded_case(target, torch.float32, 1, 70, 140, ONE_GROUP, **OPTIONS[name]))


@pytest.mark.parametrize("name", MASKS)
def test_each_sort_of_mask(target, name):
    mask = MASKS[name]().to(target.device)
    check_with_gradients(target, padded_case(target, torch.float32, 1, 70, 140, ONE_GROUP, attn_mask=mask))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=name_of)
def test_every_option_at_once_in_the_other_dtypes(target, dtype):
    mask = torch.randn(9, 140).masked_fill(~holes(9, 140), -1e4).to(target.device, dtype)
    case = padded_case(
        target, dtype, 2, 9, 140, ONE_GROUP, attn_mask=mask, dropout_p=0.1, **NARROW_EVERYTHING
    )
    check_with_gradients(target, case)


@pytest.mark.parametrize("options", [CAUSAL, NARROW_EVERYTHING], ids=["causal", "everything"])
def test_packed_sequences(target, options):
    """One has no queries, one has no keys, and one has more queries than keys."""
    case = packed_case(target, torch.float32, [5, 0, 3, 20, 9], [130, 4, 0, 20, 2], ONE_GROUP, **options)
    check_with_gradients(target, case)


@pytest.mark.parametrize("queries", [1, 3])
def test_keys_in_a_cache_and_in_pages(target, queries):
    case = packed_case(target, torch.float32, [queries] * 3, [130, 0, 20], ONE_GROUP, **NARROW_EVERYTHING)
    expected = case.expected()
    for stored in (in_a_cache(case, 5), in_pages(case, 10)):
        check(target, stored, expected=expected)


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "options"), [(1, {}), (2, EVERYTHING)], ids=["decoded", "everything"])
def test_several_splits(target, queries, options):
    case = padded_case(target, torch.float32, 1, queries, 1100, ONE_GROUP, **options)
    check_with_gradients(target, case)


@pytest.mark.slow
def test_pieces_count_from_the_first_query_of_a_run_that_has_a_gradient(target):
    visible = torch.zeros(330, 12, dtype=torch.bool, device=target.device)
    visible[5:30, :4] = visible[30:, 4:] = True
    case = padded_case(target, torch.float32, 1, 330, 12, ONE_GROUP, attn_mask=visible)
    (grad,) = case.random_grads()
    grad[:, 0, 25:41] = 0
    check(target, case, [grad])


@pytest.mark.slow
@pytest.mark.parametrize("options", [CAUSAL, EVERYTHING], ids=["causal", "everything"])
def test_several_splits_and_several_pieces(kernel_target, options):
    case = padded_case(kernel_target, torch.float32, 1, 300, 2200, ONE_GROUP, **options)
    check_with_gradients(kernel_target, case)


def test_a_split_with_no_visible_key(kernel_target):
    visible = torch.rand(3, 3300) < 0.5
    visible[:, 900:2200] = False
    mask = visible.to(kernel_target.device)
    case = padded_case(kernel_target, torch.float32, 1, 3, 3300, ONE_GROUP, attn_mask=mask)
    check_with_gradients(kernel_target, case)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 3])
def test_70000_keys(kernel_target, queries):
    case = padded_case(kernel_target, torch.float32, 1, queries, 70_000, ONE_GROUP, **CAUSAL)
    check_with_gradients(kernel_target, case)


@each_dtype
@pytest.mark.parametrize("sizes", [(1, 1), (80, 40), (256, 256), (512, 512)], ids=name_of)
def test_head_sizes(kernel_target, dtype, sizes):
    check_with_gradients(kernel_target, padded_case(kernel_target, dtype, 1, 9, 66, ONE_GROUP, sizes))


def test_spread_splits_that_hold_none_of_a_querys_keys(target):
    """Few queries have their splits spread over programs, but `is_causal` leaves them only the first keys."""
    check(target, padded_case(target, torch.float32, 1, 3, 1100, (2, 1), is_causal=True))
