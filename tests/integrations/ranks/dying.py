"""Rank 1 exits between two calls. The others must raise, and not hang."""

import os

import pytest
import torch
import torch.distributed as dist

from torch_reduce_ops.distributed import reduce

from . import start

start(timeout=30)
assert reduce("sum", torch.ones(5), 0) == 5 * dist.get_world_size()
dist.barrier()
if dist.get_rank() != 1:
    with pytest.raises(RuntimeError):
        reduce("sum", torch.ones(5), 0)
os._exit(0)
