"""A repeated call runs in C++, and only if it is the very call that was planned."""

import itertools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
from samples import OPS_AND_DTYPES, sample, strided
from support import FLOATS, NUMBERS, assert_same_bits, calls_in_python, name_of, replanning, run_python
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_reduce_ops as redux
from torch_reduce_ops._runtime.plans import make_plan
from torch_reduce_ops._runtime.rules import OPERATORS


def repeated(function, *args, **kwargs):
    for _ in range(2):  # A reduction may be planned only when it comes again.
        function(*args, **kwargs)
    before = calls_in_python()
    result = function(*args, **kwargs)
    assert calls_in_python() == before
    return result


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_operator_and_dtype(device, mode):
    with mode():
        for op, dtype in OPS_AND_DTYPES:
            x = sample(op, dtype, (3, 70000), 70000).to(device)
            assert_same_bits(repeated(getattr(redux, op), x, dim=-1), oracle.expected(op, x, -1), op)
        for dtype in NUMBERS:
            left, right = (sample("sum", dtype, shape).to(device) for shape in ((5, 9), (9,)))
            assert_same_bits(repeated(redux.add, left, right), oracle.expected("add", left, right))


def test_products_attention_and_scans(device):
    """On a GPU the C++ runtime launches their Triton kernels, some in several steps with scratch memory."""
    x, line = torch.randn(2, 2, 70, 32, device=device), torch.randn(50000, device=device)
    mask = torch.rand(70, 70, device=device) < 0.5
    for op, *args in [
        ("matmul", x, x.mT),
        ("linear", x, x[0, 0], line[:70]),
        ("scaled_dot_product_attention", x, x, x),
        ("scaled_dot_product_attention", x, x, x, mask),
        ("cumsum", line, 0),
    ]:
        redux.explain(op, *args)  # Plans it, with no kernel loaded.
        assert_same_bits(repeated(getattr(redux, op), *args), oracle.expected(op, *args), op)
    # These go through TMA, which is told each call's addresses.
    for op, shapes in [
        ("linear", [(3, 64), (72, 64), (72,)]),
        ("matmul", [(2100, 520), (520, 2104)]),
        ("matmul", [(70, 1001), (1001, 33)]),
        ("scaled_dot_product_attention", [(2, 3, 70, 80)] * 3),
    ]:
        calls = [[torch.randn(each, device=device).bfloat16() for each in shapes] for _ in range(2)]
        with replanning():
            expected = getattr(redux, op)(*calls[0])
        getattr(redux, op)(*calls[1])
        assert_same_bits(repeated(getattr(redux, op), *calls[0]), expected, op)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["linear", "scaled_dot_product_attention"])
def test_a_new_thread_has_no_cuda_context_yet(op):
    x = torch.randn(1, 2, 64, 64, device="cuda").half()
    args = (x, x[0, 0]) if op == "linear" else (x, x, x)
    expected = getattr(redux, op)(*args).cpu()  # Its memory stays cached, so no allocation makes a context.
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(getattr(redux, op), *args).result(), expected)


def test_calls_that_differ_in_one_thing(device):
    """Each is planned before any is repeated, so a key that lacked something would show."""
    inputs = [
        strided("sum", dtype, device, shape, strides, offset)
        for dtype in (torch.float16, torch.bfloat16)
        for shape, strides in (((8, 8), (8, 1)), ((8, 8), (16, 1)), ((8, 8), (1, 8)), ((8, 7), (8, 1)))
        for offset in (0, 1)
    ]
    choices = {
        "ord": [1, 2, math.inf],
        "dim": [None, 0, -1],
        "keepdim": [False, True],
        "dtype": [None, torch.float32],
    }
    options = [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
    for _, x, chosen in itertools.product(range(3), inputs, options):
        assert_same_bits(redux.vector_norm(x, **chosen), oracle.expected("vector_norm", x, **chosen), chosen)


def test_the_choice_of_backend_is_read_on_each_call(device, monkeypatch):
    x, other = torch.ones(3, device=device), "cpu" if device == "cuda" else "cuda"
    repeated(redux.sum, x)
    with redux.use_backend(other), pytest.raises(RuntimeError, match="takes only"):
        redux.sum(x)
    monkeypatch.setenv("REDUX_BACKEND", other)
    with pytest.raises(RuntimeError, match="takes only"):
        redux.sum(x)
    with redux.use_backend(f" {device.upper()}\N{NO-BREAK SPACE}"):
        assert repeated(redux.sum, x) == 3


def test_derivatives_and_modes_are_not_passed_by(device):
    x, seen = torch.ones(3, device=device), []
    repeated(redux.sum, x)
    repeated(redux.add, x, x)
    wanted = x.clone().requires_grad_()
    assert redux.sum(wanted).grad_fn and redux.add(x, wanted).grad_fn
    with torch.no_grad():
        assert not repeated(redux.sum, wanted).requires_grad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x * 2)
        assert forward_ad.unpack_dual(redux.sum(dual)).tangent == 6
        assert forward_ad.unpack_dual(redux.add(x, dual)).tangent.tolist() == [2, 2, 2]
    assert redux.sum(x._neg_view()) == -3

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    with Spy():
        redux.sum(x)
    assert seen == [torch.ops.redux.sum.default]


