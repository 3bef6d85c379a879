"""What the tests share: the backends under test, and a check of bits."""

import itertools
import math
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import oracle
import pytest
import torch

import torch_reduce_ops as redux
from torch_reduce_ops._backends import cuda
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.program import Step
from torch_reduce_ops._runtime import run as python_kernel
from torch_reduce_ops._runtime.plans import _layout, find_plan, make_plan
from torch_reduce_ops._runtime.rules import operator_behind

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
NUMBERS = FLOATS + INTEGERS
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
ATTENTION, VARLEN = "scaled_dot_product_attention", "varlen_attn"
ATTENTION_OPS = ATTENTION, VARLEN
TENSOR_CORE_OPS = "matmul", "linear", "convolution", *ATTENTION_OPS
H100 = DeviceInfo(multiprocessors=132, architecture=90, cache_bytes=50 << 20, cluster_blocks=8)
SMALL_GPU = H100._replace(multiprocessors=2, cache_bytes=1 << 16)

may_start_processes = True  # False under `pytest --quick`.
needs_dsl = pytest.mark.skipif(find_spec("cutlass") is None, reason="needs the extra [cute]")


def name_of(value):
    return str(value).removeprefix("torch.").replace(" ", "")


def randn(target, dtype, *shape):
    return oracle.common.convert(torch.randn(shape, dtype=torch.float64), dtype).to(target.device)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def moved(input, device):
    """Returns a tensor on the device, with the same strides and offset. Anything else stays as it is."""
    if not torch.is_tensor(input):
        return input
    storage = input.untyped_storage().to(device=device)
    return input.new_empty(0, device=device).set_(
        storage, input.storage_offset(), input.shape, input.stride()
    )


def bits(tensor):
    """As integers on the CPU, with every NaN alike."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.masked_fill(tensor.isnan(), math.nan)
    return tensor.view(INTEGER_OF_SIZE[tensor.itemsize])


def assert_same_bits(actual, expected, context=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    wrong = bits(actual) != bits(expected)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        pytest.fail(
            f"{int(wrong.sum())} of {wrong.numel()} differ, first at {at}: "
            f"got {actual[at].item()}, expected {expected[at].item()}. {context}"
        )


def assert_all_same_bits(actual, expected, context=""):
    """Compares two sequences of tensors."""
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(got, wanted, f"Tensor {position} of: {context}")


class Fenced:
    """An `out` inside a buffer of sentinels."""

    def __init__(self, like, device, step=1, offset=0, order=None):
        order = order or range(like.dim())
        strides, span = [0] * like.dim(), step
        for dim in reversed(order):
            strides[dim] = span
            span = span * max(like.shape[dim], 1) + (step - 1)
        start = 64 + offset
        self.buffer = torch.full(
            ((start + span + 64) * like.itemsize,), 0x5A, dtype=torch.uint8, device=device
        )
        self.out = self.buffer.view(like.dtype).as_strided(like.shape, strides, start)

    def assert_intact(self):
        self.out.view(INTEGER_OF_SIZE[self.out.itemsize]).fill_(int("5A" * self.out.itemsize, 16))
        assert bool((self.buffer == 0x5A).all()), "bytes outside `out` were written"


@contextmanager
def watching(op):
    """Yields a list that gains a backend's name whenever a kernel of its runs this operator.

    The watching step is in Python, so no call is repeated in C++ meanwhile.
    """
    ran = []

    def watched(backend, plan):
        def plan_watched(problem):
            program = plan(problem)
            return program._replace(steps=[*program.steps, Step(lambda: ran.append(backend), ())])

        return plan_watched

    kernels = {backend: watched(backend, plan) for backend, plan in operator_behind(op).kernels.items()}
    with replanning(), mock.patch.object(operator_behind(op), "kernels", kernels):
        yield ran


@contextmanager
def replanning():
    make_plan.cache_clear()
    try:
        yield
    finally:
        make_plan.cache_clear()


def calls_in_python():
    return make_plan.cache_info().hits + make_plan.cache_info().misses


def peak_bytes(call, device):
    """The most that the call has allocated at a time."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        # The allocated bytes also count the rest of a cached block, which depends on the earlier tests.
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(
        itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    )


def plan_of(op, *args, backend="reference", **kwargs):
    """The call's plan on one backend. The tensors may be Operands."""
    rules = operator_behind(op)
    arguments = rules.complete_arguments(args, kwargs)
    key = [_layout(argument) if torch.is_tensor(argument) else argument for argument in arguments]
    return make_plan(rules, backend, None, *key)


def problem_of(op, *args, **kwargs):
    """What a backend would be handed."""
    return plan_of(op, *args, **kwargs).selector.choices[0].problem


