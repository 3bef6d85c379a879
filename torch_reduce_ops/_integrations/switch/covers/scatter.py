"""torch's accumulating scatters, from ours.

The values for one place are reduced in the order in which they are given. What the place held is combined
with their total, and the result is rounded once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS
from torch_reduce_ops._core.torch_private.compiler import is_compiling_here
from torch_reduce_ops._core.torch_private.eager import share_storage

from ..dispatcher import Function
from .cover import F, Level, covers, redux, steers
from .subscripts import INDEX_DTYPES, Subscripts, are_masks
from .writes import index_put_last, put_last

_ORDERED = {"sum": "sum", "add": "sum", "mean": "mean", "prod": "prod", "multiply": "prod"}

Into = Callable[..., Tensor]
"""`_in_place` or `_on_a_copy`."""


def _in_place(
    target: Tensor,
    index: Tensor,
    values: Tensor,
    dim: int,
    like: str,
    op: str = "sum",
    include_self: bool = True,
    scale: float = 1.0,
) -> Tensor:
    values = values.clone() if share_storage(values, target) else values
    index = index.clone() if share_storage(index, target) else index
    redux._scatter_.default(target, index, values, dim, like, op, include_self, scale)
    return target


def _on_a_copy(
    held: Tensor,
    index: Tensor,
    values: Tensor,
    dim: int,
    like: str,
    op: str = "sum",
    include_self: bool = True,
    scale: float = 1.0,
) -> Tensor:
    arguments = index, values, dim, like, op, include_self, scale
    if is_compiling_here():
        return redux._scatter.default(held, *arguments)  # type: ignore[no-any-return]
    return _in_place(held.clone(memory_format=torch.contiguous_format), *arguments)


def _scatters(
    functional: str, in_place: str, level: Level = Level.KERNEL, **options: Any
) -> Callable[[F], F]:
    """Registers a function that takes an `Into`, and then the operator's parameters."""

    def register(run: F) -> F:
        covers(functional, level, **options)(partial(run, _on_a_copy))
        covers(in_place, **options)(partial(run, _in_place))
        return run

    return register


def _suit(held: Tensor, index: Tensor, values: Tensor) -> bool:
    """Whether the dtypes are ours to take. torch takes integers itself, and refuses the rest."""
    return held.dtype == values.dtype and held.dtype in FLOATS and index.dtype in INDEX_DTYPES


@_scatters("index_add", "index_add_")
def _index_add(into: Into, held: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any = 1) -> Any:
    if not _suit(held, index, values) or isinstance(alpha, complex):
        return NotImplemented
    return into(held, index, values, dim, "index_add", scale=float(alpha))


