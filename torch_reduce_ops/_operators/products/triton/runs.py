"""Plans a product with few results and a long shared dim, whose runs go to programs of their own.

Runs are independent of each other, so this changes no bit. A second launch adds their totals in turn.
"""

from __future__ import annotations

from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, double_bits
from torch_reduce_ops._backends.triton.steps import Scratch, Step
from torch_reduce_ops._backends.triton.tuning import Tile
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

from ..problem import RUN, Product, ProductProblem
from . import general
from .run_kernels import fold_kernel


def as_batch(p: Product) -> Product:
    """A product that takes as long as all the runs do."""
    return p._replace(outer=p.outer * p.runs, depth=RUN)


def tiles_for(problem: ProductProblem, p: Product, gpu: DeviceInfo) -> list[Tile]:
    """The list is empty if there is only one run, or if the totals would outgrow the operands."""
    totals_bytes = p.rows * p.columns * p.runs * widened(p.element).itemsize
    if problem.ragged or p.runs == 1 or totals_bytes > (p.rows + p.columns) * p.depth * p.element.itemsize:
        return []
    return general.tiles_for(problem, as_batch(p), gpu)


def fold_step(p: Product, totals_place: int, gpu: DeviceInfo) -> Step:
    """Makes the result from totals that are laid out as (matrix, run, row, column)."""
    element = Pointer(p.element, p.element.itemsize)
    constants = (
        ("WIDTH", WARP),
        ("LOADS", 1 if p.runs == 1 else tuning.RUN_LOADS),
        ("HAS_BIAS", p.bias.place >= 0),
    )
    variant = Variant(
        fold_kernel, (Pointer(widened(p.element), VECTOR_BYTES), element, element), constants, 1
    )
    sizes = p.result_count, p.inner, p.rows, p.columns, p.runs
    integers = *sizes, *p.bias[1:], *p.out[1:], double_bits(p.alpha), double_bits(p.beta)
    launch = Launch(variant, ceil_div(p.result_count, WARP), integers, gpu.architecture)
    return Step(launch, (totals_place, p.bias.place, p.out.place))


def plan_steps(
    problem: ProductProblem, p: Product, tile: Tile, gpu: DeviceInfo
) -> tuple[list[Step], list[Scratch]]:
    steps, scratch = general.plan_steps(problem, p, tile, gpu, by_run=True)
    return [*steps, fold_step(p, p.out.place + len(scratch), gpu)], scratch
