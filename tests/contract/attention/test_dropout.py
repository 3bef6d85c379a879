"""Dropout's choices look independent, come from torch's generator, and repeat in the backward pass."""

import math

import pytest
import torch
from attention_cases import padded_case
from attention_checks import check, check_with_gradients
from support import ATTENTION, assert_all_same_bits, assert_same_bits
from torch.utils.checkpoint import checkpoint

import torch_reduce_ops as redux

attend = redux.scaled_dot_product_attention
LENGTH = 256


def kept_weights(target, dropout_p):
    """Returns a tensor of (batch, heads, queries, keys) that is 1 where a call keeps a weight, and else 0.

    All weights are equal, and key `16 * bit + column` has the value `2 ** bit` in that column alone. So the
    binary digits of the result show which keys were kept.
    """
    target.require(ATTENTION)
    query, key = (torch.zeros(2, heads, LENGTH, 16, device=target.device) for heads in (4, 2))
    value = torch.cat([torch.eye(16) * 2**bit for bit in range(16)]).to(key).expand_as(key)
    out = attend(query, key, value, dropout_p=dropout_p, enable_gqa=True).cpu()
    digits = (out.double() * LENGTH * (1 - dropout_p)).round().long()
    return torch.cat([(digits >> bit) & 1 for bit in range(16)], -1).double()


def standardized(kept, dropout_p):
    return (kept - (1 - dropout_p)) / math.sqrt(dropout_p * (1 - dropout_p))


def assert_mean_is_zero(samples, context=""):
    """Allows five standard errors, for independent samples whose variance is 1."""
    assert abs(samples.mean()) * math.sqrt(samples.numel()) < 5, context


@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_overall_and_in_each_row_and_column(kernel_target, dropout_p):
    noise = standardized(kept_weights(kernel_target, dropout_p), dropout_p)
    assert_mean_is_zero(noise)
    for dim in (2, 3):
        assert 0.8 < noise.sum(dim).square().mean() / LENGTH < 1.2


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_no_two_choices_are_correlated(kernel_target, dropout_p):
    noise, next_call = (standardized(kept_weights(kernel_target, dropout_p), dropout_p) for _ in range(2))
    assert_mean_is_zero(noise * next_call, "calls")
    assert_mean_is_zero(noise[0] * noise[1], "sequences")
    assert_mean_is_zero(noise[:, 1:] * noise[:, :-1], "heads")
    assert_mean_is_zero((noise * noise.mT)[..., torch.ones(LENGTH, LENGTH).tril(-1).bool()], "mirror images")
    for shifts in [(0, 1), (0, 2), (0, 3), (0, 16), (0, 64), (1, 0), (2, 0), (64, 0), (1, 1), (1, -1)]:
        assert_mean_is_zero(noise * noise.roll(shifts, (2, 3)), f"neighbours at {shifts}")
    pairs = noise * noise.roll(1, 3)
    assert_mean_is_zero(pairs * pairs.roll(1, 2), "squares of four neighbours")


def test_the_generator_decides(kernel_target):
    torch.manual_seed(5)
    first, second = kept_weights(kernel_target, 0.5), kept_weights(kernel_target, 0.5)
    torch.manual_seed(5)
    assert torch.equal(kept_weights(kernel_target, 0.5), first) and not torch.equal(first, second)


def test_a_probability_of_zero_draws_nothing(kernel_target):
    case = padded_case(kernel_target, torch.float32, 1, 5, 9)
    generator = torch.cuda if kernel_target.on_gpu else torch
    before = generator.get_rng_state()
    assert_all_same_bits(case.with_options(dropout_p=0.0).results(), case.results())
    assert torch.equal(generator.get_rng_state(), before)


def test_a_probability_of_one_gives_zeros(target):
    case = padded_case(target, torch.float32, 1, 5, 9, (2, 1), dropout_p=1.0)
    for tensor in case.results_and_gradients(case.random_grads()):
        assert_same_bits(tensor, torch.zeros_like(tensor))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_backward_drops_the_same_weights_in_every_split(kernel_target, dtype):
    check_with_gradients(kernel_target, padded_case(kernel_target, dtype, 2, 5, 1100, (2, 1), dropout_p=0.5))


def test_each_head_of_the_result_has_a_seed_whatever_the_rank(kernel_target):
    case = padded_case(kernel_target, torch.float32, 2, 5, 9, dropout_p=0.5)
    query, key, value = case.args
    for inputs in ([query[0], key[0], value[0]], [query[:, None], key, value]):
        check(kernel_target, case.with_inputs(inputs))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(kernel_target, use_reentrant):
    case = padded_case(kernel_target, torch.float32, 2, 70, 70, dropout_p=0.5)
    (grad,), leaves = case.random_grads(), [tensor.clone().requires_grad_() for tensor in case.inputs]
    case.restart_dropout()
    out = checkpoint(lambda *inputs: attend(*inputs, **case.options), *leaves, use_reentrant=use_reentrant)
    torch.rand(9, device=kernel_target.device)  # Later layers move the generator on.
    out.backward(grad)
    assert_all_same_bits([out, *(leaf.grad for leaf in leaves)], case.results_and_gradients([grad]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_chooses_whether_samples_share_their_seeds(randomness):
    x = torch.randn(2, 9, 8).expand(2, 2, 9, 8)
    first, second = torch.vmap(lambda x: attend(x, x, x, dropout_p=0.5), randomness=randomness)(x)
    assert torch.equal(first, second) == (randomness == "same")
