"""Starts each program of ranks/ on several processes, and tests the parts that need no process group."""

import operator
import random
from functools import reduce
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from launch_ranks import on_ranks
from support import LOOPBACK, run_python

from torch_reduce_ops._core.exchange import transfer_devices
from torch_reduce_ops._core.subtrees import join, split

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("count", "backend", "device"),
    [
        *((count, "gloo", "cpu") for count in range(1, 5)),
        pytest.param(3, "gloo", "cuda", marks=gpu),
        pytest.param(1, "nccl", "cuda", marks=gpu),
    ],
)
def test_reduce_and_all_reduce(count, backend, device, tmp_path):
    on_ranks("reduce", count, backend, device, tmp_path)


@pytest.mark.parametrize(
    ("count", "backend", "device"), [(4, "gloo", "cpu"), pytest.param(1, "nccl", "cuda", marks=gpu)]
)
def test_dtensors(count, backend, device, tmp_path):
    on_ranks("dtensor", count, backend, device, tmp_path)


@pytest.mark.parametrize("count", [2, 4])
def test_tensor_parallelism(count, tmp_path):
    on_ranks("tensor_parallel", count, "gloo", "cpu", tmp_path)


@pytest.mark.parametrize(
    ("count", "backend", "device"), [(3, "gloo", "cpu"), pytest.param(1, "nccl", "cuda", marks=gpu)]
)
def test_the_operators_with_a_sum_inside_on_dtensors(count, backend, device, tmp_path):
    on_ranks("operators", count, backend, device, tmp_path)


@pytest.mark.parametrize(
    ("counts", "backend", "device"),
    [
        ((1, 2), "gloo", "cpu"),
        ((4, 3), "gloo", "cpu"),
        pytest.param((4, 3), "gloo", "cuda", marks=gpu),
        pytest.param((1,), "nccl", "cuda", marks=gpu),
    ],
    ids=str,
)
def test_training(counts, backend, device, tmp_path):
    """Four ranks save a run, which three resume."""
    for count in counts:
        (tmp_path / str(count)).mkdir()
        on_ranks("training", count, backend, device, tmp_path / str(count))


def test_sharding_rules_and_flop_formulas_wait_for_torchs_modules():
    run_python(
        script="""
        import sys, torch, torch_reduce_ops
        from torch_reduce_ops._runtime.rules import OPERATORS

        assert not {"torch.distributed.tensor", "torch.utils.flop_counter"} & set(sys.modules)
        import torch.distributed.tensor
        from torch.utils.flop_counter import flop_registry
        from torch_reduce_ops._runtime.sharding import _RULES

        assert torch.ops.redux.matmul in flop_registry
        assert {name for name in OPERATORS if not name.startswith("_")} <= set(_RULES) <= set(OPERATORS)
        """
    )


def test_the_others_raise_if_a_rank_dies(tmp_path):
    on_ranks("dying", 3, "gloo", "cpu", tmp_path)


@pytest.mark.parametrize(
    ("backends", "device", "expected"),
    [
        ("cuda:nccl", "cpu", ["cuda", "cuda"]),
        ("cpu:gloo,cuda:nccl", "cpu", ["cpu", "cpu"]),
        ("cpu:gloo,cuda:nccl", "cuda", ["cpu", "cuda"]),
        ("cpu:gloo,cuda:gloo", "cuda", ["cpu", "cpu"]),
    ],
)
def test_bytes_travel_on_a_device_that_the_group_has_a_backend_for(backends, device, expected):
    tensor = mock.Mock(torch.Tensor, device=torch.device(device))
    assert [carrier.type for carrier in transfer_devices(backends, tensor)] == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_group_that_was_given_no_backend(device, tmp_path):
    run_python(
        script=f"""
        import torch, torch_reduce_ops as redux
        torch.distributed.init_process_group(init_method="file://{tmp_path}/store", rank=0, world_size=1)
        assert redux.distributed.reduce("sum", torch.ones(3, device="{device}"), 0) == 3
        torch.distributed.destroy_process_group()
        """,
        **LOOPBACK,
    )


def test_the_torchrun_examples():
    examples = Path(__file__).parents[2] / "examples"
    launch = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"

    def on_two_ranks(*command):
        return run_python(*launch.split(), "--local-addr=127.0.0.1", *map(str, command), **LOOPBACK).stdout

    assert "same bits" in on_two_ranks(
        "-m", "torch_reduce_ops", "run", "--strict", examples / "sharded_sum.py"
    )
    alone = run_python(str(examples / "train.py")).stdout
    assert "weights" in alone and on_two_ranks(examples / "train.py") == alone


@pytest.mark.parametrize("seed", range(40))
def test_splitting_and_joining_keep_the_order(seed):
    rng = random.Random(seed)
    length, shards = int(2 ** rng.uniform(0, 18)), rng.choice([1, 2, 3, 7, 64, 1000, 1024])
    round_to = rng.choice([1, 1, 64, 8192])
    cuts = [0, *sorted(rng.randint(0, length) // round_to * round_to for _ in range(shards - 1)), length]
    generator = np.random.default_rng(seed)
    row = (generator.standard_normal(length) * 2.0 ** generator.integers(-20, 20, length)).astype(np.float32)

    totals = []
    for start, stop in pairwise(cuts):
        parts = list(split(start, stop, length))
        assert sum(part.count for part in parts) <= (stop - start) // 8192 + 26
        for part in parts:
            pieces = row[part.start : min(part.start + part.size * part.count, stop)].reshape(part.count, -1)
            totals.append((part, oracle.common.fixed_order(pieces, np.add, 0)))
    total = reduce(operator.add, np.concatenate(list(join(totals, np.add))))
    assert total.tobytes() == oracle.common.fixed_order(row[None], np.add, 0).tobytes()
