"""Reductions and `add` on DTensors, on meshes of one and two dims: eager, compiled and under the switch."""

import itertools

import oracle
import torch
import torch.distributed as dist
from samples import DTYPES, namesake, sample
from support import assert_same_bits

import torch_reduce_ops as redux

from . import start

# isort: split
# After the package, so that its hook must notice.
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

device = start()
count = dist.get_world_size()
line = init_device_mesh(device, (count,))
square = init_device_mesh(device, (2, 2) if count == 4 else (1, count))
PLACEMENTS = [Replicate(), Shard(0), Shard(1), Shard(2)]
LAYOUTS = [(line, [placement]) for placement in PLACEMENTS] + [
    (square, list(pair)) for pair in itertools.product(PLACEMENTS, repeat=2)
]


def distribute(whole, mesh, placements):
    """Returns a DTensor of a tensor that every rank has made, without sending anything."""
    return distribute_tensor(whole.to(device), mesh, placements, src_data_rank=None)


for number, op in enumerate(DTYPES):
    whole = sample(op, torch.int32 if op.startswith("bitwise") else torch.float32, (3, 101, 6), 101)
    for (mesh, placements), dim in itertools.product(
        LAYOUTS, [1, None] if op.startswith("arg") else [1, None, (1, 2)]
    ):
        keepdim = bool(number % 2)
        result = getattr(redux, op)(distribute(whole, mesh, placements), dim=dim, keepdim=keepdim)
        assert not any(placement.is_partial() for placement in result.placements)
        assert_same_bits(
            result.full_tensor(), oracle.expected(op, whole, dim, keepdim), f"{op} {placements} {dim}"
        )

whole, bias = sample("sum", torch.float32, (3, 101, 6)), torch.randn(101, 1)
for (mesh, placements), other in itertools.product(LAYOUTS, PLACEMENTS[:3]):
    total = redux.add(distribute(bias, mesh, [other] * mesh.ndim), distribute(whole, mesh, placements))
    assert_same_bits(total.full_tensor(), whole + bias, f"{placements} {other}")

with CommDebugMode() as communication:
    x = distribute(whole, line, [Shard(1)])
    assert redux.sum(redux.add(x, x), 0).placements == (Shard(0),)
assert communication.get_total_counts() == 0

ones = DTensor.from_local(torch.ones(2, 5, device=device), line, [Partial()])
assert redux.amax(ones, 1).full_tensor().tolist() == [count] * 2
out = distribute(torch.zeros(3, 6), line, [Shard(1)])
redux.sum(x, 1, out=out)
assert_same_bits(out.full_tensor(), oracle.expected("sum", whole, 1))


def losses(x):
    return redux.add(redux.sum(x, 1), redux.mean(x, 1))


whole = sample("sum", torch.float32, (8, 20012)).requires_grad_()
expected = losses(whole)
expected.backward(torch.ones(8))
for function, sharded_dim in itertools.product([losses, torch.compile(losses, fullgraph=True)], [0, 1]):
    x = distribute(whole.detach(), line, [Shard(sharded_dim)]).requires_grad_()
    result = function(x)
    result.backward(torch.ones_like(result))
    assert_same_bits(result.full_tensor(), expected)
    torch.testing.assert_close(x.grad.full_tensor().cpu(), whole.grad)

whole = sample("prod", torch.float32, (8, 20012), 20012)
for op, sharded_dim in itertools.product(["sum", "mean", "nansum", "prod", "vector_norm"], [0, 1]):
    plain = whole.clone().requires_grad_()
    expected = getattr(redux, op)(plain, dim=1)
    expected.backward(torch.ones(8))
    with redux.override_torch():
        x = distribute(whole, line, [Shard(sharded_dim)]).requires_grad_()
        result = namesake(op)(x, dim=1)
        result.backward(torch.ones_like(result))
        with torch.inference_mode():
            inferred = namesake(op)(distribute(whole, line, [Shard(sharded_dim)]), dim=1).full_tensor()
    assert_same_bits(result.full_tensor(), expected, op)
    assert_same_bits(inferred, expected, op)
    torch.testing.assert_close(x.grad.full_tensor().cpu(), plain.grad)

with redux.override_torch():
    tensors = [whole, whole.t() * 3]
    expected = torch.nn.utils.get_total_norm(tensors)
    for foreach in (False, True):
        norm = torch.nn.utils.get_total_norm(
            [distribute(tensor, line, [Shard(0)]) for tensor in tensors], foreach=foreach
        )
        assert_same_bits(norm.full_tensor(), expected)
    x = distribute(whole, line, [Shard(1)])
    assert_same_bits(torch.compile(torch.sum, fullgraph=True)(x, 1).full_tensor(), redux.sum(whole, 1))
    assert (x > 0).sum().full_tensor().item() == (whole > 0).sum().item()

assert torch.Tag.cudagraph_unsafe in torch.ops.redux._across_ranks.default.tags
captured = torch.compile(lambda x: redux.sum(x * 2, 1), fullgraph=True, mode="reduce-overhead")
for _ in range(3):
    assert_same_bits(captured(x).full_tensor(), redux.sum(whole * 2, 1))

dist.destroy_process_group()
