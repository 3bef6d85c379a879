"""Convolutions and their gradients have the oracle's bits, in any batch, layout, tile and crop."""

import itertools
import math
from unittest import mock

import fuzz
import oracle
import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_all_same_bits, assert_same_bits, name_of, randn, replanning, threads

import torch_reduce_ops as redux

OP = "convolution"
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
usual_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)

# These give the shapes of the input and the weight, and the options.
LAYERS = {
    "3x3": ((2, 8, 6, 5), (24, 8, 3, 3), {"padding": 1}),
    "stem": ((1, 3, 13, 12), (8, 3, 5, 5), {"stride": 2, "padding": 2}),
    "pointwise": ((2, 16, 3, 4), (8, 16, 1, 1), {}),
    "strided pointwise": ((2, 8, 5, 4), (8, 8, 1, 1), {"stride": 2}),
    "dilated, grouped": ((2, 10, 21), (6, 5, 3), {"dilation": 4, "groups": 2, "padding": 3}),
    "volume": ((1, 4, 4, 5, 3), (5, 4, 2, 3, 2), {"stride": (1, 2, 1), "padding": (1, 0, 1)}),
    "depthwise": ((2, 8, 5, 11), (8, 1, 3, 3), {"groups": 8, "padding": 1}),
    "depthwise, twice": ((2, 3, 19), (6, 1, 4), {"groups": 3, "padding": 3, "stride": 2}),
    "transposed": (
        (2, 8, 4, 3),
        (8, 4, 3, 4),
        {"transposed": True, "stride": 2, "padding": 1, "output_padding": (1, 0)},
    ),
    "transposed with holes": (
        (2, 4, 6),
        (4, 3, 2),
        {"transposed": True, "stride": 4, "dilation": 2, "groups": 2},
    ),
    "transposed depthwise": (
        (2, 4, 7),
        (4, 1, 5),
        {"transposed": True, "stride": 2, "dilation": 3, "output_padding": 2, "groups": 4},
    ),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def operands(target, dtype, layer, batch=None):
    target.require(OP, dtype)
    shape, weight_shape, options = LAYERS[layer]
    outputs = weight_shape[1] * options.get("groups", 1) if options.get("transposed") else weight_shape[0]
    shapes = (batch or shape[0], *shape[1:]), weight_shape, [outputs]
    return [randn(target, dtype, *each) for each in shapes], options


def both_ways(function, tensors, options, grad=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves, **options)
    return result.detach(), *torch.autograd.grad(result, leaves, result.detach() if grad is None else grad)


def torchs(
    input, weight, bias=None, stride=1, padding=0, dilation=1, transposed=False, output_padding=0, groups=1
):
    lists = [
        [option] if isinstance(option, int) else option
        for option in (stride, padding, dilation, output_padding)
    ]
    lists = [list(option) * ((input.dim() - 2) // len(option)) for option in lists]
    return torch.convolution(input, weight, bias, *lists[:3], transposed, lists[3], groups)


def check(target, tensors, **options):
    """Compares the result and every gradient with the oracle's."""
    fuzz.check_call(fuzz.Call(OP, [tensor.cpu() for tensor in tensors], options, None), [target])


@each_layer
@each_dtype
def test_the_oracles_bits_in_each_memory_format(target, dtype, layer):
    if dtype in (torch.float16, torch.float64) and not target.fast and layer not in ("3x3", "depthwise"):
        pytest.skip("two layers are enough where each call is slow")
    tensors, options = operands(target, dtype, layer)
    target.require(OP, dtype, oracle=True)
    check(target, tensors, **options)
    check(target, list(map(channels_last, tensors)), **options)


@each_layer
def test_the_oracle_has_torchs_values(layer):
    shape, weight_shape, options = LAYERS[layer]
    input, weight = torch.randn(shape, dtype=torch.float64), torch.randn(weight_shape, dtype=torch.float64)
    bias = torch.randn(torchs(input, weight, **options).shape[1], dtype=torch.float64)
    result, *gradients = both_ways(torchs, (input, weight, bias), options)
    torch.testing.assert_close(oracle.expected(OP, input, weight, bias, **options), result)
    torch.testing.assert_close(oracle.GRADIENTS[OP](result, input, weight, bias, **options), gradients)


@usual_dtypes
def test_a_result_is_linear_over_its_patch(target, dtype):
    (input, weight, bias), options = operands(target, dtype, "3x3")
    patches = F.pad(input, [1] * 4).unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 2, 3, 4, 5, 1).flatten(3)
    expected = redux.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).movedim(-1, 1)
    assert_same_bits(target.run(OP, input, weight, bias, **options), expected)


@each_layer
@usual_dtypes
def test_a_sample_has_the_same_bits_in_any_batch(target, dtype, layer):
    target.skip_if_interpreted()
    sizes = [1, 2, 15, 16, 17, 255, 256, 257, 5000][: 3 if target.backend == "reference" else None]
    (input, *rest), options = operands(target, dtype, layer, batch=sizes[-1])
    expected = both_ways(redux.convolution, (input[-1:], *rest), options)[:2]
    for count in sizes[1:]:
        actual = both_ways(redux.convolution, (input[-count:], *rest), options)
        assert_all_same_bits([tensor[-1:] for tensor in actual[:2]], expected, f"a batch of {count}")


@pytest.mark.parametrize("groups", [1, 16])
@usual_dtypes
def test_every_length_and_crop_of_a_causal_convolution(target, dtype, groups):
    target.require(OP, dtype)
    input, weight = randn(target, dtype, 2, 16, 300), randn(target, dtype, 16, 16 // groups, 4)
    whole = redux.convolution(input, weight, padding=3, groups=groups)
    is_quick = target.fast or (target.on_gpu and target.backend == "triton")
    for length in range(1, 301) if is_quick else (1, 9, 65):
        prefix = redux.convolution(input[..., :length], weight, padding=3, groups=groups)
        assert_same_bits(prefix[..., :length], whole[..., :length], f"length {length}")
        if length >= 4:  # A step of decoding sees only the last four tokens.
            step = redux.convolution(input[..., length - 4 : length], weight, groups=groups)
            assert_same_bits(step[..., 0], whole[..., length - 1], f"step {length}")


@usual_dtypes
def test_a_crop_of_an_image(target, dtype):
    target.require(OP, dtype)
    image, weight = randn(target, dtype, 1, 8, 20, 23), randn(target, dtype, 8, 8, 3, 3)
    assert_same_bits(
        redux.convolution(image[..., 3:12, 5:], weight), redux.convolution(image, weight)[..., 3:10, 5:]
    )


@pytest.mark.parametrize("layer", ["3x3", "depthwise"])
def test_each_operand_in_odd_layouts(target, layer):
    tensors, options = operands(target, torch.float32 if not target.on_gpu else torch.bfloat16, layer)
    expected = both_ways(redux.convolution, tensors, options)
    layouts = [
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: channels_last(torch.cat([x, x], int(x.dim() > 1)))[tuple(map(slice, x.shape))],
    ]
    for layout in layouts:
        assert_all_same_bits(
            both_ways(redux.convolution, list(map(layout, tensors)), options, layout(expected[0])), expected
        )
    expanded = [tensor[:1].expand_as(tensor) for tensor in tensors]
    dense = [tensor.contiguous() for tensor in expanded]
    assert_all_same_bits(
        both_ways(redux.convolution, expanded, options), both_ways(redux.convolution, dense, options)
    )


@pytest.mark.parametrize("groups", [1, 4])
def test_special_values(target, groups):
    input, weight = torch.randn(4, 4, 70), torch.randn(4, 4 // groups, 3)
    input[0, 0, 0], input[0, 1, 63], input[1, 2, -1], input[2], input[3] = (
        math.nan,
        math.inf,
        -math.inf,
        -0.0,
        1e-42,
    )
    check(target, [input, weight * 1e-5], padding=1, groups=groups)
    weight[1, 0, 0] = math.inf  # Padding counts as zeros, so it gives NaN.
    check(target, [input, weight], padding=2, stride=2, groups=groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [((1, 3700, 3, 3), (2, 3700, 3, 3), 1), ((3, 8, 1500), (8, 8, 2), 1), ((9, 4, 7, 21), (4, 1, 2, 3), 4)],
)
@usual_dtypes
def test_sums_of_several_runs(target, dtype, shapes):
    target.skip_if_interpreted() if shapes[0][1] > 8 else None
    target.require(OP, dtype, oracle=True)
    check(target, [randn(target, dtype, *shape) for shape in shapes[:2]], groups=shapes[2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(("channels", "length", "groups"), [(256, 600, 1), (64, 5000, 64), (14_000, 5, 1)])
def test_the_error_is_that_of_one_rounding_or_of_a_float32_chain(device, dtype, channels, length, groups):
    """The last case has 70,000 terms. The inputs have a large mean."""
    tensors = [
        (torch.randn(4, channels, length) + 8) / 8,
        torch.randn(64, channels // groups, 5) / channels**0.5,
    ]
    tensors, options = [tensor.to(device, dtype) for tensor in tensors], {"padding": 2, "groups": groups}
    grad = torch.randn(4, 64, length).to(device, dtype)
    exact = both_ways(torchs, [tensor.double() for tensor in tensors], options, grad.double())
    for got, wanted in zip(both_ways(redux.convolution, tensors, options, grad), exact, strict=True):
        assert (got - wanted).norm() <= max(torch.finfo(dtype).eps / 2, 1e-5) * wanted.norm()


@each_layer
def test_any_number_of_threads(layer):
    shape, weight_shape, options = LAYERS[layer]
    tensors, runs = [torch.randn(700, *shape[1:]), torch.randn(weight_shape)], []
    for count in (1, 3, 7):
        with threads(count):
            runs.append(both_ways(redux.convolution, tensors, options))
        assert_all_same_bits(runs[-1], runs[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, "tf32"], ids=name_of)
def test_every_tile_has_the_same_bits(target, dtype):
    if target.backend != "triton":
        pytest.skip("only triton has a choice of tiles")
    from torch_reduce_ops._operators.convolution.triton import general

    function = torch.ops.redux._tf32_convolution if dtype == "tf32" else redux.convolution
    shapes = [(2, 64, 13, 11), (136, 64, 3, 3)] if target.on_gpu else [(1, 64, 3, 2), (8, 64, 2, 1)]
    tensors = [
        channels_last(randn(target, torch.float32 if dtype == "tf32" else dtype, *shape)) for shape in shapes
    ]
    result = oracle.expected(OP, *tensors, padding=1, tf32=dtype == "tf32")
    grad = result.to(target.device)  # The oracle chooses its arithmetic by the device.
    expected = [result, *oracle.GRADIENTS[OP](grad, *tensors, padding=1, tf32=dtype == "tf32")]
    for number in itertools.count():
        chosen = []

        def nth_tile(*arguments, number=number, chosen=chosen):
            tiles = general.tiles_for(*arguments)
            chosen.append(number < len(tiles))
            return tiles[number % len(tiles)]

        with replanning(), mock.patch.object(general, "fastest_tile", nth_tile):
            assert_all_same_bits(both_ways(function, tensors, {"padding": 1}), expected, f"tile {number}")
        if not any(chosen):
            break
    assert number > 1


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("groups", [1, 16])
def test_over_two_billion_elements(groups):
    input = torch.zeros(70_000, 2000, 16, dtype=torch.bfloat16, device="cuda").mT
    weight, input[-1] = torch.randn(16, 16 // groups, 3).to(input), torch.randn(16, 2000)
    result, input_grad, weight_grad = both_ways(redux.convolution, (input, weight), {"groups": groups})
    expected = both_ways(redux.convolution, (input[-1:], weight), {"groups": groups})
    assert_all_same_bits((result[-1:], input_grad[-1:]), expected[:2])
    torch.testing.assert_close(weight_grad, expected[2], rtol=0.02, atol=1)


@pytest.mark.gpu
def test_too_many_positions_get_a_clear_error():
    input = torch.zeros(1, 8, 1, dtype=torch.bfloat16, device="cuda").expand(1 << 16, 8, (1 << 15) + 1)
    with pytest.raises(RuntimeError, match="fewer than 2\\^31"):
        redux.convolution(input, input[:1, :, :2])
