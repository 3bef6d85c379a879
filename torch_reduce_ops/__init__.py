"""Operators with the same bits in any batch and layout, and a switch that sends torch's to them.

Importing the package registers `torch.ops.redux.*`.
"""

import importlib as _importlib
import typing as _typing

from . import distributed
from ._backends import available_backends
from ._integrations import follow_torchs_imports as _follow_torchs_imports
from ._integrations.difference import first_difference
from ._integrations.switch import audit, invariant, is_invariant, override_torch, set_invariant
from ._operators.add.functions import add
from ._operators.attention.functions import scaled_dot_product_attention, varlen_attn
from ._operators.convolution.functions import convolution
from ._operators.groups.functions import group_reduce, segment_reduce
from ._operators.products.functions import linear, matmul
from ._operators.recurrence.functions import gated_delta_rule
from ._operators.reduce.functions import (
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
from ._operators.rows.functions import (
    cross_entropy,
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
    std,
    var,
)
from ._operators.sampling.functions import sample
from ._operators.scan.functions import cumsum
from ._runtime.explain import explain
from ._runtime.preference import use_backend

_follow_torchs_imports()

if _typing.TYPE_CHECKING:
    from . import huggingface as huggingface
else:

    def __getattr__(name: str) -> object:
        """Imports `huggingface` on its first use, since it imports `transformers`."""
        if name != "huggingface":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(".huggingface", __name__)


__version__ = "0.2.0"

__all__ = [
    "add",
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "audit",
    "available_backends",
    "bitwise_and_reduce",
    "bitwise_or_reduce",
    "bitwise_xor_reduce",
    "convolution",
    "cross_entropy",
    "cumsum",
    "distributed",
    "explain",
    "first_difference",
    "gated_delta_rule",
    "group_reduce",
    "invariant",
    "is_invariant",
    "layer_norm",
    "linear",
    "log_softmax",
    "logsumexp",
    "matmul",
    "mean",
    "nansum",
    "override_torch",
    "prod",
    "rms_norm",
    "sample",
    "scaled_dot_product_attention",
    "segment_reduce",
    "set_invariant",
    "softmax",
    "std",
    "sum",
    "use_backend",
    "var",
    "varlen_attn",
    "vector_norm",
]
