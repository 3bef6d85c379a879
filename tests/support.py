"""What the tests share: the backends under test, inputs that expose faults, and a check of bits."""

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
from torch_reduce_ops._backends.gpu import Card
from torch_reduce_ops._reduce import plan_reduction

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
NUMBERS = FLOATS + INTEGERS
BITS = [torch.bool, *INTEGERS, torch.uint16, torch.uint32, torch.uint64]
DTYPES = {
    **dict.fromkeys(oracle.BITWISE, BITS),
    **{op: [torch.bool, *NUMBERS] for op in ("amax", "amin", "any", "all", "sum", "nansum", "prod")},
    **dict.fromkeys(("mean", "vector_norm"), FLOATS),
    **dict.fromkeys(("argmax", "argmin"), NUMBERS),
}
OPS_AND_DTYPES = [(op, dtype) for op, dtypes in DTYPES.items() for dtype in dtypes]
FLOAT_OPS = ["sum", "nansum", "mean", "prod", "amax", "amin", "vector_norm"]
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
H100 = Card(multiprocessors=132, architecture=90, cache_bytes=50 << 20, cluster_blocks=8)
SMALL_CARD = H100._replace(multiprocessors=2, cache_bytes=1 << 16)

needs_dsl = pytest.mark.skipif(find_spec("cutlass") is None, reason="needs the extra [cute]")


def name_of(value):
    return str(value).removeprefix("torch.").replace(" ", "")


def namesake(op):
    return torch.linalg.vector_norm if op == "vector_norm" else getattr(torch, op)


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


def sample(op, dtype, shape, length=1):
    """Values whose result over `length` of them changes if one is skipped, repeated or reordered."""
    length = max(length, 1)
    rare = torch.rand(shape) < 0.7 / length
    if op in ("any", "all") or (dtype == torch.bool and op not in ("sum", "nansum", "bitwise_xor_reduce")):
        truths = ~rare if op in ("all", "amin", "prod", "bitwise_and_reduce") else rare
        values = (truths * torch.randint(1, 128, shape)).to(torch.uint8)
        return values.view(dtype) if dtype == torch.bool else values.to(dtype)
    if dtype == torch.bool:
        return torch.randint(3, shape, dtype=torch.uint8).view(dtype)
    if dtype in FLOATS:
        normal = torch.randn(shape, dtype=torch.float64)
        if op == "prod":
            return ((1 + normal / (4 * math.sqrt(length))) * torch.randn(shape).sign()).to(dtype)
        spread = 2 if dtype == torch.float16 else 8
        values = (normal * 2.0 ** torch.randint(-3 * spread, spread, shape)).to(dtype)
        return values.masked_fill(rare, math.nan) if op == "nansum" else values
    if op in ("bitwise_or_reduce", "bitwise_and_reduce"):
        width = 8 * dtype.itemsize
        values = (torch.rand(shape) < width / 2 / length) << torch.randint(width, shape)
        values = values if op == "bitwise_or_reduce" else ~values
    else:
        values = torch.randint(-(2**63), 2**63 - 1, shape) | (op == "prod")
    return values.to(INTEGER_OF_SIZE[dtype.itemsize]).view(dtype)


def strided(op, dtype, device, shape, strides=None, offset=0, length=1):
    """A view that ends where its storage does."""
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    storage = sample(op, dtype, (offset + span,), length).view(torch.uint8).to(device).view(dtype)
    return storage.as_strided(shape, strides, offset)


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

    def param(self):
        marks = [pytest.mark.gpu] * self.on_gpu + [needs_dsl] * (self.backend == "cute")
        return pytest.param(self, id=self.name, marks=marks)

    def run(self, op, *args, **kwargs):
        """Calls the operator, having asserted that this backend takes it."""
        assert redux.explain(op, *args, **kwargs).backend == self.backend
        return getattr(redux, op)(*args, **kwargs)

    def check(self, op, *inputs, out=None, **options):
        expected = oracle.add(*inputs) if op == "add" else oracle.reduce(op, *inputs, **options)
        actual = self.run(op, *inputs, out=out, **options)
        layouts = [
            (name_of(x.dtype), tuple(x.shape), x.stride(), x.storage_offset()) for x in (*inputs, actual)
        ]
        kernel = redux.explain(op, *inputs, out=out, **options).kernel
        assert_same_bits(actual, expected, f"{op} {options} by {kernel}; inputs and result: {layouts}")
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
def on_a_small_card():
    """The `cuda` backend plans a small input as it would a large one."""
    real = cuda._card_for

    def small(problem):
        return SMALL_CARD._replace(
            architecture=real(problem).architecture, cluster_blocks=real(problem).cluster_blocks
        )

    plan_reduction.cache_clear()
    try:
        with mock.patch.object(cuda, "_card_for", small):
            yield
    finally:
        plan_reduction.cache_clear()


def run_python(*args, script=None, check=True, **environment):
    """In a new process. A variable that is None is unset."""
    if script is not None:
        args = ("-c", textwrap.dedent(script), *args)
    merged = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *args],
        capture_output=True,
        text=True,
        env=merged,
        cwd=os.path.dirname(__file__),
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
