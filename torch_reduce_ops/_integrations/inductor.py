"""Lets Inductor fuse our float sums and products with the operators around them, on a GPU.

A *row* is the elements that are reduced to one result. Our fixed order (docs/order.md) adds a row of up to
8192 elements, one *chunk*, as a binary tree of neighbouring pairs. A call is fused only if its rows are that
short. Its lowering adds a reduction of a type of our own to Inductor's graph. We make Inductor's Triton
kernel hold each row whole in registers (a persistent reduction), and write out the tree level by level. Any
other call stays an opaque operator, which gives the same bits.

A *recipe* is a reduction's arithmetic: *lift* each element (square it, say), *combine* pairs, and *finish*
the total. It is *ordered* if its bits depend on the order of combining.

All this rests on Inductor's internals, so the module is imported only under the versions of torch on which
its tests have passed.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.codegen.triton import TritonKernel, TritonOverrides
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import ModularIndexing

from torch_reduce_ops._core.dims import kept_shape
from torch_reduce_ops._core.dtypes import HALVES, dtype_name, widens
from torch_reduce_ops._core.geometry import next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK, Combine, Finish, Lift, Recipe
from torch_reduce_ops._core.torch_private.compiler import guard_compiled_code, is_aot_compiling
from torch_reduce_ops._operators.reduce.shapes import reduced_dims
from torch_reduce_ops._operators.reductions import REDUCTIONS, Options, recipe_for
from torch_reduce_ops._runtime.preference import names_a_backend
from torch_reduce_ops._runtime.rules import OPERATORS

DEVICE = "cuda"  # The tests set this to "cpu", and interpret the kernels.

_REDUCTION_TYPE = "redux_tree"
"""The first word of our reductions' type in Inductor's graph.

The recipe and the row's length follow, as in "redux_tree SQUARE ADD SQUARE_ROOT 768".
"""

# Lifts are written as Triton source, since Inductor would fold its own operations on a constant in float64.
_LIFT_SOURCE = {
    Lift.SAME: "{0}",
    Lift.DROP_NAN: "tl.where({0} != {0}, 0.0, {0})",
    Lift.ABS: "tl.abs({0})",
}

_LONGEST_STRIDED_ROW = 64
"""The most elements in a fused row that is not contiguous.

A block would have room for too few longer rows to read whole cache lines across them.
"""


def _recipe_if_fusable(name: str, input: Any, options: Options, dims: Sequence[int]) -> Recipe | None:
    """Returns the recipe of a call over `dims`, or None if the call must stay an opaque operator."""
    source, sizes = input.get_dtype(), input.get_size()
    uses_triton = input.get_device().type == DEVICE and getattr(config, f"{DEVICE}_backend") == "triton"
    if not uses_triton or config.triton.tile_reductions or names_a_backend() or is_aot_compiling():
        return None
    if not widens(source, options.dtype or source) or not dims or 0 in sizes:
        return None
    length = math.prod(sizes[dim] for dim in dims)
    if not getattr(length, "is_number", True) or not 1 < length <= CHUNK:  # A dynamic size is not a number.
        return None
    strides = V.graph.current_node.all_input_nodes[0].meta["val"].stride()
    row_stride = strides[max(dim for dim in dims if sizes[dim] != 1)]
    if length > _LONGEST_STRIDED_ROW and not (isinstance(row_stride, int) and row_stride <= 1):
        return None
    recipe = recipe_for(REDUCTIONS[name].steps(options.ord), source, options.dtype or source, int(length))
    return recipe if recipe.ordered else None


def _lower(name: str, lower_as_opaque: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns Inductor's IR for a call of the named reduction."""
    options, sizes = Options.of(OPERATORS[name].bind(input, *args, **kwargs)), input.get_size()
    dims = reduced_dims(REDUCTIONS[name], len(sizes), options.dim)
    recipe = _recipe_if_fusable(name, input, options, dims)
    if recipe is None:
        return lower_as_opaque(input, *args, **kwargs)
    load_input, device = input.make_loader(), input.get_device()
    kept_dims = [dim for dim in range(len(sizes)) if dim not in dims]
    length = math.prod(sizes[dim] for dim in dims)

    def load_element(kept_index: Sequence[Any], reduction_index: Sequence[Any]) -> Any:
        # The row is one flat loop, since Inductor would reorder several loops by their strides. So the
        # position is split up here: over reduced sizes (3, 4), position 7 is index (1, 3).
        (position,) = reduction_index
        index, divisor = dict(zip(kept_dims, kept_index, strict=True)), 1
        for dim in reversed(dims):
            index[dim] = position if sizes[dim] == length else ModularIndexing(position, divisor, sizes[dim])
            divisor *= sizes[dim]
        return load_input([index[dim] for dim in range(len(sizes))])

    steps = f"{recipe.lift.name} {recipe.combine.name} {recipe.finish.name}"
    totals = ir.TensorBox.create(
        ir.Reduction(
            device=device,
            dtype=recipe.accumulator,
            src_dtype=recipe.element,
            inner_fn=load_element,
            ranges=[sizes[dim] for dim in kept_dims],
            reduction_ranges=[length],
            reduction_type=f"{_REDUCTION_TYPE} {steps} {length}",  # type: ignore[arg-type]
            reduction_hint=ReductionHint.INNER if length > _LONGEST_STRIDED_ROW else ReductionHint.DEFAULT,
        )
    )
    totals.realize()
    load_total = totals.make_loader()

    def load_result(index: Sequence[Any]) -> Any:
        total = load_total([index[dim] for dim in kept_dims] if options.keepdim else index)
        if recipe.result not in HALVES:
            return total
        # Inductor rounds to 16 bits only when it stores, but the opaque operator's result is always rounded.
        return ops.to_dtype(ops.to_dtype(total, recipe.result, use_compute_types=False), torch.float32)

    shape = [sympy.sympify(size) for size in kept_shape(sizes, dims, options.keepdim)]
    return ir.Pointwise.create(device=device, dtype=recipe.result, inner_fn=load_result, ranges=shape)


