"""`distributed.accumulate`: against one process's sums, and a small Llama trained for five steps."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.utils.checkpoint
from support import assert_same_bits
from torch import nn
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import torch_reduce_ops as redux

from . import start


class Awkward(nn.Module):
    """Has tied, frozen, unused and rarely used parameters, and one too short for all ranks to hold some."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)])
        self.first, self.last, self.unused = (nn.Linear(7, 7, bias=False) for _ in range(3))
        self.last.weight, self.rare = self.first.weight, nn.Parameter(torch.ones(1))
        self.layers[1].bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(3.0))

    def forward(self, index):
        x = torch.randn(5, 7, generator=torch.Generator().manual_seed(index)).to(self.scale) * 2.0 ** (
            index % 5
        )
        x = self.last(self.layers[1](self.layers[0](self.first(x))))
        return (x * self.rare if index % 5 == 2 else x).square().mean() * self.scale


def wrapped(model, wrapper, device, **options):
    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if wrapper in ("FSDP2", "replicate_with_fsdp"):
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*getattr(model, "model", model).layers, model):
            (fully_shard if wrapper == "FSDP2" else replicate_with_fsdp.replicate)(
                module, mesh=mesh, **options
            )
    return model


def gathered(tensor):
    """Returns the full tensor. DTensor's own all-gather would not do, since gloo lacks it for CUDA."""
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.placements[0].is_replicate():
        return tensor.to_local()
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.to_local().detach().cpu())
    return torch.cat(parts)


def awkward_model(device, dtype=torch.float32):
    torch.manual_seed(0)
    return Awkward().to(device, dtype)


def check_sums(wrapper, device, dtype, count, model=None):
    """Compares the accumulated gradients with `redux.sum` of the microbatches' own, in one process."""
    plain, model = (
        awkward_model(device, dtype),
        model or wrapped(awkward_model(device, dtype), wrapper, device),
    )
    trained = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    grads = [torch.autograd.grad(plain(index), trained, allow_unused=True) for index in range(count)]
    for parameter, terms in zip(trained, zip(*grads, strict=True), strict=True):
        if any(grad is not None for grad in terms):
            parameter.grad = redux.sum(
                torch.stack([parameter * 0 if grad is None else grad for grad in terms]), 0
            )
    for _ in range(2):  # The second replaces the first's.
        for index in redux.distributed.accumulate(model, count):
            model(index).backward()
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        if actual.grad is not None:
            assert_same_bits(gathered(actual.grad), expected.grad, f"{wrapper} {dtype} {count}")


def check_failures(wrapper, device):
    """The last rank leaves the loop in several ways. All must raise, and the model must stay usable."""
    last = dist.get_rank() == dist.get_world_size() - 1
    model = wrapped(awkward_model(device), wrapper, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for before_the_forward in (False, True):
        with pytest.raises(RuntimeError, match="did not end" if last else "left the loop"):
            for step, index in enumerate(redux.distributed.accumulate(model, 12)):
                if last and step == 1 and before_the_forward:
                    break
                model(index).backward()
                if last and step == 1:
                    break
            optimizer.step()
        assert all(parameter.grad is None for parameter in model.parameters())
    if wrapper == "FSDP2":
        with pytest.raises(RuntimeError, match="only through"):
            for index in redux.distributed.accumulate(model, 12):
                model.layers[0].weight.to_local().square().sum().backward()
                model(index).backward()
    with pytest.raises(KeyError if last else RuntimeError):
        for index in redux.distributed.accumulate(model, 12):
            loss = model(index)
            if last:
                raise KeyError
            loss.backward()
    if wrapper != "FSDP2" or hasattr(model, "reset_iter_state"):  # Older torches cannot recover from that.
        check_sums(wrapper, device, torch.float32, 12, model)
    if wrapper != "FSDP2":
        with pytest.raises(KeyError if last else RuntimeError):
            loop = redux.distributed.accumulate(model, 12)
            for index in loop:
                model(index).backward()
                if last:
                    raise KeyError
        check_sums(wrapper, device, torch.float32, 12, model)
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="number of microbatches"):
            redux.distributed.accumulate(model, 24 if last else 12)
        with pytest.raises(
            (RuntimeError, ValueError), match="multiple" if wrapper == "FSDP2" else "on the model"
        ):
            redux.distributed.accumulate(model if wrapper == "FSDP2" or last else nn.Linear(2, 2), 13)


def check_ddp_after_a_forward_alone(device):
    for count in (6, 1):
        model = wrapped(awkward_model(device), "DDP", device)
        model(0)
        check_sums("DDP", device, torch.float32, count, model)


def check_wider_gradients(device):
    model = nn.ParameterList([torch.ones(3, dtype=torch.bfloat16, device=device)])
    model[0].grad_dtype = torch.float32
    for index in redux.distributed.accumulate(model, 2):
        (model[0] * 1024**index).sum().backward()
    assert model[0].grad.tolist() == [1025] * 3


