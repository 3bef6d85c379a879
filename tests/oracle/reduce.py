import math
from functools import partial

import numpy as np
import torch

from .common import fixed_order, to_numpy, to_torch

BITWISE = {
    "bitwise_or_reduce": np.bitwise_or,
    "bitwise_and_reduce": np.bitwise_and,
    "bitwise_xor_reduce": np.bitwise_xor,
}


def extreme(rows, greatest):
    values = rows.max(axis=1) if greatest else rows.min(axis=1)
    if rows.dtype.kind == "f":
        preferred_zero = ((rows == 0) & (np.signbit(rows) != greatest)).any(axis=1)
        values = np.where(values == 0, np.where(preferred_zero == greatest, 0.0, -0.0), values)
    return values


def arithmetic(op, rows, dtype, ord):
    if not dtype.is_floating_point:
        if dtype == torch.bool:
            return rows.all(axis=1) if op == "prod" else rows.any(axis=1)
        return rows.prod(axis=1, dtype=np.int64) if op == "prod" else rows.sum(axis=1, dtype=np.int64)
    rows = rows.astype(np.float64 if dtype == torch.float64 else np.float32)
    if op == "prod":
        return fixed_order(rows, np.multiply, 1)
    if op == "mean":
        return fixed_order(rows, np.add, 0) / rows.dtype.type(rows.shape[1])
    if op != "vector_norm":
        return fixed_order(rows, np.add, 0)
    if ord == math.inf:
        return np.abs(rows).max(axis=1)
    if ord == 1 or rows.shape[1] == 1:
        return fixed_order(np.abs(rows), np.add, 0)
    return np.sqrt(fixed_order(rows * rows, np.add, 0))


@np.errstate(all="ignore")
def reduce(op, tensor, dim=None, keepdim=False, dtype=None, ord=2):
    dims = [dim] if isinstance(dim, int) else dim
    if dims is None or (not dims and op not in ("any", "all")):
        dims = range(tensor.dim())
    dims = sorted(each % tensor.dim() for each in dims) if tensor.dim() else []
    kept = [each for each in range(tensor.dim()) if each not in dims]
    sizes = [math.prod(tensor.shape[each] for each in group) for group in (kept, dims)]
    rows = to_numpy(tensor).transpose(kept + dims).reshape(sizes)
    if op == "nansum":
        rows = np.where(rows == rows, rows, rows.dtype.type(0))
    if dtype is not None:
        rows = to_numpy(to_torch(rows, dtype))

    result_dtype = dtype or tensor.dtype
    if op in BITWISE:
        values = BITWISE[op].reduce(rows, axis=1)
    elif op in ("amax", "amin"):
        values = extreme(rows, op == "amax")
    elif op in ("any", "all"):
        values = getattr(rows != 0, op)(axis=1)
        result_dtype = torch.uint8 if tensor.dtype == torch.uint8 else torch.bool
    elif op in ("argmax", "argmin"):
        values, result_dtype = getattr(rows, op)(axis=1), torch.int64
    else:
        result_dtype = result_dtype if dtype or result_dtype.is_floating_point else torch.int64
        values = arithmetic(op, rows, result_dtype, ord)
    shape = [1 if each in dims else n for each, n in enumerate(tensor.shape) if keepdim or each in kept]
    return to_torch(values, result_dtype).reshape(shape)


OPS = [
    *BITWISE,
    "amax",
    "amin",
    "any",
    "all",
    "sum",
    "nansum",
    "prod",
    "mean",
    "vector_norm",
    "argmax",
    "argmin",
]
EXPECTED = {op: partial(reduce, op) for op in OPS}