def _ptx_instruction(name: str, dtype: torch.dtype, *operands: Any) -> str:
    """Returns Triton source for one PTX instruction, such as `add.rn.f32`, on each element.

    With its rounding written out, it is neither approximated nor contracted with a neighbour into an FMA.

    The source ends in `True, 1`, which are `is_pure` and `pack`.
    """
    register_count = len(operands) + 1  # The first is the result.
    registers = ", ".join(f"${number}" for number in range(register_count))
    constraints = ",".join(["d" if dtype == torch.float64 else "f"] * register_count)
    ptx, inputs = f"{name}.rn.f{8 * dtype.itemsize} {registers};", ", ".join(map(str, operands))
    return (
        f'tl.inline_asm_elementwise("{ptx}", "={constraints}", [{inputs}], tl.{dtype_name(dtype)}, True, 1)'
    )


def _write_tree(kernel: Any, dtype: torch.dtype, source: torch.dtype, reduction_type: str, value: Any) -> Any:
    """Writes one of our reductions into Inductor's TritonKernel, and returns the variable with its result.

    `value` is the variable with the block's elements, which have dtype `source`. They are padded to a power
    of two with the identity. Each level of the tree then combines neighbouring pairs, in `dtype`.
    """
    _, lift, combine, finish, length = reduction_type.split()
    instruction, identity = ("add", 0.0) if Combine[combine] is Combine.ADD else ("mul", 1.0)
    kept_block_sizes = kernel.dense_size_list()[:-1]
    *kept_ranges, row_range = kernel.range_trees
    if not kernel.persistent_reduction or kernel.num_reduction_dims != 1 or row_range.numel != int(length):
        raise RuntimeError("torch_reduce_ops: Inductor has split a row whose order is fixed")

    def block_shape(*row_sizes: int) -> str:
        return f"[{', '.join(map(str, (*kept_block_sizes, *row_sizes)))}]"

    def assign(code: str, width: int = 1) -> Any:
        """Adds a line that assigns `code` to a variable, which has `width` elements for each row."""
        return kernel.cse.generate(kernel.compute, code, dtype=dtype, shape=(*kept_block_sizes, str(width)))

    def constant(number: float) -> str:
        return f"tl.full({block_shape(1)}, {number}, tl.{dtype_name(dtype)})"

    combine_pair = kernel.helper_functions.add(
        f"@triton.jit\ndef {{name}}(a, b):\n    return {_ptx_instruction(instruction, dtype, 'a', 'b')}\n",
        base_name=_REDUCTION_TYPE,
    )
    width = next_power_of_two(int(length))
    block = f"tl.broadcast_to({value}, {block_shape(width)})"
    value = assign(f"{block}.to(tl.{dtype_name(source)}).to(tl.{dtype_name(dtype)})", width)
    if Lift[lift] is Lift.SQUARE:
        value = assign(_ptx_instruction("mul", dtype, value, value), width)
    else:
        value = assign(_LIFT_SOURCE[Lift[lift]].format(value), width)
    value = assign(f"tl.where({row_range.name} < {length}, {value}, {constant(identity)})", width)
    while width > 1:
        width //= 2
        pairs = f"tl.reshape({value}, {block_shape(width, 2)})"
        value = assign(f"tl.reduce({pairs}, {len(kept_block_sizes) + 1}, {combine_pair})", width)
    value = assign(f"{combine_pair}({constant(identity)}, {value})")  # This turns a sum of -0.0 into +0.0.
    if Finish[finish] is Finish.DIVIDE_BY_LENGTH:
        value = assign(_ptx_instruction("div", dtype, value, constant(float(length))))
    elif Finish[finish] is Finish.SQUARE_ROOT:
        value = assign(_ptx_instruction("sqrt", dtype, value))
    # Inductor keeps these records for the result of a reduction of its own.
    value.mask_vars.update(f"{kept_range.prefix}mask" for kept_range in kept_ranges)
    kernel.filter_masks(value.mask_vars)
    kernel.outside_loop_vars.add(value)
    return value