WITH_GRADIENTS = {
    "sum": lambda x, w: redux.sum(x, 1, dtype=torch.float64),
    "norm": lambda x, w: redux.vector_norm(x, math.inf, [-1], True),
    "add": lambda x, w: redux.add(x, w),
    "softmax": lambda x, w: redux.softmax(x, 1),
    "rms_norm": lambda x, w: redux.rms_norm(x, [5]),
    "layer_norm": lambda x, w: redux.layer_norm(x, [5], None, w),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_a_repeated_call_has_the_first_ones_derivatives(device, name):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 5), (5,))]

    # Nodes are numbered for each thread, and their numbers order the terms of a second derivative.
    @torch.autograd.set_multithreading_enabled(False)
    def derivatives(result):
        first = torch.autograd.grad(result, inputs, result.sin(), create_graph=True, materialize_grads=True)
        second = torch.autograd.grad(first[0].square().sum(), inputs, materialize_grads=True)
        return result, *first, *second

    with replanning():
        planned = WITH_GRADIENTS[name](*inputs)
        again = repeated(WITH_GRADIENTS[name], *inputs)
    assert again.grad_fn.name() == planned.grad_fn.name() and type(again.grad_fn) is not type(planned.grad_fn)
    for found, expected in zip(derivatives(again), derivatives(planned), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_a_gradient_is_spread_in_cpp_as_in_python(device, op, dtype):
    cases = [((), None), ((), 0), ((1,), 0), ((3, 7, 5), None), ((3, 7, 17), (0, -1)), ((3, 1, 7), (1, 2))]
    for (shape, dim), keepdim in itertools.product(cases, (False, True)):
        x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        with replanning():
            planned = getattr(redux, op)(x, dim, keepdim)
            again = repeated(getattr(redux, op), x, dim, keepdim)
        grad = torch.randn_like(planned)
        (expected,) = torch.autograd.grad(planned, x, grad)
        with mock.patch.object(OPERATORS[op], "backward", None):
            (found,) = torch.autograd.grad(again, x, grad)
        assert_same_bits(found, expected)
        assert found.stride() == expected.stride()


def test_an_empty_call_does_the_same_in_python_and_in_cpp(device):
    x, seen = torch.empty(3, 0, 4, device=device, requires_grad=True), []
    with replanning():
        for _ in range(2):
            mean, out = redux.mean(x, 0), torch.empty(3, 4, device=device)
            redux.sum(x.detach(), 1, out=out)
            seen.append((torch.autograd.grad(mean, x, torch.ones_like(mean))[0].stride(), out._version))
    assert seen == [((0, 4, 1), 1)] * 2


def test_a_repeated_call_saves_what_the_first_does():
    def saved_by(call):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (shapes.append(x.shape), x)[1], lambda x: x):
            call()
        return shapes

    x, weight = torch.randn(3, 5, requires_grad=True), torch.randn(7, 5)
    with replanning():
        assert [saved_by(lambda: redux.linear(x, weight)) for _ in range(2)] == [[(7, 5)]] * 2
        assert [saved_by(lambda: redux.amax(x, 1)) for _ in range(2)] == [[(3, 5), (3,)]] * 2
    total = repeated(redux.sum, x)
    total.backward()
    total.backward()
    changed = x.clone()
    largest = repeated(redux.amax, changed)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        largest.backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torchs_namesakes_stay_out_of_python_under_the_switch(device, mode):
    x = torch.randn(3, 9000, device=device).requires_grad_()
    calls = [
        (lambda: x.sum(), redux.sum(x)),
        (lambda: x.mean(-1, True), redux.mean(x, -1, True)),
        (lambda: x.nansum((0, 1), dtype=torch.float64), redux.nansum(x, dtype=torch.float64)),
        (lambda: x.prod(0), redux.prod(x, 0)),
        (lambda: torch.linalg.vector_norm(x, 1, 1), redux.vector_norm(x, 1, 1)),
        (lambda: x.softmax(1), redux.softmax(x, 1)),
        (lambda: x.logsumexp(1, True), redux.logsumexp(x, 1, True)),
        (lambda: torch.rms_norm(x, [9000], None, 0.5), redux.rms_norm(x, [9000], None, 0.5)),
    ]
    experts, ends = x.detach()[None].mT, torch.tensor([3], dtype=torch.int32, device=device)
    calls.append((lambda: torch.nn.functional.linear(x, x), redux.linear(x, x)))
    calls.append((lambda: torch._grouped_mm(x, experts, ends), redux.linear(x, x)))
    with redux.invariant(), mode():
        for call, expected in calls:
            call(), call()
            entered = []
            sys.setprofile(lambda frame, event, _, to=entered: event == "call" and to.append(frame))
            try:
                found = call()
            finally:
                sys.setprofile(None)
            assert len(entered) == 1
            assert_same_bits(found, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, redux.invariant])
