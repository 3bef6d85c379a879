"""Reductions at every alignment, and at sizes and offsets past the limits of 16 and 32 bits."""

import pytest
import torch
from samples import sample, strided
from support import Fenced, assert_same_bits, name_of

WIDTHS = [
    ("bitwise_xor_reduce", torch.uint8),
    ("sum", torch.bfloat16),
    ("sum", torch.float32),
    ("amax", torch.int64),
]


@pytest.mark.parametrize(("op", "dtype"), WIDTHS, ids=name_of)
@pytest.mark.parametrize(
    ("shape", "strides", "dim"),
    [
        ((40, 4), None, 1),
        ((9, 32), None, 1),
        ((3, 1024), (1025, 1), 1),
        ((12, 64), None, 0),
        ((90, 2), None, 0),
    ],
    ids=name_of,
)
def test_every_offset(target, op, dtype, shape, strides, dim):
    for offset in range(0, 32 // dtype.itemsize + 1, 5 if target.interpreted else 1):
        result = target.check(op, strided(op, dtype, target.device, shape, strides, offset), dim=dim)
        fenced = Fenced(result, target.device, offset=offset)
        target.check(op, strided(op, dtype, target.device, shape, strides), dim=dim, out=fenced.out)
        fenced.assert_intact()


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((70000, 160), 1), ((3, 70000 * 4), 0), ((70000, 9, 64), 1)],
    ids=["rows", "columns", "batches"],
)
def test_more_than_65535(target, shape, dim):
    target.skip_if_interpreted()
    input = torch.randint(256, shape, dtype=torch.uint8, device=target.device)
    target.check("bitwise_xor_reduce", input, dim=dim)


def test_the_negative_bit(target):
    lazy = torch.randn(4, 30, dtype=torch.complex64).to(target.device).conj().imag
    assert lazy.is_neg()
    target.check("amax", lazy, dim=1)
    target.check("add", lazy, lazy.resolve_neg())
    out = torch.zeros(4, dtype=torch.complex64, device=target.device).conj().imag
    assert_same_bits(target.run("sum", lazy, 1, out=out).resolve_neg(), target.run("sum", lazy, 1))


@pytest.mark.huge
def test_over_2_32_elements(kernel_target):
    count = 2**32 + 2**20
    target = kernel_target
    flat = torch.zeros(count, dtype=torch.uint8, device=target.device)
    flat[[5, 2**31 - 1, 2**32, count - 1]] = torch.tensor(
        [1, 2, 4, 8], dtype=torch.uint8, device=target.device
    )
    assert target.run("bitwise_or_reduce", flat).item() == 15
    assert target.run("argmax", flat).item() == count - 1
    for length in (8, 4096):
        rows = target.run("bitwise_or_reduce", flat.view(-1, length), 1)
        assert (rows[-1].item(), rows[2**32 // length].item(), int(rows.count_nonzero())) == (8, 4, 4)
    odd = target.run("bitwise_or_reduce", flat[count % 1001 :].view(-1, 1001), 1)
    assert odd[-1].item() == 8
    columns = target.run("bitwise_or_reduce", flat.view(-1, 4096), 0)
    assert (columns[0].item(), columns[5].item(), columns[-1].item()) == (4, 1, 10)
    target.run("add", flat, flat, out=flat)
    assert flat[[5, 2**32, count - 1]].tolist() == [2, 8, 16]


@pytest.mark.huge
def test_more_than_65535_chunks(kernel_target):
    flat = torch.zeros(70000 * 8192, dtype=torch.bfloat16, device=kernel_target.device)
    flat[::8192] = 1
    assert kernel_target.run("sum", flat, dtype=torch.float32).item() == 70000


@pytest.mark.huge
@pytest.mark.parametrize("dim", [0, 1])
def test_strides_past_32_bits(target, dim):
    stride = 2**30 + 8
    view = torch.empty(2 * stride + 8, dtype=torch.uint8, device=target.device).as_strided(
        (3, 8), (stride, 1)
    )
    view.copy_(sample("sum", torch.uint8, (3, 8)))
    assert_same_bits(target.run("sum", view, dim), view.contiguous().sum(dim))
    assert_same_bits(target.run("add", view, view), view + view)
    small = sample("sum", torch.uint8, (3, 8, 2)).to(target.device)
    assert_same_bits(target.run("amax", small, 2, out=view), small.amax(2))