@dataclass(frozen=True)
class Target:
    backend: str
    device: str

    @property
    def name(self):
        return f"{self.backend}-on-{self.device}"

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def fast(self):
        """Whether a new kind of call costs no compile, and a large one little time."""
        return self.backend in ("cuda", "cpu")

    @property
    def interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")

    def skip_if_interpreted(self):
        if self.interpreted:
            pytest.skip("too large for Triton's interpreter")

    def takes(self, op, dtype):
        """On a GPU, only Triton has the tensor cores' bits, and attention has no float64."""
        if (self.on_gpu or self.interpreted) and op in ATTENTION_OPS and dtype == torch.float64:
            return False
        on_tensor_cores = self.on_gpu and op in TENSOR_CORE_OPS and dtype.itemsize == 2
        return self.backend in operator_behind(op).kernels and not (
            on_tensor_cores and self.backend != "triton"
        )

    def has_oracle(self, op, dtype):
        """There is a model of Hopper's tensor cores, and none of a GPU's own `exp`."""
        if self.on_gpu and op in TENSOR_CORE_OPS and dtype.itemsize == 2:
            return op not in ATTENTION_OPS and torch.cuda.get_device_capability() == (9, 0)
        return True

    def require(self, op, dtype=torch.float32, oracle=False):
        if not self.takes(op, dtype) or (oracle and not self.has_oracle(op, dtype)):
            pytest.skip(f"{self.name} has no {'oracle' if oracle else 'kernel'} for {op} in {dtype}")

    def param(self):
        marks = [pytest.mark.gpu] * self.on_gpu + [needs_dsl] * (self.backend == "cute")
        return pytest.param(self, id=self.name, marks=marks)

    def run_each_way(self, op, *args, **kwargs):
        """Yields the result of a first call on this backend, which runs in Python, and then that of a repeat.

        The repeat must stay in C++. A backend whose programs only Python can run is called once.
        """
        if self.backend not in operator_behind(op).kernels:
            pytest.skip(f"{self.backend} has no kernel for {op}")
        function, plans = getattr(redux, op), []

        def find_and_keep(rules, *call):
            plans.append(find_plan(rules, *call))
            return plans[-1]

        with replanning():
            assert redux.explain(op, *args, **kwargs).backend == self.backend
            out = kwargs.get("out")
            if out is not None:
                out_bits = out.detach() if out.is_neg() else out.view(INTEGER_OF_SIZE[out.itemsize])
                bits_before = out_bits.clone()
            with mock.patch.object(python_kernel, "find_plan", find_and_keep):
                result = function(*args, **kwargs)
            assert {choice.backend for plan in plans for choice in plan.selector.choices} == {self.backend}
            yield result
            if self.repeats_in_cpp(plans[0]):
                if out is not None:
                    out_bits.copy_(bits_before)  # The repeat must write it anew, and may also read it.
                calls_before = calls_in_python()
                result = function(*args, **kwargs)
                assert calls_in_python() == calls_before, f"{op} by {plans[0].program.name} entered Python"
                yield result

    def run(self, op, *args, **kwargs):
        """Returns the result of the path that repeated calls take."""
        return list(self.run_each_way(op, *args, **kwargs))[-1]

    def repeats_in_cpp(self, plan):
        is_composed = plan.program.name.startswith("composed")
        return self.backend in ("cuda", "triton", "cpu") and not self.interpreted and not is_composed

    def check(self, op, *inputs, out=None, **options):
        expected = oracle.expected(op, *inputs, **options)
        options = options if out is None else {**options, "out": out}
        kernel = (
            redux.explain(op, *inputs, **options).kernel
            if self.backend in operator_behind(op).kernels
            else None
        )
        for call, actual in enumerate(self.run_each_way(op, *inputs, **options), 1):
            layouts = [
                (name_of(x.dtype), tuple(x.shape), x.stride(), x.storage_offset())
                for x in filter(torch.is_tensor, (*inputs, actual))
            ]
            context = f"call {call} of {op} {options} by {kernel}; inputs and result: {layouts}"
            assert_same_bits(actual, expected, context)
        return actual


TARGETS = [
    Target("cuda", "cuda"),
    Target("triton", "cuda"),
    Target("cute", "cuda"),
    Target("cpu", "cpu"),
    Target("reference", "cpu"),
    Target("reference", "cuda"),
]


if not torch.cuda.device_count():
    # Triton is either compiled or interpreted for the life of a process.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    TARGETS.append(Target("triton", "cpu"))


@contextmanager
def on_a_small_gpu():
    """The GPU backends plan a small input as they would a large one."""
    real = cuda._query

    def small(device):
        return real(device)._replace(
            multiprocessors=SMALL_GPU.multiprocessors, cache_bytes=SMALL_GPU.cache_bytes
        )

    with (
        replanning(),
        mock.patch.object(cuda, "_query", small),
        mock.patch("torch_reduce_ops._operators.rows.triton.tuning.RESIDENT_THREADS", 256),
    ):
        yield


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def skip_if_quick():
    if not may_start_processes:
        pytest.skip("--quick starts no process")


def run_python(*args, script=None, check=True, cwd=None, **environment):
    """In a new process. A variable that is None is unset."""
    skip_if_quick()
    if script is not None:
        args = ("-c", textwrap.dedent(script), *args)
    merged = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *args],
        capture_output=True,
        text=True,
        env=merged,
        cwd=cwd or os.path.dirname(__file__),
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
