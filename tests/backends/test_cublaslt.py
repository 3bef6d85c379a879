"""cuBLASLt computes a product only with an algorithm that has matched our own kernel."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from oracle.products import chain, hopper, wide
from support import (
    FLOATS,
    Fenced,
    Target,
    assert_all_same_bits,
    assert_same_bits,
    bits,
    name_of,
    problem_of,
    randn,
    replanning,
)

import torch_reduce_ops as redux
from torch_reduce_ops._backends import cublaslt as library
from torch_reduce_ops._operators.products import cublaslt
from torch_reduce_ops._operators.products.cublaslt import check, launch

GPU = Target("cublaslt", "cuda")
BF16 = torch.bfloat16


def tensor_cores(left, right):
    return hopper(left, right, BF16)


def split_in_two(left, right):
    return tensor_cores(left[:, :48], right[:48]) + tensor_cores(left[:, 48:], right[48:])


def remainder_first(left, right):
    return tensor_cores(np.pad(left, ((0, 0), (8, 0))), np.pad(right, ((8, 0), (0, 0))))


def flushing_subnormals(left, right):
    return tensor_cores(np.where(np.abs(left) < 2.0**-126, 0, left), right)


def rounding_before_the_bias(left, right):
    return wide(torch.from_numpy(tensor_cores(left, right)).bfloat16())


@pytest.mark.parametrize(
    ("dtype", "ours", "other"),
    [
        *(
            (BF16, tensor_cores, other)
            for other in (split_in_two, remainder_first, chain, flushing_subnormals, rounding_before_the_bias)
        ),
        (torch.float32, chain, lambda left, right: chain(left, right) + np.float32(0)),
        (torch.float32, chain, lambda left, right: chain(left[:, ::-1], right[::-1])),
    ],
)
@np.errstate(all="ignore")
def test_the_trials_tell_other_arithmetic_from_ours(dtype, ours, other):
    """The sample has the fewest results that are ever checked."""
    left, right, bias = (torch.empty(shape, dtype=dtype) for shape in [(1, 72), (72, 512), (512,)])

    def result(multiply):
        return bits(torch.from_numpy(multiply(wide(left), wide(right)) + wide(bias)).to(dtype))

    finite_trials = itertools.islice(check.trials(left, right, bias), 4)
    assert max(int((result(ours) != result(other)).sum()) for _ in finite_trials) >= 10


@pytest.mark.parametrize(
    ("left", "right", "reason"),
    [
        (torch.empty(64, 64), torch.empty(64, 64).T, None),
        (torch.empty(64, 33).T[:32, :61], torch.empty(61, 64), "16 bytes"),
        (torch.empty(61, 64).T, torch.empty(61, 64), None),
        (torch.empty(1, 64), torch.empty(64, 640), None),
        (torch.empty(3, 64, 64), torch.empty(3, 64, 64), None),
        (torch.empty(2, 1, 64, 64), torch.empty(3, 64, 64), "one batch dim"),
        (torch.empty(64, 128)[:, ::2], torch.empty(64, 64), "contiguous"),
        (torch.empty(64).expand(64, 64), torch.empty(64, 64), "contiguous"),
        (torch.empty(64, 68)[:, 1:65], torch.empty(64, 64), "16 bytes"),
        (torch.empty(4, 32772), torch.empty(32772, 4), "32768"),
    ],
)
def test_which_layouts_it_takes(left, right, reason):
    found = launch.why_not(launch.oriented(problem_of("matmul", left, right)))
    assert found is None if reason is None else reason in found


@contextmanager
def nothing_checked():
    """Forgets every verdict, as a new process has none."""
    cublaslt._algorithm_for.cache_clear()
    with replanning(), mock.patch.object(check, "_verdicts", {}):
        yield
    cublaslt._algorithm_for.cache_clear()


def on_triton(function, *args):
    with redux.use_backend("triton"):
        return function(*args)


def large_operands(dtype=BF16, rows=1024):
    return randn(GPU, dtype, rows, 1024), randn(GPU, dtype, 2048, 1024)


def runs_with_our_bits(function, *args):
    """Returns whether cuBLASLt takes the call. If it does, a first call and a repeat must have our bits."""
    expected = on_triton(function, *args)
    with redux.use_backend("cublaslt"):
        try:
            first = function(*args)
        except RuntimeError as error:
            assert "no algorithm that matches" in str(error)
            return False
        assert_all_same_bits((first, function(*args)), (expected, expected))
    return True


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*FLOATS, "tf32"], ids=name_of)
def test_it_has_our_bits_in_every_layout(dtype):
    """Many of its float32 and float64 kernels lose the sign of a zero, so only some layouts have one."""
    linear, matmul, needed = redux.linear, redux.matmul, any if dtype in FLOATS[2:] else all
    if dtype == "tf32":
        dtype, linear, matmul = torch.float32, torch.ops.redux._tf32_linear, torch.ops.redux._tf32_matmul
    x, weight = large_operands(dtype, rows=3072)
    grad, bias = randn(GPU, dtype, 3072, 2048), randn(GPU, dtype, 2048)
    taken = [
        runs_with_our_bits(linear, x, weight),
        runs_with_our_bits(linear, x, weight, bias),
        runs_with_our_bits(matmul, grad, weight),
        runs_with_our_bits(matmul, grad.T, x),
        runs_with_our_bits(matmul, x.view(3, 1024, 1024)[..., :512], weight.view(4, 512, 1024)[:3]),
    ]
    assert needed(taken), taken


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=name_of)
def test_it_has_the_oracles_bits_and_writes_only_out(dtype):
    x, weight = randn(GPU, dtype, 136, 128), randn(GPU, dtype, 72, 128)
    expected = oracle.expected("linear", x, weight)
    for order in ((0, 1), (1, 0)):
        fenced = Fenced(expected, "cuda", order=order)
        with redux.use_backend("cublaslt"):
            assert_same_bits(redux.matmul(x, weight.T, out=fenced.out), expected)
        fenced.assert_intact()


@pytest.mark.gpu
def test_the_selector_gives_it_large_products_and_keeps_small_ones():
    x, weight = large_operands()
    assert redux.explain("linear", x, weight).backend == "cublaslt"
    assert redux.explain("linear", x[:4], weight).backend == "triton"
    assert "16 bytes" in redux.explain("linear", x[:, 1:], weight[:, 1:]).rejected["cublaslt"]


@pytest.mark.gpu
def test_an_algorithm_with_other_bits_is_rejected():
    """cuBLASLt's own first choice for a deep product with few results splits the shared dim."""
    x, weight = randn(GPU, BF16, 128, 16384), randn(GPU, BF16, 512, 16384)
    product = problem_of("linear", x, weight, None, backend="triton")
    suggested = library.suggestions(launch.params_of(product, library.ANY_ALGORITHM), x.device)
    splitting = next(algorithm for algorithm in suggested if algorithm.settings.splits > 1)
    with nothing_checked(), mock.patch.object(cublaslt, "candidates", lambda _: iter([splitting])):
        assert not check._matches(product, splitting)  # It runs, and its bits differ.
        assert "no algorithm that matches" in redux.explain("linear", x, weight).rejected["cublaslt"]
        assert_same_bits(redux.linear(x, weight), on_triton(redux.linear, x, weight))
        with redux.use_backend("cublaslt"), pytest.raises(RuntimeError, match="no algorithm that matches"):
            redux.linear(x, weight)