def _with_positive_zeros(
    torchs: Function, held: Tensor, dim: int, index: Tensor, values: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """For a maximum or a minimum. Of +0.0 and -0.0, a GPU's atomics would keep whichever comes first."""
    return torchs(
        held,
        dim,
        index,
        values + 0.0 if values.is_cuda and values.dtype in FLOATS else values,
        *args,
        **kwargs,
    )


def _reduce(
    like: str,
    into: Into,
    held: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Any:
    is_known = reduce in (("prod", "mean") if like == "index_add" else _ORDERED)
    if not (is_known and _suit(held, index, values)) or (like == "scatter" and not index.numel()):
        return NotImplemented
    return into(held, index, values, dim, like, _ORDERED[reduce], include_self)


_scatters("index_reduce", "index_reduce_", around=_with_positive_zeros)(partial(_reduce, "index_add"))
_scatters("scatter_reduce.two", "scatter_reduce_.two", around=_with_positive_zeros)(
    partial(_reduce, "scatter")
)
_scatters("scatter_add scatter.reduce", "scatter_add_ scatter_.reduce")(partial(_reduce, "scatter"))


@steers("scatter_reduce.two index_reduce", Level.AUTOGRAD)
def _with_a_wide_count(
    torchs: Function, held: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, **kwargs: Any
) -> Any:
    """The gradient of torch's mean counts the values in their own dtype, and float16 cannot count far."""
    wants_gradient = torch.is_grad_enabled() and (held.requires_grad or values.requires_grad)
    if (
        not (wants_gradient and reduce == "mean" and held.dtype == values.dtype == torch.float16)
        or "out" in kwargs
    ):
        return torchs(held, dim, index, values, reduce, **kwargs)
    wide = held.float()
    result = torchs(wide, dim, index, values.float(), reduce, **kwargs)
    return held.copy_(result) if result is wide else result.half()


def _through_a_view(into: Into, held: Tensor, moved: Tensor, flat: Tensor, *arguments: Any) -> Tensor:
    """Scatters into `flat`, which is `moved` with some dims merged. The result has the shape of `moved`."""
    result = into(flat, *arguments).view(moved.shape)
    return moved.copy_(result) if into is _in_place and not share_storage(flat, held) else result


def _add_at_masks(into: Into, held: Tensor, masks: Sequence[Any], values: Tensor) -> Tensor:
    found = torch.ops.aten.index.Tensor(held, masks)
    put = torch.ops.aten.index_put_ if into is _in_place else torch.ops.aten.index_put
    return put.default(held, masks, found - (0 - values.expand(found.shape)))  # type: ignore[no-any-return]


def _dims_taken(index: Tensor | None) -> int:
    return index.dim() if index is not None and index.dtype in (torch.bool, torch.uint8) else 1


def _as_complex(into: Into, held: Tensor, pairs: Any) -> Any:
    """The result of a scatter into `held`, from that of one into its real and imaginary parts."""
    if pairs is NotImplemented:
        return pairs
    return held if into is _in_place else torch.view_as_complex(pairs.contiguous())


@_scatters(
    "index_put _unsafe_index_put",
    "_index_put_impl_",
    Level.TRACED,
    around=index_put_last,
    takes_integers=True,
    takes_complex=True,
)
def _index_put(
    into: Into, held: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    if not accumulate or values.dtype != held.dtype or not held.numel():
        return NotImplemented
    if held.is_complex() and sum(map(_dims_taken, indices)) <= held.dim():
        return _as_complex(
            into, held, _index_put(into, torch.view_as_real(held), indices, torch.view_as_real(values), True)
        )
    if held.dtype not in FLOATS:
        return NotImplemented
    if values.device != held.device and values.dim() == 0:
        values = values.to(held.device)
    if are_masks(indices):
        return _add_at_masks(into, held, indices, values)
    if not (found := Subscripts.of(held, indices)):
        return NotImplemented
    arguments = found.flat_index(), found.flat_values(values), found.dim, "index_put"
    if len(found.by_dim) == 1:
        return into(held, *arguments)
    # The flat index hides an index that is out of range. This raises for one, and reads nothing of `held`.
    dims = list(found.by_dim)
    torch.ops.aten.index.Tensor(
        held.new_empty(()).expand([held.shape[dim] for dim in dims]), list(found.by_dim.values())
    )
    together = list(range(found.dim, found.dim + len(dims)))
    moved = held.movedim(dims, together)
    result = _through_a_view(into, held, moved, moved.flatten(together[0], together[-1]), *arguments)
    return held if into is _in_place else result.movedim(together, dims)


@_scatters("put", "put_", Level.TRACED, around=put_last, takes_integers=True, takes_complex=True)
def _put(into: Into, held: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Any:
    if accumulate and held.is_complex() and values.dtype == held.dtype:
        parts = (
            _put(into, held.real, index, values.real, True),
            _put(into, held.imag, index, values.imag, True),
        )
        return _as_complex(
            into, held, NotImplemented if parts[0] is NotImplemented else torch.stack(parts, -1)
        )
    if not (
        accumulate
        and _suit(held, index, values)
        and index.dtype == torch.int64
        and index.numel() == values.numel()
    ):
        return NotImplemented
    result = _through_a_view(
        into, held, held, held.flatten(), index.flatten(), values.flatten(), 0, "index_put"
    )
    return held if into is _in_place else result


@covers("embedding_dense_backward")
def _embedding_backward(grad: Tensor, index: Tensor, size: int, padding: int, by_frequency: bool) -> Any:
    rows, op = grad.reshape(index.numel(), grad.shape[-1]), "mean" if by_frequency else "sum"
    if is_compiling_here():  # The zeros need not exist before they are copied.
        zeros = rows.new_zeros(()).expand(size, rows.shape[1])
        result = _on_a_copy(zeros, index.flatten(), rows, 0, "index_add", op, False)
        return result if padding < 0 else result.select_scatter(zeros[0], 0, padding)
    result = _in_place(rows.new_zeros(size, rows.shape[1]), index.flatten(), rows, 0, "index_add", op, False)
    if padding >= 0:
        result[padding] = 0
    return result
