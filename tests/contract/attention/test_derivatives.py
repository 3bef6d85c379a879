"""First and second derivatives, in reverse and in forward mode, with every option."""

import pytest
import torch
from attention_cases import offsets_of, packed_case, padded_case
from attention_checks import textbook_results
from support import Target, assert_all_same_bits, peak_bytes
from torch.autograd import forward_ad

import torch_reduce_ops as redux

CPU = Target("cpu", "cpu")
EVERYTHING = {"window_size": (2, 1), "softcap": 1.5, "sinks": True, "scale": 0.7}
OPTIONS = {
    "none": {},
    "window": {"window_size": (1, 0)},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "everything": EVERYTHING,
}


def small_case(way, options):
    """Returns a float64 case, in which some queries see no key once there is a window."""
    if way == "padded":
        case = padded_case(CPU, torch.float64, 2, 5, 3, sizes=(3, 2), **options)
    else:  # The first query and the last key are outside every sequence.
        case = packed_case(CPU, torch.float64, [8], [8], sizes=(3, 2), **options)
        offsets = offsets_of([4, 0, 2, 1], "cpu", start=1), offsets_of([2, 1, 4, 0], "cpu")
        case = case._replace(args=[*case.args[:3], *offsets, 4, 4])
    return case.with_inputs([tensor.double() for tensor in case.inputs])


def check_every_derivative(function, inputs, may_batch_the_forward=True):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=may_batch_the_forward, **checks
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)
    plain, again = (
        torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=flag) for flag in (False, True)
    )
    assert_all_same_bits(again, plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("way", ["padded", "packed"])
def test_each_option(way, name):
    case = small_case(way, OPTIONS[name])
    check_every_derivative(lambda *inputs: case.with_inputs(inputs).results()[0], case.inputs)


@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
def test_a_float_mask_with_every_option(dropout_p):
    case = small_case("padded", {**EVERYTHING, "dropout_p": dropout_p})

    def function(mask, *inputs):
        return case.with_inputs(inputs).with_options(attn_mask=mask).results()[0]

    mask = torch.randn(4, 1, 3, dtype=torch.float64)
    mask[0, 0, 1], mask[1, 0, 0] = -torch.inf, -1e4
    check_every_derivative(function, [mask, *case.inputs], may_batch_the_forward=not dropout_p)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 2, 3), (1, 2, 3, 3), (1, 2, 3, 2), (4, 1, 3)], {"enable_gqa": True}),
        ([(3, 2), (2, 4, 2), (4, 2)], {"is_causal": True, "scale": 0.3}),
        ([(6, 2, 2), (2, 3, 2), (3, 3, 2)], {"enable_gqa": True}),
    ],
)
def test_broadcast_inputs(shapes, options):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    check_every_derivative(lambda *inputs: redux.scaled_dot_product_attention(*inputs, **options), inputs)


@pytest.mark.parametrize("name", ["none", "everything"])
@pytest.mark.parametrize("way", ["padded", "packed"])
def test_the_log_sum_exp(way, name):
    """It is float32, which is too coarse for `gradcheck`. So torch differentiates the textbook's formula."""
    case = small_case(way, {**OPTIONS[name], "return_lse": True})
    inputs, tangents = case.inputs, [torch.randn_like(tensor) for tensor in case.inputs]

    def derivatives(results_of):
        """Returns the derivatives of a loss: forward, reverse, forward over reverse, and reverse twice."""
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with forward_ad.dual_level():
            out, lse = results_of(case.with_inputs(map(forward_ad.make_dual, leaves, tangents)))
            loss = out.sin().sum() + lse.double().masked_fill(lse.isinf(), 0).sin().sum()
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            with_tangents = [tuple(forward_ad.unpack_dual(tensor)) for tensor in (loss, *first)]
        return with_tangents, torch.autograd.grad(first, leaves, tangents)

    actual, expected = derivatives(lambda case: case.results()), derivatives(textbook_results)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("way", ["padded", "packed"])
def test_one_input_alone_gets_the_same_gradient(way):
    case = small_case(way, EVERYTHING)
    (grad,) = case.random_grads()
    for position, expected in enumerate(case.results_and_gradients([grad])[1:]):
        inputs = [tensor.detach() for tensor in case.inputs]
        wanted = inputs[position].requires_grad_()
        assert_all_same_bits(
            torch.autograd.grad(case.with_inputs(inputs).results(), wanted, grad), [expected]
        )


def test_the_gradients_of_an_empty_batch():
    inputs = [torch.randn(0, heads, 5, 8, requires_grad=True) for heads in (6, 2, 3)]
    out = redux.scaled_dot_product_attention(*inputs, enable_gqa=True)
    actual = torch.autograd.grad(out.sum(), inputs, create_graph=True)
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in inputs]


def test_a_gradient_that_could_be_differentiated_takes_linear_memory():
    inputs = torch.randn(3, 1, 1, 2000, 8)
    gradient = torch.func.grad(lambda x: redux.scaled_dot_product_attention(*x, is_causal=True).sum())
    assert peak_bytes(lambda: gradient(inputs), "cpu") < 20 * inputs.nbytes  # The scores would be 83 times.
