"""Private operators with the parameters of torch's `mm`, `addmm` and their kin, for `invariant` to call.

Unlike `matmul` they take fixed ranks, and broadcast only the bias. They have no derivatives of their own.
They replace torch's kernels below autograd, so torch's derivative formulas still apply, and the products in
those formulas reach these operators too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

from typing_extensions import NamedTuple

from torch_reduce_ops._core.operand import Operand, same_shape
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import TensorT

from .plan import plan_product
from .rules import ProductOperator


class TorchFormCall(NamedTuple, Generic[TensorT]):
    """A call of any of these operators. torch names the tensors differently in each, so most are None."""

    input: TensorT
    mat1: TensorT | None = None
    mat2: TensorT | None = None
    batch1: TensorT | None = None
    batch2: TensorT | None = None
    mat: TensorT | None = None
    vec: TensorT | None = None
    tensor: TensorT | None = None
    beta: float = 1.0
    alpha: float = 1.0


class TorchForm(ProductOperator[TorchFormCall[Any]]):
    """One of these operators. `left` and `right` are torch's names for its factors, and `ranks` their ranks.

    If torch's `self` is not a factor, it is a bias, and comes after the factors as in `linear`. The result is
    then `product * alpha + bias * beta`, rounded to its dtype only at the end. A call names `self` as
    `input`.
    """

    call_type = TorchFormCall

    def __init__(self, name: str, ranks: tuple[int, int], left: str, right: str, tf32: bool) -> None:
        self.torch_name, self.name, self.ranks = name, f"_{name}", ranks
        super().__init__(tf32)
        self.parameters = f"Tensor {left}, Tensor {right}"
        if left == "self":
            self.factor_names = "input", right
        else:
            self.factor_names, self.bias_name = (left, right), "input"
            self.parameters += ", Tensor self, *, float beta=1, float alpha=1"

    def factors(self, call: TorchFormCall[Operand]) -> tuple[Operand, Operand]:
        left, right = super().factors(call)
        ranks = len(left.shape), len(right.shape)
        if ranks != self.ranks or not same_shape(left.shape[:-2], right.shape[:-2]):
            raise RuntimeError(
                f"{self.torch_name}: expected operands of {self.ranks[0]} and {self.ranks[1]} dims with the "
                f"same batch size, but got shapes {list(left.shape)} and {list(right.shape)}"
            )
        return left, right

    def plan(self, call: TorchFormCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_product(
            planner, *self.factors(call), self.bias(call), results[0], call.alpha, call.beta, self.tf32
        )


for _tf32 in (False, True):
    register(TorchForm("mm", (2, 2), "self", "mat2", _tf32))
    register(TorchForm("bmm", (3, 3), "self", "mat2", _tf32))
    register(TorchForm("mv", (2, 1), "self", "vec", _tf32))
    register(TorchForm("dot", (1, 1), "self", "tensor", _tf32))
    register(TorchForm("addmm", (2, 2), "mat1", "mat2", _tf32))
    register(TorchForm("baddbmm", (3, 3), "batch1", "batch2", _tf32))
    register(TorchForm("addmv", (2, 1), "mat", "vec", _tf32))
