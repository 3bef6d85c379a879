"""The layers around convolutions: each keeps a sample's bits in any batch and memory format, on every run.

Where torch's own kernel is kept, these tests are the experiment that vouches for it.
"""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_same_bits, assert_same_bits, calls_in_python, name_of, threads
from torch.utils._python_dispatch import TorchDispatchMode

import torch_reduce_ops as redux
from torch_reduce_ops._integrations.switch.covers import cumprod, grid_sample, planes

pytestmark = pytest.mark.filterwarnings("ignore:.*align_corners")
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)


def fixed(like, *shape):
    """Returns the same numbers in [0, 1) for every call."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(like)


def evaluated_batch_norm(x):
    weight, bias, mean, var = fixed(x, 4, x.shape[1])
    return F.batch_norm(x, mean, var, weight, bias)


def sampled(x, **options):
    grid = fixed(x, 1, *[9] * (x.dim() - 2), x.dim() - 2) * 2.6 - 1.3
    if len(x) == 2:  # Deformable attention has a grid whose strides depend on the batch.
        grid = grid.transpose(1, 2).contiguous().transpose(1, 2)
    return F.grid_sample(x, grid.expand(len(x), *grid.shape[1:]), **options)


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 3, 1, return_indices=True), 3, 1)


def layers():
    """Yields a name, the number of spatial dims, and a function."""
    for dims in (1, 2, 3):

        def named(name, dims=dims):
            return getattr(F, name.replace("#", str(dims)))

        functions = {
            "batch_norm": evaluated_batch_norm,
            "instance_norm": lambda x: F.instance_norm(x, None, None, *fixed(x, 2, x.shape[1])),
            "avg_pool": partial(named("avg_pool#d"), kernel_size=3, stride=2, padding=1, ceil_mode=True),
            "avg_pool inside": partial(
                named("avg_pool#d"), kernel_size=3, stride=1, padding=1, count_include_pad=False
            ),
            "adaptive_avg_pool": partial(named("adaptive_avg_pool#d"), output_size=3),
            "global_avg_pool": partial(named("adaptive_avg_pool#d"), output_size=1),
            "max_pool": partial(named("max_pool#d"), kernel_size=3, stride=1, padding=1),
            "adaptive_max_pool": partial(named("adaptive_max_pool#d"), output_size=4),
            "reflect": partial(F.pad, pad=[2, 4, 3, -1, 1, 0][: 2 * dims], mode="reflect"),
            "replicate": partial(F.pad, pad=[5, 4, -1, 3, 0, 2][: 2 * dims], mode="replicate"),
            "circular": partial(F.pad, pad=[2, 3] * dims, mode="circular"),
            "nearest": partial(F.interpolate, scale_factor=2.7),
            "nearest-exact": partial(F.interpolate, scale_factor=2.7, mode="nearest-exact"),
            "linear": partial(F.interpolate, scale_factor=2.3, mode=LINEAR[dims]),
            "linear corners": partial(F.interpolate, size=5, mode=LINEAR[dims], align_corners=True),
            "unfold": lambda x: x.unfold(-1, 4, 1),
            "cumprod": lambda x: (1 + x / 8).cumprod(-1),
        }
        if dims > 1:
            for mode, padding in itertools.product(
                ["bilinear", "nearest", "bicubic"][: 5 - dims], ["zeros", "border", "reflection"]
            ):
                for corners in (False, True):
                    options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
                    functions[f"grid_sample {mode} {padding} {corners}"] = partial(sampled, **options)
        if dims == 2:
            functions |= {
                "large bilinear": partial(F.interpolate, size=(70, 71), mode="bilinear"),
                "bicubic": partial(F.interpolate, scale_factor=1.7, mode="bicubic"),
                "antialiased": partial(F.interpolate, size=(4, 23), mode="bilinear", antialias=True),
                "antialiased bicubic": partial(F.interpolate, size=(17, 4), mode="bicubic", antialias=True),
                "fold": lambda x: F.fold(F.unfold(x, 3, padding=1) * 0.3, x.shape[2:], 3, padding=1),
                "unpool": unpooled,
                "polar": lambda x: torch.view_as_real(torch.polar(widened(x), widened(x) * 3)).to(x.dtype),
            }
        if dims == 3:
            functions["avg_pool divisor"] = partial(
                F.avg_pool3d, kernel_size=(3, 2, 3), stride=1, divisor_override=5
            )
        yield from ((f"{name} {dims}d", dims, function) for name, function in functions.items())


def images(dims, batch, channels, dtype, device):
    return torch.randn(batch, channels, *[(37,), (13, 11), (7, 6, 9)][dims - 1], device=device).to(dtype)


def both_ways(function, x):
    """Returns the result and the gradient. Each sample's result gets the same gradient."""
    x = x.detach().requires_grad_()
    result = function(x)
    grad = (fixed(result, *result.shape[1:]) - 0.5).expand_as(result)
    return result.detach(), *torch.autograd.grad(result, x, torch.empty_like(result).copy_(grad))


