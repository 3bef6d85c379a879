"""`distributed.reduce` and `all_reduce`: their bits against the oracle, and their errors on every rank."""

import itertools
import math
import random
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from samples import OPS_AND_DTYPES, sample
from support import assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._operators import across_ranks
from torch_reduce_ops.distributed import all_reduce, reduce

from . import start

device = start()
rank, count, rng = dist.get_rank(), dist.get_world_size(), random.Random(0)


def check(op, whole, dim, cuts=None, **options):
    """Cuts `whole` along `dim`, at random unless `cuts` are given, and compares with the oracle."""
    length = whole.shape[dim]
    cuts = cuts or [0, *sorted(rng.randint(0, length) for _ in range(count - 1)), length]
    shard = whole.narrow(dim, cuts[rank], cuts[rank + 1] - cuts[rank]).to(device)
    result = reduce(op, shard, dim, **options)
    assert result.device == shard.device
    assert_same_bits(
        result, oracle.expected(op, whole, dim, **options), f"{op} {whole.dtype} {cuts} {options}"
    )


for op, dtype in OPS_AND_DTYPES:
    for shape, dim in (((2, 20011), -1), ((2, 3, 5), 1)):
        check(op, sample(op, dtype, shape, shape[dim]), dim, keepdim=dim == 1)

for op in ("sum", "prod", "vector_norm", "mean"):
    check(op, sample(op, torch.float32, (200003, 2), 200003), 0)
    check(
        op,
        sample(op, torch.float32, (3, 8192 * count), 8192),
        1,
        [8192 * index for index in range(count + 1)],
    )
    check(op, sample(op, torch.bfloat16, (9000,), 9000), 0, dtype=torch.float64)
    check(op, torch.tensor([[-1e30], [-0.0]]), 1)
    check(op, torch.empty(3, 0), 1)
    check(op, torch.empty(0, 9), 1)
check("sum", sample("sum", torch.float64, (4, 999)), 1, dtype=torch.float16)
check("mean", sample("sum", torch.int16, (4, 999)), 1, dtype=torch.float32)
check("nansum", sample("nansum", torch.float32, (4, 99), 9).clamp(-9, 9), 1, dtype=torch.int8)
for ord in (1, math.inf):
    check("vector_norm", sample("sum", torch.float32, (4, 9999)), 1, ord=ord)
for op in ("argmax", "amax"):
    check(op, torch.ones(50), 0)
    check(op, torch.tensor([1, math.nan, 2, 3, math.nan]), 0)
    check(op, -torch.rand(2, 5), 1, [0] * count + [5])
    with pytest.raises(IndexError):
        reduce(op, torch.empty(3, 0, device=device), 1)

for op, dtype in OPS_AND_DTYPES:
    for shape in [] if op.startswith("arg") else [(5, 7), ()]:
        stacked = sample(op, dtype, (count, *shape), count)
        local = stacked[rank].clone().to(device)
        all_reduce(op, local.t())
        options = {"dtype": dtype} if op in ("sum", "nansum", "prod") else {}
        assert_same_bits(local, oracle.expected(op, stacked, 0, **options).to(dtype), f"{op} {dtype}")

for op in ("sum", "vector_norm", "argmax"):
    whole = sample(op, torch.float32, (2, 9000)).to(device)
    pending = functional_collectives.all_reduce(whole, "max", dist.group.WORLD)
    assert_same_bits(reduce(op, pending, np.int64(1)), oracle.expected(op, whole.repeat(1, count), 1))
pending = functional_collectives.all_reduce(torch.ones(5, device=device), "max", dist.group.WORLD)
all_reduce("sum", pending)
assert pending.tolist() == [count] * 5

shard = torch.ones(2, rank + 1, device=device, requires_grad=True)
reduce("mean", shard, 1, keepdim=True).backward(torch.ones(2, 1, device=device))
torch.testing.assert_close(shard.grad, torch.full_like(shard, 2 / (count * (count + 1))))
with pytest.raises(NotImplementedError, match="sum and mean"):
    reduce("amax", shard, 1).sum().backward()

if count > 1:  # The last rank makes each mistake, and all ranks must raise.
    is_last, x = rank == count - 1, torch.ones(2, 3, device=device)
    disagreements = {
        "operator: rank 0 has sum, rank . has mean": lambda: reduce("mean" if is_last else "sum", x, 1),
        "dtype: rank 0 has float32, rank . has float16": lambda: reduce("sum", x.half() if is_last else x, 1),
        r"kept shape: rank 0 has \[2\], rank . has \[1\]": lambda: reduce("sum", x[:1] if is_last else x, 1),
        "kept shape": lambda: all_reduce("sum", x[:1] if is_last else x),
        "function": lambda: all_reduce("sum", x) if is_last else reduce("sum", x, 0),
        "out of range": lambda: reduce("sum", x, 5 if is_last else 1),
        "unknown reduction": lambda: reduce("total" if is_last else "sum", x, 1),
    }
    for message, disagree in disagreements.items():
        with pytest.raises((RuntimeError, IndexError, ValueError), match=message):
            disagree()
    assert bool((x == 1).all())

    def failing_once(module, name, calls_before):
        real, calls = getattr(module, name), itertools.count()

        def patched(*args, **kwargs):
            if is_last and next(calls) == calls_before:
                raise MemoryError("planted")
            return real(*args, **kwargs)

        return mock.patch.object(module, name, patched)

    lacking = "cpu" if device == "cuda" else "cuda"
    failures = [
        lambda: redux.use_backend(lacking if is_last else "auto"),
        *(lambda name=name: failing_once(CollectiveCall, name, 0) for name in ("all_to_all", "gather_into")),
    ]
    for failure in failures:
        with failure(), pytest.raises((RuntimeError, MemoryError), match=r"takes only|planted"):
            all_reduce("sum", x)
        assert bool((x == 1).all())
        assert reduce("sum", x, 1).tolist() == [3 * count] * 2
    for failure in (*failures[:2], lambda: failing_once(across_ranks, "finish", 0)):
        with failure(), pytest.raises((RuntimeError, MemoryError), match=r"takes only|planted"):
            reduce("sum", x, 1)
        assert reduce("sum", x, 1).tolist() == [3 * count] * 2
    for call in (lambda input: reduce("sum", input, 1), lambda input: all_reduce("sum", input)):
        with pytest.raises(TypeError if is_last else RuntimeError, match="must be a tensor"):
            call(None if is_last else x)
    with torch.inference_mode(is_last):
        frozen = x.clone()
    with pytest.raises(RuntimeError, match="inference tensor"):
        all_reduce("sum", frozen)

    pair = dist.new_group([0, count - 1])
    if rank in (0, count - 1):
        assert reduce("sum", x, 1, group=pair).tolist() == [6, 6]

dist.destroy_process_group()
