"""Private operators with the parameters of torch's `mm`, `addmm` and their kin, for `invariant` to call.

Unlike `matmul` they take fixed ranks, and broadcast only the bias. They have no derivatives: torch's own
stay in effect, and call these in turn.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.operand import Operand, same_shape
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Planner

from .problem import Product, ProductProblem
from .rules import Products


class PlainProduct(Products):
    differentiable = False
    autocast_devices = ()

    def __init__(self, name: str, ranks: tuple[int, int], parameters: str) -> None:
        self.name, self.ranks, self.parameters = f"_{name}", ranks, parameters

    def factors(self, call: Call) -> tuple[Operand, Operand]:
        left, right = self.inputs(call)[:2]
        if (len(left.shape), len(right.shape)) != self.ranks or not same_shape(
            left.shape[:-2], right.shape[:-2]
        ):
            raise RuntimeError(
                f"{self.name[1:]}: expected operands of {self.ranks[0]} and {self.ranks[1]} dims with the "
                f"same batch size, but got shapes {list(left.shape)} and {list(right.shape)}"
            )
        return left, right


class ScaledProduct(PlainProduct):
    """`product * alpha + bias * beta`, rounded to the result's dtype only at the end.

    The bias, which torch calls `self`, comes after the factors, as in `linear`.
    """

    def __init__(self, name: str, ranks: tuple[int, int], left: str, right: str) -> None:
        super().__init__(
            name, ranks, f"Tensor {left}, Tensor {right}, Tensor self, *, float beta=1, float alpha=1"
        )

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        def scaled(product: Product) -> Product:
            """As in torch, a term whose factor is zero is not read, so a NaN in it counts for nothing."""
            return product._replace(
                depth=product.depth if call.alpha else 0,
                bias=product.bias if call.beta else product.bias._replace(place=-1),
                alpha=float(call.alpha),
                beta=float(call.beta or 1),
            )

        def choose_scaled(problem: ProductProblem) -> Kernel:
            return choose(problem._replace(product=scaled(problem.product)))

        return super().plan(call, results, choose_scaled)


register(PlainProduct("mm", (2, 2), "Tensor self, Tensor mat2"))
register(PlainProduct("bmm", (3, 3), "Tensor self, Tensor mat2"))
register(PlainProduct("mv", (2, 1), "Tensor self, Tensor vec"))
register(PlainProduct("dot", (1, 1), "Tensor self, Tensor tensor"))
register(ScaledProduct("addmm", (2, 2), "mat1", "mat2"))
register(ScaledProduct("baddbmm", (3, 3), "batch1", "batch2"))
register(ScaledProduct("addmv", (2, 1), "mat", "vec"))
