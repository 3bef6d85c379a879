"""The operators with a sum inside, on DTensors: their bits, and what they send."""

from unittest import mock

import torch
import torch.distributed as dist
from support import assert_same_bits
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import loss_parallel

import torch_reduce_ops as redux

from . import start

device = start()
mesh = init_device_mesh(device, (dist.get_world_size(),))
X, W, TARGET = torch.randn(5, 7, 301), torch.randn(11, 301), torch.randint(301, (5, 7))
TARGET[1, 2] = -100
INDEX, OFFSETS = torch.randint(3, (7,)), torch.tensor([1, 1, 4, 7])
# These are (batch, heads, length, head size). Three ranks can share the heads evenly.
QUERY, KEY, VALUE = torch.randn(4, 6, 7, 3), torch.randn(4, 3, 7, 3), torch.randn(4, 3, 7, 3)
SINKS, SEEDS = torch.randn(6), torch.randint(2**62, (4, 3))
PACKED = [tensor[0].transpose(0, 1) for tensor in (QUERY, KEY, VALUE)]


def loss(reduction):
    return lambda x, target: redux.cross_entropy(x.transpose(1, 2), target, reduction=reduction)


def attention_and_lse(query, key, value, sinks):
    options = {"window_size": (3, 0), "enable_gqa": True, "sinks": sinks, "return_lse": True}
    result, lse = redux.scaled_dot_product_attention(query, key, value, **options)
    return torch.cat([result, lse[..., None]], -1)


def attention_with_seeds(query, key, value, seeds):
    """Gives the seeds to the private operator, since each rank would draw its own from its generator."""
    arguments = query, key, value, None, None, seeds, False, 0.3, None, False, -1, -1, None
    return torch.ops.redux._scaled_dot_product_attention(*arguments)[0]


def packed_attention_and_lse(query, key, value, sinks, offsets):
    options = {"enable_gqa": True, "sinks": sinks, "return_lse": True}
    result, lse = redux.varlen_attn(query, key, value, offsets, offsets, 3, 3, **options)
    return torch.cat([result, lse.T[..., None]], -1)


# The function, its inputs, and the dims of the first that it keeps.
CALLS = {
    "softmax": (lambda x: redux.softmax(x, 2), [X], (0, 1)),
    "log_softmax": (lambda x: redux.log_softmax(x, -1, torch.float32), [X.bfloat16()], (0, 1)),
    "logsumexp": (lambda x: redux.logsumexp(x, 2), [X], (0, 1)),
    "cross_entropy": (loss("none"), [X, TARGET], (0, 1)),
    "mean cross_entropy": (loss("mean"), [X.bfloat16(), TARGET], ()),
    "var": (lambda x: redux.var(x, 1, keepdim=True), [X], (0, 2)),
    "std": (lambda x: redux.std(x, (0, 2)), [X], (1,)),
    "rms_norm": (lambda x, w: redux.rms_norm(x, 301, w), [X, W[0]], (0, 1)),
    "layer_norm": (lambda x: redux.layer_norm(x, (7, 301)), [X], (0,)),
    "linear": (redux.linear, [X, W, W[:, 0]], (0, 1)),
    "linear, by columns": (lambda w, x, b: redux.linear(x, w, b), [W, X, W[:, 0]], (0,)),
    "matmul": (redux.matmul, [X, X[:1].mT], (0, 1)),
    "attention": (
        redux.scaled_dot_product_attention,
        [X[..., :8], X[..., 8:16], X[..., 16:20], X[0, :, :7]],
        (0,),
    ),
    "attention with sinks": (attention_and_lse, [QUERY, KEY, VALUE, SINKS], (0, 1)),
    "attention with two key heads": (attention_and_lse, [QUERY, KEY[:, :2], VALUE[:, :2], SINKS], (0,)),
    "attention with dropout": (attention_with_seeds, [QUERY[:, :3], KEY, VALUE, SEEDS], (0, 1)),
    "varlen_attn": (packed_attention_and_lse, [*PACKED, SINKS, OFFSETS], (1,)),
    "varlen_attn with one key head": (
        packed_attention_and_lse,
        [PACKED[0], PACKED[1][:, :1], PACKED[2][:, :1], SINKS, OFFSETS],
        (),
    ),
    "gated_delta_rule": (
        lambda *tensors: redux.gated_delta_rule(*tensors)[0],
        [*torch.randn(3, 5, 4, 2, 8) / 4, -torch.rand(5, 4, 2), torch.rand(5, 4, 2)],
        (0,),
    ),
    "cumsum": (lambda x: redux.cumsum(x, 1), [X], (0, 2)),
    "segment_reduce": (lambda x, offsets: redux.segment_reduce("mean", x, offsets, 1), [X, OFFSETS], (0, 2)),
    "group_reduce": (lambda x, index: redux.group_reduce("mean", x, index, 3, 1), [X, INDEX], (0, 2)),
}


