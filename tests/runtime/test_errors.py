"""Bad input gets a clear error, and nothing is written."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from samples import DTYPES, namesake
from support import assert_same_bits, name_of

import torch_reduce_ops as redux
from torch_reduce_ops._core import overlap as _overlap
from torch_reduce_ops._core.overlap import overlap, overlaps_itself

EVERY_DTYPE = [torch.bool, torch.int32, torch.uint16, torch.float32, torch.complex64, torch.float8_e4m3fn]
REFUSED = [(op, dtype) for op, taken in DTYPES.items() for dtype in EVERY_DTYPE if dtype not in taken]
NOT_DENSE = {
    "sparse_coo": lambda x: x.to_sparse(),
    "sparse_csr": lambda x: x.to_sparse_csr(),
    "nested": lambda x: torch.nested.as_nested_tensor([x, x[:1]]),
    "jagged nested": lambda x: torch.nested.as_nested_tensor([x, x[:1]], layout=torch.jagged),
}


@pytest.mark.parametrize(("op", "dtype"), REFUSED, ids=name_of)
def test_a_dtype_that_is_not_taken(op, dtype):
    for device in ("cpu", "meta"):
        with pytest.raises(TypeError, match=rf"{op}.*{name_of(dtype)}.*takes.*{name_of(DTYPES[op][-1])}"):
            getattr(redux, op)(torch.empty(3, dtype=dtype, device=device))


def test_other_refused_dtypes_and_options():
    x = torch.ones(3)
    with pytest.raises(TypeError, match=r"add.*bool"):
        redux.add(x, x.bool())
    with pytest.raises(TypeError, match=r"sum.*complex64"):
        redux.sum(x, dtype=torch.complex64)
    with pytest.raises(TypeError, match=r"mean.*int64"):
        redux.mean(x, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="narrowing"):
        redux.vector_norm(x, dtype=torch.float16)
    with pytest.raises(ValueError, match="1, 2 or inf"):
        redux.vector_norm(x, 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", NOT_DENSE)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_sparse_and_nested_tensors(device, kind, mode):
    with mode():
        dense = torch.ones(2, 3, device=device)
        x = NOT_DENSE[kind](dense)
        for call in (redux.sum, redux.any, lambda x: redux.add(dense, x), lambda x: redux.amax(dense, out=x)):
            with pytest.raises(TypeError, match=kind.split()[-1]):
                call(x)


@pytest.mark.parametrize("op", ["sum", "amax", "any", "mean", "vector_norm", "argmax"])
def test_dims_and_their_errors_are_those_of_torch(op):
    dims = [None, 0, -1, 1, 2, -3] + ([] if op == "argmax" else [[], [0, 1], [0, 0], [1, -1], [0, 5]])
    extras = [{"ord": math.inf}, {}] if op == "vector_norm" else [{}]
    shapes = [(), (2,), (2, 3), (0, 3), (2, 0), (0, 0)]
    for shape, dim, keepdim, extra in itertools.product(shapes, dims, [False, True], extras):
        if 0 in shape and dim in ([0, 0], [1, -1], [0, 5]):
            continue  # Two faults at once: either error is right.
        x, options = (
            torch.ones(shape),
            {"dim": [] if dim is None and op == "amax" else dim, "keepdim": keepdim, **extra},
        )
        try:
            expected = namesake(op)(x, **options)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                getattr(redux, op)(x, **options)
                pytest.fail(f"torch refuses {shape} with {options}: {error}")
        else:
            assert_same_bits(getattr(redux, op)(x, **options), expected, f"{shape} {options}")


def test_shapes_that_do_not_broadcast():
    with pytest.raises(RuntimeError, match=r"size of tensor a \(3\) must match the size of tensor b \(4\)"):
        redux.add(torch.ones(2, 3), torch.ones(4))


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_devices(other):
    here, there = torch.ones(3), torch.ones(3, device=other)
    with pytest.raises(RuntimeError, match="same device"):
        redux.add(here, there)
    for input, out in ((here, there), (there, here)):
        with pytest.raises(RuntimeError, match="device"):
            redux.sum(input[None], 0, out=out)


def test_a_wrong_out_is_left_alone(device):
    buffer = torch.arange(40.0, device=device)
    x = buffer[:12].view(3, 4)
    wrong = {
        "never resized": buffer[20:24],
        "dtype": buffer[20:23].view(torch.int32),
        "overlaps itself": buffer[20:21].expand(3),
        "overlaps an input": buffer[11:14],
    }
    for message, out in wrong.items():
        with pytest.raises(RuntimeError, match=message):
            redux.sum(x, 1, out=out)
        with pytest.raises(RuntimeError, match=message):
            redux.add(buffer[10:13], buffer[30:33], out=out)
    square = buffer[:16].view(4, 4)
    for left, out in (
        (square.t(), square),
        (square[0], square),
        (square, buffer[20:].as_strided((4, 4), (2, 3))),
    ):
        with pytest.raises(RuntimeError, match="overlaps"):
            redux.add(left, torch.ones_like(square), out=out)
    assert_same_bits(buffer, torch.arange(40.0))
    assert buffer._version == 0


def test_an_out_between_the_elements_of_its_input(device):
    table = torch.ones(1000, 5, device=device)
    redux.sum(table[:, 1:], 1, out=table[:, 0])
    assert (table[:, 0] == 4).all() and (table[:, 1:] == 1).all()


def test_out_bumps_its_version_and_the_operator_returns_nothing():
    out = torch.empty(3)
    assert torch.ops.redux.sum.out(torch.ones(3, 2), [1], out=out) is None
    assert out._version == 1
    assert redux.add(out, out, out=out) is out
    assert out._version == 2


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        out = redux.sum(torch.ones(3, 2), 1, out=torch.empty(3))
    with pytest.raises(RuntimeError, match="inference tensor"):
        redux.sum(torch.zeros(3, 2), 1, out=out)
    assert out.tolist() == [2, 2, 2]


def test_long_interleaved_views_that_do_not_meet():
    buffer = torch.ones(1_500_000, 5)
    redux.sum(buffer[::3, :4], 1, out=buffer[::2, 4][:500000])
    assert buffer[:4, 4].tolist() == [4, 1, 4, 1]
    with pytest.raises(RuntimeError, match="overlaps"):
        redux.sum(buffer[3::3, :4], 1, out=buffer[1::2, 3][250001:])


@pytest.mark.parametrize("most_steps", [0, 20_000])
def test_overlap_is_exact(monkeypatch, most_steps):
    monkeypatch.setattr(_overlap, "_MOST_STEPS", most_steps)
    overlap.cache_clear()
    rng = random.Random(0)

    def view():
        rank, size = rng.randint(0, 3), rng.choice([1, 2, 4])
        shape, strides = (
            tuple(rng.randint(low, high) for _ in range(rank)) for low, high in ((1, 4), (0, 12))
        )
        starts = [size * int(np.dot(index, strides)) for index in np.ndindex(shape)]
        return (shape, strides, size), [start + byte for start in starts for byte in range(size)]

    for _ in range(3000):
        (first, its_bytes), (second, other_bytes), distance = view(), view(), rng.randint(-40, 40)
        assert overlaps_itself(*first[:2]) == (len(set(its_bytes)) < len(its_bytes))
        assert overlap(first, second, distance) == bool(
            set(its_bytes) & {at + distance for at in other_bytes}
        )
