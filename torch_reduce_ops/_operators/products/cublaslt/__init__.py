"""Plans matrix products for the `cublaslt` backend, with an algorithm that has our own kernel's bits.

An *algorithm* is one of cuBLASLt's kernels. Most of those that do not split the shared dim add their products
in our order, but NVIDIA promises nothing. So cuBLASLt only suggests candidates, and check.py admits one after
it has matched the `triton` backend on this GPU. A product with no such algorithm goes to `triton`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache

from torch_reduce_ops._backends import cublaslt
from torch_reduce_ops._backends.cublaslt import ANY_ALGORITHM, Algorithm
from torch_reduce_ops._core.program import Program

from ..problem import Product
from . import check, launch, tuning
from .tuning import is_likely_faster

__all__ = ["is_likely_faster", "plan", "why_not"]


def candidates(product: Product) -> Iterator[Algorithm]:
    """Yields algorithms that do not split the shared dim, the likely fastest first.

    Where cuBLASLt would rather split, and is forbidden to, it suggests kernels that are often very slow. But
    the best tile for a result hardly depends on the depth. So we ask about ever shallower products instead.
    """
    seen = set()
    while product.depth >= check.SHALLOWEST_DEPTH:
        suggestions = cublaslt.suggestions(launch.params_of(product, ANY_ALGORITHM), product.device)
        for algorithm in itertools.islice(suggestions, tuning.SUGGESTIONS_AT_A_DEPTH):
            if algorithm.settings.splits == 1 and algorithm.settings not in seen:
                seen.add(algorithm.settings)
                yield algorithm
        product = product._replace(depth=product.depth // 32 * 16)  # Half of it, in whole vectors.


@lru_cache(maxsize=256)
def _algorithm_for(product: Product) -> Algorithm | None:
    """Returns the first candidate that has our bits. Raises check.Postponed, which is not cached."""
    check.start(product.device)
    tried = itertools.islice(candidates(product), tuning.MOST_CANDIDATES[product.arithmetic])
    return next((algorithm for algorithm in tried if check.has_our_bits(product, algorithm)), None)


def why_not(product: Product) -> str | None:
    """Returns why cuBLASLt cannot compute this product with our bits, or None if it can."""
    product = launch.oriented(product)
    if reason := launch.why_not(product) or check.why_not(product):
        return reason
    try:
        return None if _algorithm_for(product) else "has no algorithm that matches our own kernel's bits"
    except check.Postponed as postponed:
        return f"has no checked algorithm for it, and cannot check one {postponed}"
    except RuntimeError as error:
        return f"failed to list its algorithms ({error})"


def plan(product: Product) -> Program:
    product = launch.oriented(product)
    algorithm = _algorithm_for(product)
    assert algorithm is not None
    return launch.program_of(product, algorithm)
