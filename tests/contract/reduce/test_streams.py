"""On a GPU, reductions and adds keep to the current stream, can be captured, and never synchronize."""

import oracle
import pytest
import torch
from support import assert_same_bits

import torch_reduce_ops as redux


def test_follows_the_current_stream(gpu_target):
    input = torch.ones(4, 200000, device="cuda")
    gpu_target.run("sum", input, 1)
    gpu_target.run("add", input, input)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        input.fill_(2)
        total = redux.sum(redux.add(input, input), 1)
    side.synchronize()
    assert total.tolist() == [800000] * 4


@pytest.mark.parametrize("shape", [(130000, 4), (2**25,)], ids=["columns", "overlapped"])
def test_a_captured_split_sum_replays(gpu_target, shape):
    input = torch.zeros(shape, device="cuda")
    gpu_target.run("sum", input, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = redux.sum(input, 0)
    totals = []
    for step in range(1000):
        input[:: 2**12] = step
        graph.replay()
        totals.append(total.clone())
    assert torch.stack(totals).view(1000, -1)[:, 0].tolist() == [
        step * len(input[:: 2**12]) for step in range(1000)
    ]


def test_two_split_sums_at_once(gpu_target):
    inputs = torch.randn(2, 2**24 + 5, device="cuda")
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    totals = [[], []]
    for _ in range(20):
        for stream, input, kept in zip(streams, inputs, totals, strict=True):
            with torch.cuda.stream(stream):
                kept.append(gpu_target.run("sum", input))
    torch.cuda.synchronize()
    for input, kept in zip(inputs, totals, strict=True):
        assert_same_bits(torch.stack(kept), oracle.expected("sum", input).expand(20))


def test_a_chain_of_launches_sees_each_result(gpu_target):
    """Launches start before the previous one ends, and must still wait for its writes."""
    values, one = torch.zeros(2**24, device="cuda"), torch.ones(2**24, device="cuda")
    totals = torch.zeros(50, device="cuda")

    def chain():
        for total in totals:
            redux.add(values, one, out=values)
            redux.mean(values, out=total)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    graph.replay()
    assert totals.tolist() == list(range(51, 101))


def test_never_waits_for_the_device(gpu_target):
    input = torch.randn(3, 100000, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = gpu_target.run("add", gpu_target.run("sum", input, 1), torch.tensor(1.0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(total, oracle.expected("sum", input, 1) + 1)
