"""`convolution` does what torch's does, directly and under `invariant`, also for errors and derivatives."""

import itertools
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from samples import op_info
from support import assert_all_same_bits, assert_same_bits, calls_in_python, peak_bytes
from torch.utils.flop_counter import FlopCounterMode

import torch_reduce_ops as redux

NAMESAKES = [f"nn.functional.conv{form}{dims}d" for form in ("", "_transpose") for dims in (1, 2, 3)]


def with_gradients(info, case):
    result = info.op(case.input, *case.args, **case.kwargs)
    leaves = [tensor for tensor in (case.input, *case.args) if torch.is_tensor(tensor)]
    return result, *torch.autograd.grad(result, leaves, result.detach().cos())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMESAKES)
def test_torchs_samples(device, name):
    info = op_info(name)
    for case in info.sample_inputs(device, torch.float64, requires_grad=True):
        expected = with_gradients(info, case)
        with redux.invariant(strict=True):
            actual = with_gradients(info, case)
        torch.testing.assert_close(actual, expected)
        assert actual[0].stride() == expected[0].stride(), case


@pytest.mark.parametrize("name", NAMESAKES[:3])
def test_torchs_error_cases(device, name):
    for error in op_info(name).error_inputs(device):
        case = error.sample_input
        with redux.invariant(strict=True), pytest.raises(error.error_type, match=error.error_regex):
            op_info(name).op(case.input, *case.args, **case.kwargs)