@pytest.mark.gpu
def test_a_check_runs_once_and_leaves_torchs_generator_alone():
    x, weight = large_operands()
    state = torch.cuda.get_rng_state()
    with nothing_checked(), mock.patch.object(check, "_matches", wraps=check._matches) as matches:
        with redux.invariant(strict=True):
            x @ weight.T
        checks = matches.call_count
        with replanning():
            redux.linear(x, weight)
    assert checks == matches.call_count > 0 and torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
def test_a_check_does_not_wait_for_the_programs_own_stream():
    x, weight = large_operands()
    with nothing_checked():
        redux.linear(x, weight)  # Loading a kernel may wait for the whole GPU.
    with nothing_checked():
        torch.cuda._sleep(4 * 10**9)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert redux.explain("linear", x, weight).backend == "cublaslt"
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_captured_graph_takes_only_a_checked_algorithm(is_warm):
    x, weight = large_operands()
    graph = torch.cuda.CUDAGraph()
    with nothing_checked():
        if is_warm:
            redux.linear(x, weight)
        with torch.cuda.graph(graph):
            backend, result = redux.explain("linear", x, weight).backend, redux.linear(x, weight)
    assert backend == ("cublaslt" if is_warm else "triton")
    x.normal_()
    graph.replay()
    assert_same_bits(result, on_triton(redux.linear, x, weight))


@pytest.mark.gpu
def test_a_check_does_not_break_another_threads_capture():
    """The thread allocates nothing itself, since that would break the capture in plain torch too."""
    left, right = randn(GPU, torch.float16, 320, 2048).T, randn(GPU, torch.float16, 320, 2560)
    expected = on_triton(redux.matmul, left, right)
    out, graph, stream = torch.empty_like(expected), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def multiply_with(matmul):
        with torch.cuda.stream(stream):
            matmul(left, right, out=out)

    with nothing_checked(), ThreadPoolExecutor(1) as pool:
        pool.submit(multiply_with, torch.matmul).result()
        with torch.cuda.graph(graph):
            doubled = right * 2
            pool.submit(multiply_with, redux.matmul).result()
        assert any(check._verdicts.values())
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(doubled, right * 2)
    assert_same_bits(out, expected)


@pytest.mark.gpu
def test_threads_that_check_and_multiply_at_once_keep_their_own_bias():
    x, weight = large_operands()
    biases, barrier = randn(GPU, BF16, 8, 2048), threading.Barrier(8)
    expected = [on_triton(redux.linear, x, weight, bias) for bias in biases]
    torch.cuda.synchronize()

    def is_always_right(index):
        with torch.cuda.stream(torch.cuda.Stream()), redux.use_backend("cublaslt"):
            barrier.wait()
            return all(
                torch.equal(redux.linear(x, weight, biases[index]), expected[index]) for _ in range(50)
            )

    with nothing_checked(), ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_always_right, range(8)))


@pytest.mark.gpu
def test_a_check_without_memory_leaves_the_call_to_triton():
    x, weight = large_operands()
    with nothing_checked():
        with mock.patch.object(check, "_empty", side_effect=torch.OutOfMemoryError):
            assert "free memory" in redux.explain("linear", x, weight).rejected["cublaslt"]
        with replanning():
            assert redux.explain("linear", x, weight).backend == "cublaslt"
