"""Lets Inductor fuse an ordered reduction of one chunk with its neighbours, on a GPU.

The row is held in registers (a persistent reduction), and its tree is written out level by level. Any
other call stays an opaque operator, which has the same bits. All this rests on Inductor's internals, so
the module is imported only under the versions of torch that its test has passed on.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.codegen.triton import TritonKernel, TritonOverrides
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import ModularIndexing

from torch_reduce_ops._core.dtypes import HALVES, dtype_name, widens
from torch_reduce_ops._core.geometry import next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK, Combine, Finish, Lift, Recipe
from torch_reduce_ops._core.torch_private.compiler import compiling_a_package, guard_compiled_code
from torch_reduce_ops._operators.reduce.shapes import reduced_dims
from torch_reduce_ops._operators.reductions import REDUCTIONS, Options, recipe_for
from torch_reduce_ops._runtime.preference import names_a_backend
from torch_reduce_ops._runtime.registration import OPERATORS

DEVICE = "cuda"

_TREE = "redux_tree"
"""Starts the type of our reductions in Inductor's graph. The three steps and the length follow."""

# Written out as text, since Inductor would fold a constant's in float64.
_LIFTS = {
    Lift.SAME: "{0}",
    Lift.DROP_NAN: "tl.where({0} != {0}, 0.0, {0})",
    Lift.ABS: "tl.abs({0})",
}

_LONGEST_COLUMN = 64
"""A block that holds a longer one has room for too few neighbours to read whole cache lines."""


def _fused_recipe(name: str, input: Any, options: Options) -> Recipe | None:
    reduction, source, sizes = REDUCTIONS[name], input.get_dtype(), input.get_size()
    in_triton = input.get_device().type == DEVICE and getattr(config, f"{DEVICE}_backend") == "triton"
    if not in_triton or config.triton.tile_reductions or names_a_backend() or compiling_a_package():
        return None
    dims = reduced_dims(reduction, len(sizes), options.dim)
    length = math.prod(sizes[dim] for dim in dims)
    if not widens(source, options.dtype or source) or not dims or 0 in sizes:
        return None
    if not getattr(length, "is_number", True) or not 1 < length <= CHUNK:
        return None
    strides = V.graph.current_node.all_input_nodes[0].meta["val"].stride()
    fastest = strides[max(dim for dim in dims if sizes[dim] != 1)]
    if length > _LONGEST_COLUMN and not (isinstance(fastest, int) and fastest <= 1):
        return None
    recipe = recipe_for(reduction.steps(options.ord), source, options.dtype or source, int(length))
    return recipe if recipe.ordered else None