def check_unknown_wrappers(device):
    ddp = nn.parallel.DistributedDataParallel
    delayed, inner = nn.Linear(2, 2).to(device), awkward_model(device)
    delay = {
        "delay_all_reduce_named_params": [("bias", delayed.bias)],
        "param_to_hook_all_reduce": delayed.weight,
    }
    first_version = FullyShardedDataParallel(nn.Linear(2, 2), device_id=delayed.weight.device)
    for name, model in [
        ("FullyShardedDataParallel", first_version),
        ("FullyShardedDataParallel", first_version.module),
        ("delay_all_reduce_named_params", ddp(delayed, **delay)),
        ("static_graph", ddp(awkward_model(device), static_graph=True)),
        ("composable", replicate(awkward_model(device))),
    ]:
        with pytest.raises(ValueError, match=name):
            redux.distributed.accumulate(model, 12)
    outer = ddp(inner)
    with pytest.raises(ValueError, match="outside `model`"):
        for index in redux.distributed.accumulate(inner, 12):
            outer(index).backward()


def check_unusual_parameters(device):
    """Only the last microbatch, and so only one rank, unfreezes the one or reaches the other."""
    model = nn.ModuleList([nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1).requires_grad_(False)]).to(device)
    for index in redux.distributed.accumulate(model, 3):
        model[1].requires_grad_(index == 2)
        model[1](model[0](torch.tensor([2 * index, 0], device=device))).sum().backward()
    assert model[1].bias.grad.tolist() == [2]
    assert model[0].weight.grad.coalesce().indices().tolist() == [[0, 2, 4]]
    assert_same_bits(model[0].weight.grad._values()[0], 4 * model[1].weight.detach()[0])
    model, outside = awkward_model(device), nn.Parameter(torch.ones((), device=device))
    with pytest.raises(RuntimeError, match="no parameter of `model`"):
        for index in redux.distributed.accumulate(model, 12):
            (model(index) * (outside if index == 11 else 1)).backward()


def check_a_failure_beside_the_loops_own_collective(device):
    """The others wait in their all-reduce. The last rank can only end that if its error has reached it."""
    last, model = dist.get_rank() == dist.get_world_size() - 1, awkward_model(device)
    total = torch.ones(1, dtype=torch.int64, device=device)  # `strict` would refuse torch's sum of floats.
    with pytest.raises(KeyError if last else RuntimeError, match="on purpose" if last else "left the loop"):
        try:
            for index in redux.distributed.accumulate(model, dist.get_world_size()):
                model(index).backward()
                if last:
                    raise KeyError("on purpose")
                dist.all_reduce(total)
        except KeyError:
            dist.all_reduce(total)
            raise
    assert total.item() == dist.get_world_size()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)]), nn.Linear(7, 2)

    def forward(self, detach=False, twice=False):
        x = self.layers[0](self.head.weight.new_ones(7))
        x = x.detach() if detach else x
        for _ in range(2 if twice else 0):
            x = torch.utils.checkpoint.checkpoint(self.layers[1], x, use_reentrant=True)
        return self.head(x if twice else self.layers[1](x)).sum()


def check_fsdp_special_cases(device):
    def run(model, forward):
        for index in redux.distributed.accumulate(model, 12):
            model(**forward(index)).backward()
        return torch.cat([gathered(parameter.grad).flatten() for parameter in model.parameters()])

    with pytest.raises(RuntimeError, match="missed a gradient"):
        run(wrapped(Pair().to(device), "FSDP2", device), lambda _: {"twice": True})
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="ranks disagree"):
            run(wrapped(Pair().to(device), "FSDP2", device), lambda index: {"detach": index % 2})
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = wrapped(Pair().to(device), "FSDP2", device, mp_policy=policy)
    expected = run(model, lambda _: {"twice": False})
    model.set_requires_gradient_sync(False)
    model(False).backward()  # On CUDA, the FSDP2 of torch 2.11 fails with no argument.
    model.set_requires_gradient_sync(True)
    assert_same_bits(run(model, lambda _: {"twice": False}), expected)


def train(wrapper, device, steps, load=None, save=None):
    """Trains a small Llama, and returns all its weights in one flat tensor."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **sizes)).to(device)
    model, data = wrapped(llama, wrapper, device), torch.randint(101, (5, 12, 2, 9)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=True)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        checkpoint.load(state, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in steps:
        for index in redux.distributed.accumulate(model, microbatches=12):
            model(data[step, index], labels=data[step, index]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    if save:
        checkpoint.save(
            dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
            checkpoint_id=save,
        )
    return torch.cat([gathered(parameter).detach().cpu().flatten() for parameter in model.parameters()])


def main():
    redux.set_invariant(True, strict=True)
    expected, saved = train("plain", sys.argv[2], range(5)), Path(sys.argv[3]).parents[1] / "saved"
    device, count = start(), dist.get_world_size()
    for wrapper in ("plain", "DDP", "FSDP2"):
        for dtype, microbatches in ((torch.float32, 12), (torch.bfloat16, 7), (torch.float64, 2)):
            check_sums(wrapper, device, dtype, microbatches * (count if wrapper == "FSDP2" else 1))
        check_failures(wrapper, device)
        assert_same_bits(train(wrapper, device, range(5)), expected, wrapper)
    check_ddp_after_a_forward_alone(device)
    check_wider_gradients(device)
    check_sums("replicate_with_fsdp", device, torch.float32, 3 * count)
    check_unknown_wrappers(device)
    check_unusual_parameters(device)
    check_a_failure_beside_the_loops_own_collective(device)
    check_fsdp_special_cases(device)
    if count == 4:
        train("FSDP2", device, range(2), save=saved)
    elif count == 3:
        assert_same_bits(train("FSDP2", device, range(2, 5), load=saved), expected, "resumed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
