"""Attention among threads, streams and CUDA graphs, and the kernels that a new length needs.

test_ways_of_running.py has the plain calls. These have several splits, whose states lie in scratch memory.
"""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from attention_cases import (
    CAUSAL,
    EVERYTHING,
    WINDOW,
    in_pages,
    offsets_of,
    packed_case,
    padded_case,
    with_limits_as_a_mask,
)
from support import Target, assert_all_same_bits, replanning

import torch_reduce_ops as redux

GPU = Target("triton", "cuda")


def paged_decoding(target, keys=(3000, 70, 1100)):
    return in_pages(packed_case(target, torch.bfloat16, [1] * len(keys), keys, **CAUSAL), 16)


def captured(call):
    """Captures a first call, which plans and loads its kernels. Returns the graph and the call's results."""
    graph = torch.cuda.CUDAGraph()
    with replanning(), torch.cuda.graph(graph):
        results = call()
    return graph, results


def test_eight_threads(kernel_target):
    cases = [paged_decoding(kernel_target) for _ in range(4)]

    def run(case):
        with redux.use_backend(kernel_target.backend):
            return case.results()[0]

    with replanning(), ThreadPoolExecutor(8) as pool:
        assert_all_same_bits(list(pool.map(run, cases * 6)), [run(case) for case in cases] * 6)


@pytest.mark.gpu
def test_two_streams_at_once():
    cases, streams = [paged_decoding(GPU) for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    cases[0].results()
    torch.cuda.synchronize()
    found = []
    for case, stream in zip(cases, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            case.args[0].normal_()
            found.append([case.results()[0] for _ in range(20)])
    torch.cuda.synchronize()
    for case, results in zip(cases, found, strict=True):
        assert_all_same_bits(results, case.results() * 20)


@pytest.mark.gpu
def test_a_graph_of_decoding_replays_with_new_lengths_and_pages():
    case = paged_decoding(GPU, keys=[3008] * 3)  # Every page that the table lists is full.
    lengths, table = case.options["seqused_k"], case.options["block_table"]
    lengths.fill_(5)
    graph, results = captured(case.results)
    for new_lengths in ([3008, 1, 1025], [0, 2049, 64], [1024, 0, 0], [3008] * 3):
        lengths.copy_(torch.tensor(new_lengths))
        table.copy_(table.roll(1, 0))
        graph.replay()
        assert_all_same_bits(results, case.results(), new_lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [CAUSAL, EVERYTHING], ids=["causal", "everything"])
def test_a_graph_of_training_replays_with_new_offsets(options):
    case = packed_case(GPU, torch.bfloat16, [1200, 200, 100], [1200, 200, 100], **options)
    grads = case.random_grads()
    graph, results = captured(lambda: case.results_and_gradients(grads))
    for lengths in ([300, 1100, 100], [0, 1, 65], [500, 500, 500]):
        for offsets in case.args[3:5]:
            offsets.copy_(offsets_of(lengths, "cuda"))
        graph.replay()
        assert_all_same_bits(results, case.results_and_gradients(grads), lengths)


@pytest.mark.gpu
def test_a_graph_replays_with_a_new_mask():
    mask = torch.ones(70, 1200, dtype=torch.bool, device="cuda")
    case = padded_case(GPU, torch.bfloat16, 1, 70, 1200, attn_mask=mask)
    grads = case.random_grads()
    graph, results = captured(lambda: case.results_and_gradients(grads))
    for density in (0.01, 0.9):
        mask.bernoulli_(density)
        graph.replay()
        assert_all_same_bits(results, case.results_and_gradients(grads), density)


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_weights():
    case = padded_case(GPU, torch.float32, 1, 70, 70, dropout_p=0.5)
    graph, out = captured(lambda: redux.scaled_dot_product_attention(*case.args, **case.options))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_gpu():
    trained = [
        packed_case(GPU, torch.bfloat16, [70, 3], [1100, 3], **EVERYTHING),
        with_limits_as_a_mask(padded_case(GPU, torch.bfloat16, 1, 70, 1100, **WINDOW)),
        padded_case(GPU, torch.bfloat16, 1, 70, 70, dropout_p=0.5),
    ]
    calls = [(paged_decoding(GPU), None), *((case, case.random_grads()) for case in trained)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with replanning():
            found = [case.results_and_gradients(grads)[0] for case, grads in calls * 2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_same_bits(found[: len(calls)], found[len(calls) :])


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["causal", "window", "mask", "packed", "paged"])
def test_a_new_length_compiles_nothing(way):
    """One query and several queries have a kernel each."""
    from torch_reduce_ops._backends.triton import launch

    def variants_for(lengths):
        with replanning(), mock.patch.object(launch, "_load", wraps=launch._load) as load:
            for queries, keys in lengths:
                if way in ("packed", "paged"):
                    case = packed_case(GPU, torch.bfloat16, [queries, 1], [keys, 5], **CAUSAL)
                else:
                    options = WINDOW if way == "window" else CAUSAL
                    case = padded_case(GPU, torch.bfloat16, 2, queries, keys, **options)
                case = with_limits_as_a_mask(case) if way == "mask" else case
                case = in_pages(case, 16) if way == "paged" else case
                case.results_and_gradients(case.random_grads() if queries > 1 and way != "paged" else None)
        return {call.args[0] for call in load.call_args_list}

    first = variants_for([(1, 100), (100, 100)])
    later = variants_for(
        [(1, 2), (1, 64), (1, 1025), (1, 9001), (2, 2), (17, 3000), (128, 128), (1500, 1500)]
    )
    assert later and not later - first
