"""A sum that does not depend on the number of ranks: torchrun --nproc-per-node=2 examples/sharded_sum.py"""

import torch
import torch.distributed as dist

import torch_reduce_ops as redux

dist.init_process_group("gloo")
torch.manual_seed(0)
whole = torch.randn(4, 100003)
mine = whole.tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()]

totals = redux.distributed.reduce("sum", mine, dim=1)
assert torch.equal(totals, redux.sum(whole, dim=1))

flags = torch.tensor([1 << dist.get_rank()])
redux.distributed.all_reduce("bitwise_or_reduce", flags)
assert flags == 2 ** dist.get_world_size() - 1

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks give the same bits as one process")
dist.destroy_process_group()