BAD_CALLS = {
    "channels": ((2, 5, 8), (4, 3, 3), {}),
    "transposed channels": ((2, 5, 8), (4, 3, 3), {"transposed": True}),
    "rank": ((2, 3, 8, 8), (4, 3, 3), {}),
    "kernel": ((2, 3, 4), (4, 3, 3), {"dilation": [2]}),
    "groups": ((2, 6, 8), (5, 3, 3), {"groups": 2}),
    "no groups": ((2, 3, 8), (4, 3, 3), {"groups": 0}),
    "stride": ((2, 3, 8), (4, 3, 3), {"stride": [0]}),
    "two strides": ((2, 3, 8), (4, 3, 3), {"stride": [1, 2]}),
    "padding": ((2, 3, 8), (4, 3, 3), {"padding": [-1]}),
    "bias": ((2, 3, 8), (4, 3, 3), {"bias": torch.ones(3)}),
    "empty image": ((2, 3, 0), (4, 3, 1), {"padding": [1]}),
    "output padding": ((2, 4, 8), (4, 3, 3), {"transposed": True, "output_padding": [1]}),
}
DEFAULTS = {
    "bias": None,
    "stride": [1],
    "padding": [0],
    "dilation": [1],
    "transposed": False,
    "output_padding": [0],
    "groups": 1,
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_gets_torchs_error(name):
    *shapes, options = BAD_CALLS[name]
    tensors = [torch.ones(shape, dtype=torch.float64) for shape in shapes]
    options = DEFAULTS | options | ({"bias": options["bias"].double()} if "bias" in options else {})
    with pytest.raises(RuntimeError) as torchs:
        torch.convolution(*tensors, **options)
    with pytest.raises(RuntimeError, match=re.escape(" ".join(str(torchs.value).split()[:5]))):
        redux.convolution(*tensors, **options)


def test_calls_that_only_we_refuse():
    with pytest.raises(TypeError, match="dtype int64"):
        redux.convolution(*torch.ones(2, 1, 1, 3, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="should be the same"):
        redux.convolution(torch.ones(1, 1, 3), torch.ones(1, 1, 3).double())
    with pytest.raises(RuntimeError, match="one to three spatial dims"):
        redux.convolution(*torch.ones(2, 1, 1, 1, 1, 1, 1))
    with pytest.raises(TypeError, match="stride must be"):
        redux.convolution(*torch.ones(2, 1, 1, 3), stride=1.5)


@pytest.mark.parametrize("shapes", [((0, 3, 8), (4, 3, 3)), ((2, 0, 8), (4, 0, 3))])
def test_empty_tensors(device, shapes):
    tensors = [torch.ones(shape, device=device, requires_grad=True) for shape in (*shapes, [4])]
    found = []
    for function in (F.conv1d, redux.convolution, redux.invariant(strict=True)(F.conv1d)):
        result = function(*tensors)
        found.append([result, *torch.autograd.grad(result, tensors, result)])
        assert_all_same_bits(found[-1], found[0])


def test_the_memory_format_is_torchs(device):
    formats = torch.contiguous_format, torch.channels_last
    for input_format, weight_format, kernel, side in itertools.product(formats, formats, (1, 3), (3, 9)):
        input = torch.randn(2, 8, side, side, device=device).to(memory_format=input_format)
        weight = (
            torch.randn(8, 8, kernel, kernel, device=device).to(memory_format=weight_format).requires_grad_()
        )
        result = redux.convolution(input, weight)
        assert result.stride() == F.conv2d(input, weight).stride()
        assert torch.autograd.grad(result, weight, result)[0].stride() == weight.stride()


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"groups": 2, "dilation": 2},
        {"transposed": True, "stride": (2, 1), "dilation": 2, "output_padding": 1, "groups": 2},
    ],
)
def test_derivatives_of_every_order_and_mode(options):
    weight_shape = (2, 1, 2, 2) if "groups" in options else (2, 2, 2, 2)
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 2, 4, 3), weight_shape, [2])
    ]
    function = partial(redux.convolution, **options)
    assert torch.autograd.gradcheck(
        function, tensors, check_forward_ad=True, check_batched_forward_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


def test_vmap_is_a_loop(device):
    inputs, weights = torch.randn(3, 2, 4, 9, device=device), torch.randn(3, 5, 4, 3, device=device)
    for dims in ((0, None), (None, 0), (0, 0)):
        arguments = [
            tensor if dim == 0 else tensor[0] for tensor, dim in zip((inputs, weights), dims, strict=True)
        ]
        loop = [redux.convolution(inputs[i * (dims[0] == 0)], weights[i * (dims[1] == 0)]) for i in range(3)]
        assert_same_bits(torch.vmap(redux.convolution, dims)(*arguments), torch.stack(loop))


def test_autocast_narrows_the_operands(device):
    tensors = (
        torch.randn(2, 8, 9, device=device),
        torch.randn(8, 8, 3, device=device),
        torch.randn(8, device=device),
    )
    expected = redux.convolution(*(tensor.bfloat16() for tensor in tensors))
    with torch.autocast(device, torch.bfloat16), redux.invariant(strict=True):
        assert_all_same_bits([redux.convolution(*tensors), F.conv1d(*tensors)], [expected] * 2)


def test_flops_are_counted_as_torch_counts_them():
    tensors, counts = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 9), (4, 4, 3))], []
    for function in (
        partial(F.conv_transpose1d, stride=2),
        partial(redux.convolution, stride=2, transposed=True),
    ):
        with FlopCounterMode(display=False) as counter:
            function(*tensors).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_covered_call_stays_in_cpp_and_unfolds_nothing(device):
    layer = torch.nn.Conv2d(
        16, 16, 7, padding=3, device=device, dtype=torch.bfloat16 if device == "cuda" else None
    )
    input = torch.randn(4, 16, 64, 64).to(layer.weight)
    with redux.invariant(strict=True), torch.no_grad():
        assert_same_bits(layer(input), redux.convolution(input, layer.weight, layer.bias, padding=3))
        before = calls_in_python()
        assert peak_bytes(lambda: layer(input), device) < 2.2 * input.nbytes
        assert calls_in_python() == before


@pytest.mark.gpu
def test_torchs_flag_decides_on_tf32():
    input, weight = torch.randn(2, 2, 64, 9, 9, device="cuda")
    exact, rounded = redux.convolution(input, weight), torch.ops.redux._tf32_convolution(input, weight)
    assert not torch.equal(exact, rounded)
    for allowed, expected in ((True, rounded), (False, exact)):
        with redux.invariant(strict=True), torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert_same_bits(F.conv2d(input, weight), expected)