def _patch_triton_kernel() -> None:
    """Makes a TritonKernel persistent if it has one of our reductions, and has `_write_tree` write that."""
    kernel_class: Any = TritonKernel
    original_init, original_reduction = kernel_class.__init__, kernel_class.reduction

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        nodes = kwargs["features"].reduction_nodes() if "features" in kwargs else ()
        if any(str(node.node.get_reduction_type()).startswith(_REDUCTION_TYPE) for node in nodes):
            kwargs |= {"override_persistent_reduction": True, "override_cooperative_reduction": False}
        original_init(self, *args, **kwargs)

    def reduction(self: Any, dtype: torch.dtype, source: torch.dtype, reduction_type: str, value: Any) -> Any:
        write = _write_tree if reduction_type.startswith(_REDUCTION_TYPE) else original_reduction
        return write(self, dtype, source, reduction_type, value)

    kernel_class.__init__, kernel_class.reduction = init, reduction


def multiplies_in_pairs() -> bool:
    """Returns whether the GPU has float32 instructions that take two elements, as from sm_100 on."""
    return torch.cuda.get_device_capability(V.graph.get_current_device_or_throw())[0] >= 10


def _patch_multiplication() -> None:
    """Keeps Inductor's float32 products from being paired where it must round as eager code does.

    The ptxas of Triton 3.6 fuses a paired product with a paired sum, even where it is told not to. Which
    elements are paired depends on the kernel's shape. So under `invariant`, for example, each product is
    written as an instruction that cannot be paired.
    """
    overrides: Any = TritonOverrides
    original_mul = overrides.mul

    def mul(a: Any, b: Any) -> Any:
        are_float32 = all(getattr(operand, "dtype", None) == torch.float32 for operand in (a, b))
        must_round = are_float32 and config.emulate_precision_casts
        if must_round and V.graph.get_current_device_or_throw().type == DEVICE and multiplies_in_pairs():
            return _ptx_instruction("mul", torch.float32, a, b)
        return original_mul(a, b)

    overrides.mul = staticmethod(mul)


class _CacheKey(CustomGraphModulePass):
    """A pass that never runs, and only adds this file and the choice of backend to Inductor's cache keys.

    Those keys know nothing of lowerings, but they hash the `uuid` of each device's custom pass.
    """

    _source_hash = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def __call__(self, graph: Any) -> None:
        """Does nothing. The pass is registered under a name that no device has."""

    def uuid(self) -> Any:
        return self._source_hash, names_a_backend()


def fuse() -> None:
    """Installs the lowerings and the patches. It is called once, after Inductor has been imported."""
    custom_backend_passes[_REDUCTION_TYPE] = _CacheKey()
    _patch_triton_kernel()
    _patch_multiplication()
    for name, reduction in REDUCTIONS.items():
        if reduction.combine in (Combine.ADD, Combine.MULTIPLY):
            operator = OPERATORS[name].overloads.default
            lowerings[operator] = partial(_lower, name, fallback_handler(operator, add_to_fallback_set=False))
    # A fused call runs on no backend of ours, so it must be compiled again once the user names one.
    guard_compiled_code(names_a_backend, "a backend of torch_reduce_ops was named, or no longer is")
