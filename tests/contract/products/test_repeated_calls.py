"""A product that is repeated stays in C++, even if it copies, is empty, takes `out=` or is grouped."""

import pytest
import torch
from support import assert_same_bits, calls_in_python, randn

import torch_reduce_ops as redux

grouped = torch.ops.redux._grouped_matmul


def test_repeated_calls_stay_in_cpp(kernel_target):
    kernel_target.require("matmul")

    def matrices(*shape):
        return randn(kernel_target, torch.float32, *shape)

    x, experts = matrices(9, 4), matrices(3, 4, 5)
    offsets = torch.tensor((2, 2, 7), dtype=torch.int32, device=x.device)
    left, right, out = matrices(2, 1, 2, 4, 3).mT, matrices(3, 1, 4, 5), matrices(5, 9).T
    stepped_offsets = offsets.repeat_interleave(2)[::2]
    assert "with a copy of input and other" in redux.explain("matmul", left, right).kernel
    kernel_target.check("matmul", left, right)
    calls = {
        "copies": lambda: redux.matmul(left, right),
        "no rows": lambda: redux.matmul(x[:0], experts),
        "no depth": lambda: redux.linear(x[:, :0], x[:, :0], x[:, 0]),
        "out": lambda: redux.matmul(x, experts[0], out=out),
        "scaled": lambda: torch.ops.redux._addmm(x, experts[0], experts[1, 0], beta=0.0, alpha=2.0),
        "grouped rows": lambda: grouped(x, experts, offsets),
        "grouped depth": lambda: grouped(x.T, x, offsets),
        "grouped, with a copy of the offsets": lambda: grouped(x, experts, stepped_offsets),
        "no groups": lambda: grouped(x, experts[:0], offsets[:0]),
    }
    for name, call in calls.items():
        first, before = call().clone(), calls_in_python()
        out.zero_()
        assert_same_bits(call(), first, name)
        assert calls_in_python() == before, name
    assert_same_bits(grouped(x, experts, stepped_offsets), grouped(x, experts, offsets))
    assert not grouped(x, experts[:0], offsets[:0]).any()


@pytest.mark.parametrize("columns", [0, 5])
@pytest.mark.parametrize("bad", [(-1, 2, 7), (3, 2, 7), (2, 2, 10)], ids=str)
def test_a_repeated_grouped_product_refuses_bad_offsets(bad, columns):
    x, experts = torch.randn(9, 4), torch.randn(3, 4, columns)
    with redux.use_backend("cpu"):
        grouped(x, experts, torch.tensor((2, 2, 7), dtype=torch.int32))
        with pytest.raises(RuntimeError, match="offsets must not decrease, nor pass 9"):
            grouped(x, experts, torch.tensor(bad, dtype=torch.int32))