def taken_by_torch(function, x):
    try:
        return both_ways(function, x)
    except NotImplementedError:  # Some of its CPU kernels lack 16-bit floats.
        return None


@each_dtype
@pytest.mark.parametrize("channels", [3, 40])
def test_a_sample_keeps_its_bits(device, dtype, channels):
    differing = set()
    for name, dims, function in layers():
        x = images(dims, 67 if device == "cuda" else 9, channels, dtype, device)
        if not taken_by_torch(function, x[:1]):
            continue
        channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
        with_gaps = torch.cat([x, x], 1)[:, :channels]
        with redux.invariant(strict=True):
            with threads(1):
                expected = both_ways(function, x[:1])
            for way, batch in enumerate((x[:2], x, channels_last[:1], channels_last, with_gaps)):
                with threads(3):
                    actual = both_ways(function, batch)
                for part, got, wanted in zip(("result", "gradient"), actual, expected, strict=True):
                    if not torch.equal(got[:1], wanted):
                        differing.add(f"{name}: {part}, way {way}")
    assert not differing, "; ".join(sorted(differing))


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_values_and_memory_formats_are_torchs(device, is_channels_last):
    for name, dims, function in layers():
        x = images(dims, 3, 20, torch.float64, device)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
        # On a GPU, torch's own gradient of a padded avg_pool is wrong for a channels-last input.
        expected = both_ways(function, x.contiguous())
        with redux.invariant(strict=True):
            actual = both_ways(function, x)
        torch.testing.assert_close(actual, expected, msg=lambda text, name=name: f"{name}: {text}")
        assert actual[0].stride() == both_ways(function, x)[0].stride(), name


def test_a_layer_without_a_bias_stays_out_of_python(device):
    layers = (
        torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, bias=False), torch.nn.BatchNorm2d(8)).eval().to(device)
    )
    x = images(2, 2, 8, torch.float32, device)
    with redux.invariant(strict=True), torch.no_grad():
        first, calls = layers(x), calls_in_python()
        assert_same_bits(layers(x), first)
        assert calls_in_python() == calls


class Comparing(TorchDispatchMode):
    """Computes each gradient that a GPU takes from `resampling.py` or `grid_sample.py` that way too."""

    def __init__(self):
        super().__init__()
        self.compared = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if name in planes.ORDERED_GRADIENTS:
            torch.testing.assert_close(
                planes.ORDERED_GRADIENTS[name](*args), result, msg=lambda text: f"{name}: {text}"
            )
            self.compared.add(name)
        elif name in ("grid_sampler_2d_backward", "grid_sampler_3d_backward"):
            torch.testing.assert_close(
                grid_sample.input_gradient(*args[:-1]), result[0], msg=f"{name} {args[3:]}"
            )
        return result


