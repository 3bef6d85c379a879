"""Sums a tensor that is sharded across ranks, with the bits that one process would get.

Run it with any number of ranks: torchrun --nproc-per-node=2 examples/sharded_sum.py
"""

import torch
import torch.distributed as dist

import torch_reduce_ops as redux

dist.init_process_group("gloo")
torch.manual_seed(0)
full_tensor = torch.randn(4, 100003)  # The seed makes it the same on every rank.
shard = full_tensor.tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()]

totals = redux.distributed.reduce("sum", shard, dim=1)
assert torch.equal(totals, redux.sum(full_tensor, dim=1))

# Each rank sets one bit, and a bitwise OR gives every rank all of them.
flags = torch.tensor([1 << dist.get_rank()])
redux.distributed.all_reduce("bitwise_or_reduce", flags)
assert flags == 2 ** dist.get_world_size() - 1

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks give the same bits as one process")
dist.destroy_process_group()
