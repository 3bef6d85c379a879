"""`add` has the bits, dtype and strides of `torch.add`, in every layout and with `out=`."""

import itertools

import pytest
import torch
from samples import sample, strided
from support import NUMBERS, Fenced, assert_same_bits, name_of

# Each is (shape, strides) of the left input, then of the right.
LAYOUTS = {
    "flat": (((5003,), None), ((5003,), None)),
    "short": (((3,), None), ((3,), None)),
    "0-d": (((), None), ((), None)),
    "bias": (((33, 64), None), ((64,), None)),
    "odd bias": (((33, 7), None), ((7,), None)),
    "per row": (((33, 1), None), ((33, 64), None)),
    "outer": (((33, 1), None), ((1, 48), None)),
    "scalar": (((100, 16), None), ((), None)),
    "padded": (((33, 64), (80, 1)), ((33, 64), None)),
    "stepped": (((999,), (3,)), ((999,), (2,))),
    "right transposed": (((70, 130), None), ((70, 130), (1, 70))),
    "left transposed": (((128, 192), (1, 128)), ((128, 192), None)),
    "batch transposed": (((3, 40, 5, 33), None), ((3, 40, 5, 33), (6600, 1, 1320, 40))),
    "too many dims": (((2, 3, 2, 3, 2, 3), None), ((2, 1, 2, 1, 2, 1), None)),
    "empty": (((0, 4), None), ((4,), None)),
}


def operands(name, dtype, device):
    return [strided("add", dtype, device, shape, strides) for shape, strides in LAYOUTS[name]]


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_has_the_bits_and_strides_of_torch(target, dtype):
    for name in list(LAYOUTS)[:: 1 if target.fast else 5]:
        left, right = operands(name, dtype, target.device)
        total = target.check("add", left, right)
        assert_same_bits(total, left + right)
        assert total.stride() == (left + right).stride()


@pytest.mark.parametrize("name", LAYOUTS)
def test_into_a_fenced_out(target, name):
    left, right = operands(name, torch.float16, target.device)
    total = target.check("add", left, right)
    for step, order in ((1, None), (2, None), (1, list(reversed(range(total.dim()))))):
        fenced = Fenced(total, target.device, step, order=order)
        target.check("add", left, right, out=fenced.out)
        fenced.assert_intact()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16], ids=name_of)
def test_every_offset_of_each_operand(target, dtype):
    for operand, offset in itertools.product(
        range(3), range(0, 32 // dtype.itemsize + 1, 5 if target.interpreted else 1)
    ):
        left, right = (
            strided("add", dtype, target.device, (2100,), offset=offset * (operand == i)) for i in range(2)
        )
        fenced = Fenced(left, target.device, offset=offset * (operand == 2))
        target.check("add", left, right, out=fenced.out)
        fenced.assert_intact()


@pytest.mark.parametrize("name", ["flat", "bias", "right transposed", "too many dims"])
def test_exactly_over_an_input(target, name):
    left, right = operands(name, torch.float32, target.device)
    target.check("add", left, right, out=left)
    target.check("add", right, left, out=left)
    target.check("add", left, left, out=left)


def test_promotes_as_torch_does(target):
    for (a, b), shape in itertools.product(itertools.permutations(NUMBERS, 2), [(20,), ()]):
        left, right = sample("add", a, (20,)).to(target.device), sample("add", b, shape).to(target.device)
        assert target.check("add", left, right).dtype == (left + right).dtype


def test_a_0d_cpu_tensor_joins_any_device(target):
    left = sample("add", torch.float16, (20,)).to(target.device)
    # The last two overflow float16.
    for scalar in (torch.tensor(0.1, dtype=torch.float64), *map(torch.tensor, (3, 1e10, 2**40))):
        assert target.check("add", left, scalar).device == left.device
        assert target.check("add", scalar, left).device == left.device
    target.check("add", sample("add", torch.int8, (20,)).to(target.device), torch.tensor(1000))  # It wraps.