def test_the_gradients_for_a_gpu_have_torchs_values():
    with Comparing() as comparing:
        for _, dims, function in layers():
            both_ways(function, images(dims, 2, 3, torch.float64, "cpu"))
        for dims, pool in ((2, F.fractional_max_pool2d), (3, F.fractional_max_pool3d)):
            both_ways(partial(pool, kernel_size=3, output_size=3), images(dims, 2, 3, torch.float64, "cpu"))
    assert comparing.compared == set(planes.ORDERED_GRADIENTS)


@pytest.mark.parametrize("shape", [(3000,), (5, 700), (700, 1)])
def test_cumprod_has_the_bits_of_torchs_cpu_kernel(device, shape):
    x = 1 + torch.randn(shape) / 30
    for dim in range(-1, len(shape)):
        assert_same_bits(cumprod.from_left_to_right(x.to(device), dim), x.cumprod(dim))
        with redux.invariant(strict=True):
            assert_same_bits(x.to(device).cumprod(dim), x.cumprod(dim))


def trained_once(make, x):
    torch.manual_seed(0)
    norm = make().to(x.device, torch.float32 if x.itemsize == 2 else x.dtype)
    for parameter in norm.parameters():
        parameter.data = fixed(parameter, *parameter.shape) + 0.5
    x = x.detach().requires_grad_()
    result = norm(x)
    result.backward(fixed(result, *result.shape))
    return result.detach(), x.grad, *(parameter.grad for parameter in norm.parameters()), *norm.buffers()


NORMS = {
    "batch": partial(torch.nn.BatchNorm2d, 40),
    "batch without vectors": partial(torch.nn.BatchNorm2d, 40, affine=False, track_running_stats=False),
    "frozen batch": lambda: torch.nn.BatchNorm2d(40).eval(),
    "instance": partial(torch.nn.InstanceNorm2d, 40, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=name_of)
@each_dtype
def test_a_norm_trains_alike_on_every_run_and_any_threads(device, norm, memory_format, dtype):
    x = (images(2, 65, 40, dtype, device) + 3).contiguous(memory_format=memory_format)
    exact, runs = trained_once(NORMS[norm], x.double()), []
    for count in (1, 3, 7, 7):
        with redux.invariant(strict=True), threads(count):
            runs.append(trained_once(NORMS[norm], x))
        assert_all_same_bits(runs[-1], runs[0])
    for got, wanted in zip(runs[0], exact, strict=True):
        assert (got - wanted).abs().max() <= (1e-4 if dtype == torch.float32 else 2e-2) * wanted.abs().max()


def test_a_weight_norm_is_the_same_on_any_threads(device):
    direction, length = torch.randn(300, 48, 128, device=device), torch.rand(1, 1, 128, device=device)
    function, runs = lambda x: torch._weight_norm(x, length, 2), []
    for count in (1, 7):
        with redux.invariant(strict=True), threads(count):
            runs.append(both_ways(function, direction))
    assert_all_same_bits(*runs)
    torch.testing.assert_close(runs[0], both_ways(function, direction))
    with redux.invariant(strict=True):
        assert function(direction.mT.contiguous().mT).is_contiguous()


@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_network_is_covered(device, training, fresh_compiler):
    def network():
        torch.manual_seed(0)
        nn = torch.nn
        layers = [
            nn.Conv2d(3, 8, 3, stride=2),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 1),
            nn.AvgPool2d(2),
        ]
        layers += [nn.Upsample(scale_factor=2.0), nn.ConvTranspose2d(8, 4, 3, 2), nn.AdaptiveAvgPool2d(3)]
        return nn.Sequential(*layers).to(device, torch.float64).train(training)

    x, plain, ours = torch.randn(5, 3, 20, 21, dtype=torch.float64, device=device), network(), network()
    expected = both_ways(plain, x)
    with redux.invariant(strict=True):
        compiled = torch.compile(ours, fullgraph=True)
        actual = both_ways(compiled, x)
        if not training:
            assert_all_same_bits(both_ways(compiled, x[:2]), [tensor[:2] for tensor in actual])
    torch.testing.assert_close([actual, ours.state_dict()], [expected, plain.state_dict()])
