"""The row operators, forward and backward, under threads, streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from oracle.rows import gradients
from row_calls import arguments, each_op, random
from support import assert_same_bits, replanning

import torch_reduce_ops as redux


class BothWays:
    """A call of an operator and of its backward, which can be made again and again."""

    def __init__(self, target, op):
        if target.backend == "cute":
            pytest.skip("cute has no row operators")
        # Over a chunk of rows, so that a norm's backward takes all its launches.
        self.op, self.x = op, random(target, torch.float32, 8300, 40)
        self.args, self.options = arguments(op, self.x)
        self.grad = torch.randn(oracle.expected(op, *self.args, **self.options).shape).to(self.x)

    def __call__(self):
        # New leaves, since autograd ties a leaf to the stream that first used it.
        args = [
            arg.detach().requires_grad_(arg.is_floating_point()) if torch.is_tensor(arg) else arg
            for arg in self.args
        ]
        result = getattr(redux, self.op)(*args, **self.options)
        leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
        return result.detach(), *torch.autograd.grad(result, leaves, self.grad)

    def check(self, *runs):
        from_oracle = (
            oracle.expected(self.op, *self.args, **self.options),
            *gradients(self.op, self.grad, *self.args, **self.options),
        )
        for run in runs:
            for actual, expected in zip(run, from_oracle, strict=True):
                assert_same_bits(actual, expected)


@each_op
def test_eight_threads(kernel_target, op):
    call = BothWays(kernel_target, op)

    def run(_):
        with redux.use_backend(kernel_target.backend):
            return call()

    with replanning(), ThreadPoolExecutor(8) as pool:
        call.check(*pool.map(run, range(16)))


@each_op
def test_follows_the_current_stream(gpu_target, op):
    call, side = BothWays(gpu_target, op), torch.cuda.Stream()
    call()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        call.x.normal_()
        results = call()
    side.synchronize()
    call.check(results)


@each_op
def test_a_graph_captured_on_the_first_call_replays(gpu_target, op):
    call, graph = BothWays(gpu_target, op), torch.cuda.CUDAGraph()
    with replanning(), torch.cuda.graph(graph):
        results = call()
    for _ in range(2):
        call.x.normal_()
        graph.replay()
        call.check(results)
