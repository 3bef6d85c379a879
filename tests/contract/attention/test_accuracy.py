"""Against float64, the error of results and gradients is at most twice that of torch's flash kernel."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_cases import EVERYTHING, padded_case
from attention_checks import assert_close_to_float64, in_float64
from support import FLOATS, name_of, replanning
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_reduce_ops as redux
from torch_reduce_ops._backends.gpu import DeviceInfo

each_dtype_of_a_gpu = pytest.mark.parametrize("dtype", FLOATS[:3], ids=name_of)


def errors(actual, exact):
    """Returns the root mean square error of each tensor."""
    pairs = zip(actual, exact, strict=True)
    return torch.stack([(got.to(wanted) - wanted).square().mean().sqrt() for got, wanted in pairs])


def assert_as_accurate_as_torch(case):
    grads = case.random_grads()
    exact = in_float64(case, grads)
    # A GPU has no flash kernel for float32, but our bits are the same there as on the CPU.
    device = case.args[0].device if case.args[0].itemsize == 2 else "cpu"
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = case.to(device).results_and_gradients([grads[0].to(device)], F.scaled_dot_product_attention)
    of_torch = errors(found, exact)
    ours = errors(case.results_and_gradients(grads), exact)
    assert (ours <= 2 * of_torch).all(), f"ours are {(ours / of_torch).tolist()} times torch's"


@each_dtype_of_a_gpu
@pytest.mark.parametrize("length", [300, pytest.param(2100, marks=pytest.mark.slow)])
def test_a_causal_prefill(kernel_target, dtype, length):
    assert_as_accurate_as_torch(padded_case(kernel_target, dtype, 1, length, length, (2, 1), is_causal=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_large_heads(kernel_target, dtype):
    assert_as_accurate_as_torch(padded_case(kernel_target, dtype, 1, 300, 300, (2, 1), (256, 256)))


@pytest.mark.slow
@each_dtype_of_a_gpu
@pytest.mark.parametrize(("queries", "keys"), [(16, 70_000), (70_000, 16)])
def test_sums_of_70000_terms(kernel_target, dtype, queries, keys):
    assert_as_accurate_as_torch(padded_case(kernel_target, dtype, 1, queries, keys, (2, 1)))


@each_dtype_of_a_gpu
@pytest.mark.parametrize("change", ["values with a large mean", "keys with a large mean", "sharp weights"])
def test_awkward_inputs(kernel_target, dtype, change, request):
    if dtype == torch.float32 and change == "values with a large mean":
        reason = "a split adds 1024 values in one chain, which has four times the error of torch's CPU kernel"
        request.applymarker(pytest.mark.xfail(reason=reason))
    case = padded_case(kernel_target, dtype, 1, 200, 1200, (2, 1))
    query, key, value = case.args
    changed = {
        "values with a large mean": [query, key, value + 30],
        "keys with a large mean": [query, key + 10, value],
        "sharp weights": [query * 8, key, value],
    }
    assert_as_accurate_as_torch(case.with_inputs(changed[change]))


@pytest.mark.slow
@each_dtype_of_a_gpu
def test_equal_weights_for_70000_equal_values(kernel_target, dtype):
    """The sum of the weights is too large for float16."""
    case = padded_case(kernel_target, dtype, 1, 2, 70_000, (2, 1))
    query, key, value = case.args
    (out,) = case.with_inputs([query * 0, key, torch.full_like(value, 3)]).results()
    torch.testing.assert_close(out, torch.full_like(out, 3), rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_the_options_that_torch_lacks(kernel_target, dtype, softcap):
    """The error must be within a few roundings. A large cap tests `tanh` near 0, and a small one near 1."""
    case = padded_case(kernel_target, dtype, 1, 200, 1200, **{**EVERYTHING, "softcap": softcap})
    grads = case.random_grads()
    exact = in_float64(case, grads)
    magnitudes = errors(map(torch.zeros_like, exact), exact)
    relative = errors(case.results_and_gradients(grads), exact) / magnitudes
    assert (relative <= (2e-6 if dtype == torch.float32 else 2e-2)).all(), relative


def test_the_16_bit_steps_of_a_gpu_in_the_interpreter(target):
    if not target.interpreted:
        pytest.skip("a GPU takes them in every test")
    from torch_reduce_ops._operators.attention import triton

    mask = torch.randn(20, 70).masked_fill(torch.rand(20, 70) < 0.3, -torch.inf)
    case = padded_case(target, torch.float16, 1, 20, 70, (2, 1), (8, 8), attn_mask=mask, **EVERYTHING)
    grads = case.random_grads()
    with replanning(), mock.patch.object(triton, "target_of", lambda _: DeviceInfo(2, 90, 0)):
        actual = case.results_and_gradients(grads)
    with redux.use_backend("cpu"):
        expected = case.results_and_gradients(grads)
    assert not torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
    assert_close_to_float64(case, grads, actual)