@pytest.mark.parametrize("rows", [0, 3])
def test_a_repeated_call_with_a_copy_writes_only_its_own_out(device, mode, rows):
    x, shared = torch.ones(rows, 5, dtype=torch.int8, device=device), torch.zeros(rows, device=device)
    with mode():
        repeated(redux.sum, x, 1, dtype=torch.float32, out=torch.empty_like(shared))
    out = shared._lazy_clone()
    version = out._version
    with mode():
        redux.sum(x, 1, dtype=torch.float32, out=out)
    assert out.tolist() == [5] * rows and not shared.any() and out._version == version + 1


def test_a_repeated_call_refuses_an_out_that_the_first_would(device):
    line = torch.ones(16, device=device)
    repeated(redux.add, line[:8], line[:8], out=line[8:])
    with pytest.raises(RuntimeError, match="overlaps an input"):
        redux.add(line[:8], line[:8], out=line[4:12])
    with torch.inference_mode():
        frozen = torch.ones(8, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        redux.add(line[:8], line[:8], out=frozen)


def test_a_launch_is_forgotten_with_its_plan():
    x = torch.ones(3)
    repeated(redux.sum, x)
    make_plan.cache_clear()
    redux.sum(x)
    assert make_plan.cache_info().misses == 1


@pytest.mark.parametrize("kept_bytes", [0, 4 * 1023], ids=name_of)
def test_a_shrunk_storage_is_refused(device, kept_bytes):
    whole, shrunk = (torch.ones(1024, device=device)[24:] for _ in range(2))
    calls = [
        lambda x: redux.sum(x),
        lambda x: redux.add(whole, x),
        lambda x: redux.add(x, whole),
        lambda x: redux.add(whole, whole, out=x),
        lambda x: redux.sum(whole[None], 0, out=x),
    ]
    for call in calls * 2:  # A reduction may be planned only when it comes again.
        call(shrunk)
    shrunk.untyped_storage().resize_(kept_bytes)
    for call in calls:
        with pytest.raises(RuntimeError, match=r"past its storage|out of bounds for storage"):
            call(shrunk)


def test_another_torch_goes_through_python():
    run_python(
        script="""
        import torch
        torch.__version__ = "2.12.9"
        import torch_reduce_ops as redux
        assert "not built for torch 2.12.9" in redux._runtime.cpp_runtime.load()
        assert [redux.sum(torch.ones(3)) for _ in range(2)] == [3, 3]
        """
    )


def test_an_audit_alone_leaves_torchs_kernels_after_invariant():
    x = torch.randn(40, 3000)
    torchs = x.softmax(1)
    with torch.inference_mode(), redux.audit():
        with redux.invariant():
            assert_same_bits(x.softmax(1), redux.softmax(x, 1))
        assert_same_bits(x.softmax(1), torchs)
    assert not torch.equal(torchs, redux.softmax(x, 1))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_takes_repeated_calls_of_many_shapes_in_few_graphs():
    counter = CompileCounterWithBackend("aot_eager")
    for length in range(40, 47):
        x = torch.randn(4, length, requires_grad=True)
        mean = repeated(redux.mean, x, 1)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            mean.backward(torch.ones(4))
        assert_same_bits(x.grad, torch.ones(4, length) / length)
    assert counter.frame_count <= 3


def test_a_checkpoint_may_plan_a_call_and_repeat_it_while_forward_mode_is_open():
    x, weight = torch.randn(4, 6, requires_grad=True), torch.randn(3, 6)
    with replanning(), forward_ad.dual_level():
        checkpoint(lambda x: redux.linear(x, weight).sin(), x, use_reentrant=False).sum().backward()
    assert_same_bits(x.grad, torch.autograd.grad(redux.linear(x, weight).sin().sum(), x)[0])


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the real driver would be loaded")
def test_a_triton_kernel_gets_the_arguments_that_it_was_compiled_for(tmp_path):
    driver, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver], check=True)
    run_python("runtime/triton_launcher.py", str(driver), TRITON_INTERPRET="0")
