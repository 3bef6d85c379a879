"""Makes torch.compile run some of torch's eager kernels, where it would generate code with other bits.

The compiler is handed an *opaque copy* of such an operator, such as `redux_opaque::dist` for `aten::dist`.
It knows nothing of the copy, so it can neither decompose nor fuse it. The copy calls torch's operator.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). The covers here act only while a compiler traces.
"""

from __future__ import annotations

from functools import cache

import torch

from torch_reduce_ops._core.dtypes import FLOATS
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import define_like, find_operator
from torch_reduce_ops._runtime.cover_utils import is_dense
from torch_reduce_ops._runtime.covers import TRACED_ONLY, Args, Condition, Cover, Kwargs, add_covers

_LIBRARY = torch.library.Library("redux_opaque", "FRAGMENT")


@cache
def _opaque_copy(operator: OpOverload) -> OpOverload | None:
    """Defines and returns the operator's opaque copy."""
    name = define_like(_LIBRARY, operator)
    _LIBRARY.impl(name, operator, "CompositeExplicitAutograd")
    torch.library.register_fake(f"redux_opaque::{name}", operator, lib=_LIBRARY)
    return find_operator(f"redux_opaque::{name}")


def _use_opaque_copy(cover: Cover, operator: OpOverload) -> Cover:
    return cover._replace(compute=_opaque_copy(operator))


def keep_eager_kernels(overloads: str, condition: Condition, in_override: bool = False) -> None:
    """Registers covers that give a compiler these overloads' opaque copies, if a call meets `condition`."""
    add_covers(overloads, TRACED_ONLY, condition=condition, in_override=in_override, prepare=_use_opaque_copy)


def has_float_input(args: Args, kwargs: Kwargs) -> bool:
    return args[0].dtype in FLOATS and is_dense(args[0])


def _is_reduced_loss(args: Args, kwargs: Kwargs) -> bool:
    # A loss's only int is its `reduction`, and 0 stands for none.
    is_unreduced = any(type(argument) is int and argument == 0 for argument in args)
    return not is_unreduced and has_float_input(args, kwargs)


# The eager kernels of these call `sum`, `mean`, `prod` or a norm, and those inner calls are covered. A
# compiler would replace such an operator by its parts, and sum them in an order of its own.
_CALLERS_OF_SUMS = """
    _euclidean_dist convolution_backward dist logsumexp mvlgamma norm.Scalar norm.ScalarOpt_dim
    norm.ScalarOpt_dim_dtype norm.ScalarOpt_dtype renorm
"""
_ELEMENTWISE_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss
"""
keep_eager_kernels(_CALLERS_OF_SUMS, has_float_input, in_override=True)
keep_eager_kernels(_ELEMENTWISE_LOSSES, _is_reduced_loss, in_override=True)
