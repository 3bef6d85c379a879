"""Reductions and an add with the same bits on every backend, layout and batch size.

Importing the package registers `torch.ops.redux.*`.
"""

from . import distributed
from ._backends import available_backends
from ._explain import explain
from ._functional import (
    add,
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    bitwise_and_reduce,
    bitwise_or_reduce,
    bitwise_xor_reduce,
    mean,
    nansum,
    prod,
    sum,
    vector_norm,
)
from ._override import override_torch
from ._preference import use_backend

__version__ = "0.1.0"

__all__ = [
    "add",
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "available_backends",
    "bitwise_and_reduce",
    "bitwise_or_reduce",
    "bitwise_xor_reduce",
    "distributed",
    "explain",
    "mean",
    "nansum",
    "override_torch",
    "prod",
    "sum",
    "use_backend",
    "vector_norm",
]
