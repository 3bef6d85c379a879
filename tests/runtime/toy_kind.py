"""A kind of operator that the package knows nothing of, with only a `reference` kernel.

A program, so that its operator does not stay registered for other tests.
"""

from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torch_reduce_ops as redux
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator

runs = []


class ToyCall(NamedTuple):
    input: torch.Tensor
    scale: float
    other: torch.Tensor | None


def plan_on_reference(scale):
    """This kind's problem is only its scale."""

    def compute(x, y, product, difference):
        runs.append(scale)
        y = torch.ones_like(x) if y is None else y.detach()
        product.copy_(x.detach() * y * scale)
        difference.copy_(x.detach() - y)

    return Program.of_one_step("two steps", compute, "x", "y", "product", "difference")


def or_else(tensor, number):
    return number if tensor is None else tensor


class Toy(Operator):
    name = "toy"
    parameters = "Tensor self, float scale=2.0, Tensor? other=None"
    call_type = ToyCall
    kernels = {"reference": plan_on_reference}  # noqa: RUF012
    result_names = ("product", "difference")
    differentiable = True
    saved_inputs = ("input", "other")

    def results(self, call):
        if call.other is not None and call.other.shape != call.input.shape:
            raise RuntimeError("toy: the shapes differ")
        return [Operand.contiguous(call.input.shape, call.input.dtype, call.input.device)] * 2

    def plan(self, call, results, planner):
        product, difference = results
        planner.solve(call.scale, x=call.input, y=call.other, product=product, difference=difference)

    def backward(self, call, results, grads, needed):
        of_product, of_difference = (or_else(grad, 0 * call.input) for grad in grads)
        scaled = of_product * call.scale
        return {
            "input": scaled * or_else(call.other, 1) + of_difference,
            "other": scaled * call.input - of_difference,
        }

    def jvp(self, call, results, tangents):
        dx, dy = (tangents.get(name, 0 * call.input) for name in ("input", "other"))
        return (dx * or_else(call.other, 1) + dy * call.input) * call.scale, dx - dy


for change in ({"takes_out": True}, {"parameters": "Tensor self, *, Tensor? other=None"}):
    with pytest.raises(ValueError, match="toy"):
        register(type("Refused", (Toy,), change)())
register(Toy())
x, y = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
expected = x * y * 3, x - y


def toy(x, y):
    return torch.ops.redux.toy(x, 3.0, y)


def assert_equal(actual, wanted):
    torch.testing.assert_close(tuple(actual), tuple(wanted), rtol=0, atol=0)


assert_equal(toy(x, y), expected)
assert_equal(torch.ops.redux.toy(x), (x * 2, x - 1))
with pytest.raises(RuntimeError, match="shapes differ"):
    toy(x, y[0])

# Fake kernels, gradients and vmap.
torch.library.opcheck(torch.ops.redux.toy.default, (x, 3.0, y))
assert [each.shape for each in toy(x.to("meta"), y.to("meta"))] == [(3, 4)] * 2
assert torch.autograd.gradcheck(toy, (x, y), check_forward_ad=True)
assert torch.autograd.gradcheck(torch.ops.redux.toy, (x,), check_forward_ad=True)
assert torch.autograd.gradgradcheck(toy, (x, y))
assert_equal(torch.vmap(toy, (1, None))(x, y[:, 0]), toy(x.t(), y[:, 0].expand(4, 3)))

# explain and the override.
runs.clear()
why = redux.explain("toy", x, other=y)
assert (why.backend, why.kernel, why.rejected["cpu"]) == ("reference", "two steps", "has no kernel for toy")
assert not runs
with redux.use_backend("cpu"), pytest.raises(RuntimeError, match="cpu: has no kernel for toy"):
    toy(x, y)
with redux.use_backend("cpu,reference"):
    assert_equal(toy(x, y), expected)
assert len(runs) == 1

compiled = torch.compile(toy, fullgraph=True, dynamic=True)(x, y)
assert_equal(compiled, expected)
torch.testing.assert_close(*(torch.autograd.grad(each, (x, y), (x, y)) for each in (compiled, expected)))

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
sharded = (distribute_tensor(each.detach(), mesh, [Shard(1)]) for each in (x, y))
assert_equal((each.full_tensor() for each in toy(*sharded)), expected)
dist.destroy_process_group()
