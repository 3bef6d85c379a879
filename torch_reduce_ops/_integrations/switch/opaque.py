"""Operators of torch whose eager kernels call `sum`, `mean`, `prod` or a norm.

In eager code those inner calls follow the override. A compiler would replace such an operator by its
parts, and sum them in an order of its own. So it is handed an opaque twin, which runs the eager kernel.
"""

from __future__ import annotations

from functools import cache

import torch

from torch_reduce_ops._core.torch_private.eager import define_twin
from torch_reduce_ops._core.torch_private.lookup import OpOverload

CALLERS_OF_SUMS = """
    _euclidean_dist.default dist.default logsumexp.default mvlgamma.default renorm.default
    norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype convolution_backward.default
"""

LOSSES = """
    binary_cross_entropy.default binary_cross_entropy_with_logits.default huber_loss.default mse_loss.default
    smooth_l1_loss.default soft_margin_loss.default
"""
"""These call one unless their `reduction` is none."""

_LIBRARY = torch.library.Library("redux_opaque", "FRAGMENT")


@cache
def opaque_twin(operator: OpOverload) -> OpOverload:
    name = define_twin(_LIBRARY, operator)
    _LIBRARY.impl(name, operator, "CompositeExplicitAutograd")
    torch.library.register_fake(f"redux_opaque::{name}", operator, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.redux_opaque, packet), overload or "default")  # type: ignore[no-any-return]