def distribute(whole, placement):
    """Returns a DTensor of a tensor that every rank has made, without sending anything."""
    return distribute_tensor(whole.to(device).contiguous(), mesh, [placement], src_data_rank=None)


def leaves(inputs):
    return [input.detach().requires_grad_(input.is_floating_point()) for input in inputs]


def gradients(result, inputs):
    return torch.autograd.grad(result, [input for input in inputs if input.requires_grad], result.detach())


for name, (function, (first, *rest), kept) in CALLS.items():
    inputs = leaves(input.to(device) for input in (first, *rest))
    result = function(*inputs)
    expected = result, *gradients(result, inputs)
    for dim in range(first.dim()):
        inputs = leaves([distribute(first, Shard(dim)), *(distribute(input, Replicate()) for input in rest)])
        with CommDebugMode() as forward:
            result = function(*inputs)
        assert dim not in kept or not forward.get_total_counts(), (name, dim)
        for actual, reference in zip((result, *gradients(result, inputs)), expected, strict=True):
            assert_same_bits(actual.full_tensor(), reference, f"{name}, sharded along {dim}")

# The private products do not shard as `matmul` does. Groups of (2, 0, 3) rows leave the last row out.
ENDS = torch.tensor([2, 2, 5], dtype=torch.int32)
for function, inputs in [
    (torch.ops.redux._grouped_matmul, [torch.randn(6, 9), torch.randn(3, 9, 4), ENDS]),
    (torch.ops.redux._grouped_matmul, [torch.randn(3, 4, 9), torch.randn(9, 6), ENDS]),
    (torch.ops.redux._grouped_matmul, [torch.randn(4, 6), torch.randn(6, 9), ENDS]),
    (torch.ops.redux._addmm, [torch.randn(6, 9), torch.randn(9, 4), torch.randn(4)]),
]:
    expected = function(*(input.to(device) for input in inputs))
    for sharded in inputs:
        for dim in range(sharded.dim()):
            dtensors = [
                distribute(input, Shard(dim) if input is sharded else Replicate()) for input in inputs
            ]
            assert_same_bits(function(*dtensors).full_tensor(), expected, f"{sharded.shape} along {dim}")

for name in ("softmax", "log_softmax", "logsumexp"):
    function, empty = CALLS[name][0], X[..., :0].to(device)
    assert_same_bits(function(distribute(empty, Shard(2))).full_tensor(), function(empty), f"empty {name}")

for dim in range(X.dim()):
    counters = [distribute(TARGET, Replicate())] * 2
    with CommDebugMode() as sent:
        drawn = redux.sample(distribute(X, Shard(dim)), *counters)
    assert dim == 2 or not sent.get_total_counts()
    assert_same_bits(drawn.full_tensor(), redux.sample(X, TARGET, TARGET), f"sample, sharded along {dim}")

# Dropout draws its seeds as a DTensor. With values of 1, a result is the sum of its query's weights.
query, ones = distribute(QUERY, Shard(1)), distribute(torch.ones_like(QUERY), Shard(1))
with redux.invariant(strict=True):
    dropped = torch.nn.functional.scaled_dot_product_attention(query / 9, query, ones, dropout_p=0.5)
assert dropped.placements == (Shard(1),)
assert 0.8 < dropped.full_tensor().mean() < 1.2 and dropped.full_tensor().std() > 0.1

# Sharded classes are never gathered, and what is sent for them is far smaller than the input.
for name in ("log_softmax", "logsumexp", "mean cross_entropy"):
    function, (first, *rest), _ = CALLS[name]
    wide = first.repeat(1, 1, 30)
    inputs = leaves([distribute(wide, Shard(2)), *(distribute(input, Replicate()) for input in rest)])
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sends,
        CommDebugMode() as all_sent,
    ):
        result = function(*inputs)
        gradients(result, inputs)
    assert not any("gather" in str(collective) for collective in all_sent.get_comm_counts()), name
    assert sum(call.args[1].nbytes for call in sends.call_args_list) < wide.nbytes / 8, name
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs)
    assert_same_bits(compiled.full_tensor(), result.full_tensor(), name)

with redux.invariant(strict=True), loss_parallel():
    logits, target = X[0].to(device), TARGET[0].to(device)
    total_loss = torch.nn.functional.cross_entropy(distribute(logits, Shard(1)), target)
    assert_same_bits(total_loss.full_tensor(), redux.cross_entropy(logits, target))
dist.destroy_process_group()