def _lower(name: str, opaque: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    options = Options.of(OPERATORS[name].bind(input, *args, **kwargs))
    recipe = _fused_recipe(name, input, options)
    if recipe is None:
        return opaque(input, *args, **kwargs)
    sizes, load, device = input.get_size(), input.make_loader(), input.get_device()
    dims = reduced_dims(REDUCTIONS[name], len(sizes), options.dim)
    kept = [dim for dim in range(len(sizes)) if dim not in dims]
    length = math.prod(sizes[dim] for dim in dims)

    def element(row: Sequence[Any], places: Sequence[Any]) -> Any:
        # The row is one flat loop, since Inductor would reorder several by their strides.
        index, step = dict(zip(kept, row, strict=True)), 1
        for dim in reversed(dims):
            index[dim] = places[0] if sizes[dim] == length else ModularIndexing(places[0], step, sizes[dim])
            step *= sizes[dim]
        return load([index[dim] for dim in range(len(sizes))])

    totals = ir.TensorBox.create(
        ir.Reduction(
            device=device,
            dtype=recipe.accumulator,
            src_dtype=recipe.element,
            inner_fn=element,
            ranges=[sizes[dim] for dim in kept],
            reduction_ranges=[length],
            reduction_type=f"{_TREE} {recipe.lift.name} {recipe.combine.name} {recipe.finish.name} {length}",  # type: ignore[arg-type]
            reduction_hint=ReductionHint.INNER if length > _LONGEST_COLUMN else ReductionHint.DEFAULT,
        )
    )
    totals.realize()
    load_total = totals.make_loader()

    def result(index: Sequence[Any]) -> Any:
        total = load_total([index[dim] for dim in kept] if options.keepdim else index)
        if recipe.result not in HALVES:
            return total
        # Inductor would keep it in float32 unless it is stored, as the opaque operator's is.
        return ops.to_dtype(ops.to_dtype(total, recipe.result, use_compute_types=False), torch.float32)

    shape = [size if dim in kept else length**0 for dim, size in enumerate(sizes)]
    ranges = shape if options.keepdim else totals.get_size()
    return ir.Pointwise.create(device=device, dtype=recipe.result, inner_fn=result, ranges=ranges)


def _instruction(name: str, dtype: torch.dtype, *operands: Any) -> str:
    """With an explicit rounding, it is neither approximated nor contracted with a neighbour's."""
    places = ", ".join(f"${each}" for each in range(len(operands) + 1))
    registers = ",".join(("d" if dtype == torch.float64 else "f") * (len(operands) + 1))
    text = f"{name}.rn.f{8 * dtype.itemsize} {places};"
    inputs = ", ".join(map(str, operands))
    return f'tl.inline_asm_elementwise("{text}", "={registers}", [{inputs}], tl.{dtype_name(dtype)}, True, 1)'


def _write_tree(kernel: Any, dtype: torch.dtype, source: torch.dtype, steps: str, value: Any) -> Any:
    _, lift, combine, finish, length = steps.split()
    instruction, identity = ("add", 0.0) if Combine[combine] is Combine.ADD else ("mul", 1.0)
    *kept, _ = kernel.dense_size_list()
    *rows, row = kernel.range_trees
    if not kernel.persistent_reduction or kernel.num_reduction_dims != 1 or row.numel != int(length):
        raise RuntimeError("torch_reduce_ops: Inductor has split a row whose order is fixed")

    def sized(*last: int) -> str:
        return f"[{', '.join(map(str, (*kept, *last)))}]"

    def line(code: str, width: int = 1) -> Any:
        return kernel.cse.generate(kernel.compute, code, dtype=dtype, shape=(*kept, str(width)))

    def constant(number: float) -> str:
        return f"tl.full({sized(1)}, {number}, tl.{dtype_name(dtype)})"

    pair = kernel.helper_functions.add(
        f"@triton.jit\ndef {{name}}(a, b):\n    return {_instruction(instruction, dtype, 'a', 'b')}\n",
        base_name=_TREE,
    )
    width = next_power_of_two(int(length))
    value = line(
        f"tl.broadcast_to({value}, {sized(width)}).to(tl.{dtype_name(source)}).to(tl.{dtype_name(dtype)})",
        width,
    )
    is_square = Lift[lift] is Lift.SQUARE
    value = line(
        _instruction("mul", dtype, value, value) if is_square else _LIFTS[Lift[lift]].format(value), width
    )
    value = line(f"tl.where({row.name} < {length}, {value}, {constant(identity)})", width)
    while width := width // 2:
        value = line(f"tl.reduce(tl.reshape({value}, {sized(width, 2)}), {len(kept) + 1}, {pair})", width)
    value = line(f"{pair}({constant(identity)}, {value})")
    if Finish[finish] is Finish.DIVIDE_BY_LENGTH:
        value = line(_instruction("div", dtype, value, constant(float(length))))
    elif Finish[finish] is Finish.SQUARE_ROOT:
        value = line(_instruction("sqrt", dtype, value))
    value.mask_vars.update(f"{each.prefix}mask" for each in rows)
    kernel.filter_masks(value.mask_vars)
    kernel.outside_loop_vars.add(value)
    return value


def _teach_the_kernels() -> None:
    kernels: Any = TritonKernel
    construct, reduce = kernels.__init__, kernels.reduction

    def construct_persistent(self: Any, *args: Any, **kwargs: Any) -> None:
        nodes = kwargs["features"].reduction_nodes() if "features" in kwargs else ()
        if any(str(each.node.get_reduction_type()).startswith(_TREE) for each in nodes):
            kwargs |= {"override_persistent_reduction": True, "override_cooperative_reduction": False}
        construct(self, *args, **kwargs)

    def reduction(self: Any, dtype: torch.dtype, source: torch.dtype, kind: str, value: Any) -> Any:
        if kind.startswith(_TREE):
            return _write_tree(self, dtype, source, kind, value)
        return reduce(self, dtype, source, kind, value)

    kernels.__init__, kernels.reduction = construct_persistent, reduction


def multiplies_in_pairs() -> bool:
    """Whether the GPU has float32 instructions that take two elements, as from sm_100 on."""
    return torch.cuda.get_device_capability(V.graph.get_current_device_or_throw())[0] >= 10


def _keep_products_apart() -> None:
    """The ptxas of Triton 3.6 fuses a paired product with a paired sum, even where it is told not to.

    Which elements are paired depends on the kernel's shape. So where Inductor is to round as eager code
    does, as under `invariant`, each product is an instruction that cannot be paired.
    """
    overrides: Any = TritonOverrides
    multiply = overrides.mul

    def multiply_singly(a: Any, b: Any) -> Any:
        are_floats = all(getattr(each, "dtype", None) == torch.float32 for each in (a, b))
        if (
            are_floats
            and config.emulate_precision_casts
            and V.graph.get_current_device_or_throw().type == DEVICE
        ):
            return _instruction("mul", torch.float32, a, b) if multiplies_in_pairs() else multiply(a, b)
        return multiply(a, b)

    overrides.mul = staticmethod(multiply_singly)


def _register_lowerings() -> None:
    for name, reduction in REDUCTIONS.items():
        if reduction.combine in (Combine.ADD, Combine.MULTIPLY):
            operator = OPERATORS[name].overloads.default
            lowerings[operator] = partial(_lower, name, fallback_handler(operator, add_to_fallback_set=False))


def _keep_apart_on_disk() -> None:
    """Inductor's caches know nothing of a lowering, but hash the identity of each device's custom pass."""
    source = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    class Identity(CustomGraphModulePass):
        def __call__(self, graph: Any) -> None:
            """No device has this pass's name, so it never runs."""

        def uuid(self) -> Any:
            return source, names_a_backend()

    custom_backend_passes[_TREE] = Identity()


def fuse() -> None:
    _keep_apart_on_disk()
    _teach_the_kernels()
    _keep_products_apart()
    _register_lowerings()
    guard_compiled_code(names_a_backend, "a backend of torch_reduce_ops was named, or no longer is")
