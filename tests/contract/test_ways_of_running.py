"""One call of each operator over several tensors, both ways: compiled, in threads, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ATTENTION, VARLEN, assert_same_bits, replanning

import torch_reduce_ops as redux

# From a number of rows to the arguments. The first tensor is permuted.
CALLS = {
    "matmul": lambda n: ([torch.randn(24, 3, n).permute(1, 2, 0), torch.randn(3, 24, 10)], {}),
    "linear": lambda n: ([torch.randn(n, 3, 24).transpose(0, 1), torch.randn(10, 24), torch.randn(10)], {}),
    "convolution": lambda n: (
        [torch.randn(2, n, 9, 4).permute(0, 3, 1, 2), torch.randn(6, 4, 3, 3), torch.randn(6)],
        {"stride": [2, 2], "padding": [1, 1]},
    ),
    ATTENTION: lambda n: (
        [
            torch.randn(2, n, 4, 16).transpose(1, 2),
            *torch.randn(2, 2, 2, n + 60, 16),
            torch.rand(n, n + 60) < 0.8,
        ],
        {"enable_gqa": True},
    ),
    VARLEN: lambda n: (
        [
            torch.randn(4, n + 3, 16).transpose(0, 1),
            *torch.randn(2, n + 130, 2, 16),
            torch.tensor([0, 3, n + 3], dtype=torch.int32),
            torch.tensor([0, 60, n + 130], dtype=torch.int32),
            n,
            n + 70,
        ],
        {"enable_gqa": True},
    ),
    "gated_delta_rule": lambda n: (
        [
            *torch.randn(2, 2, 2, n, 12).transpose(2, 3) / 4,
            torch.randn(2, n, 4, 5),
            -torch.rand(2, n, 4),
            torch.rand(2, n, 4),
        ],
        {},
    ),
    "cumsum": lambda n: ([torch.randn(12, n, 3).permute(2, 1, 0), 1], {}),
    "segment_reduce": lambda n: (["mean", torch.randn(12, n).T, torch.tensor([1, 3, 4, n])], {}),
    "group_reduce": lambda n: (["amax", torch.randn(12, n).T, torch.arange(n) * 5 % 3, 3], {}),
}
each_op = pytest.mark.parametrize("op", CALLS)


class BothWays:
    def __init__(self, op, device, rows=7):
        args, self.options = CALLS[op](rows)
        self.args = [each.to(device).detach() if torch.is_tensor(each) else each for each in args]
        self.floats = [each for each in self.args if torch.is_tensor(each) and each.is_floating_point()]
        self.function = getattr(redux, op)

    def leaves(self):
        # New ones, since autograd ties a leaf to the stream that first used it.
        return [
            x.detach().requires_grad_() if any(x is each for each in self.floats) else x for x in self.args
        ]

    def __call__(self, function=None):
        args = self.leaves()
        result = (function or self.function)(*args, **self.options)
        result = result[0] if isinstance(result, tuple) else result
        wanting = [each for each in args if getattr(each, "requires_grad", False)]
        return result.detach(), *torch.autograd.grad(result, wanting, result.detach())

    def check(self, *runs):
        expected = self()
        for run in runs:
            for got, wanted in zip(run, expected, strict=True):
                assert_same_bits(got, wanted)


@each_op
def test_opcheck(device, op):
    call = BothWays(op, device)
    torch.library.opcheck(getattr(torch.ops.redux, op).default, tuple(call.leaves()), call.options)


@each_op
def test_compiled_once_for_any_number_of_rows(device, op, fresh_compiler):
    compiled = torch.compile(getattr(redux, op), fullgraph=True, dynamic=True)
    for rows, stance in ((7, "default"), (19, "fail_on_recompile")):
        call = BothWays(op, device, rows)
        with torch.compiler.set_stance(stance):
            call.check(call(compiled))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["mean", "amax", "prod", "vector_norm"])
def test_a_compiled_gradient_divides_exactly(op, fresh_compiler):
    values, offsets = torch.randint(1, 4, (21, 64), device="cuda") * 1.1, torch.tensor([0, 7, 10, 21]).cuda()
    found, grad = [], torch.randn(3, 64, device="cuda")
    for function in (torch.compile(redux.segment_reduce, fullgraph=True), redux.segment_reduce):
        leaf = values.clone().requires_grad_()
        found += torch.autograd.grad(function(op, leaf, offsets), leaf, grad)
    assert_same_bits(*found)


@each_op
def test_eight_threads(device, op):
    call = BothWays(op, device)
    with replanning(), ThreadPoolExecutor(8) as pool:
        call.check(*pool.map(lambda _: call(), range(16)))


@each_op
@pytest.mark.gpu
def test_follows_the_current_stream(op):
    call, side = BothWays(op, "cuda"), torch.cuda.Stream()
    call()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        call.floats[0].normal_()
        results = call()
    side.synchronize()
    call.check(results)


@each_op
@pytest.mark.gpu
def test_a_graph_captured_on_the_first_call_replays(op):
    call, graph = BothWays(op, "cuda"), torch.cuda.CUDAGraph()
    with replanning(), torch.cuda.graph(graph):
        results = call()
    for _ in range(2):
        call.floats[0].normal_()
        graph.replay()
        call.check(results)
