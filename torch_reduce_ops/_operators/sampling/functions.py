"""The public function `sample`."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_number, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operator)


@public
def sample(logits: Tensor, seeds: Tensor, positions: Tensor, *, temperature: float = 1.0) -> Tensor:
    """Draws one index from each row, with the probabilities `softmax(logits / temperature)`.

    A draw depends only on its row's logits, seed and position. So it is the same in any batch and on any
    device. torch's random generator is not used.

    Args:
        logits: A float tensor of shape `(..., vocabulary)`. An entry of `-inf` is never drawn.
        seeds: An int64 tensor of shape `(...)`. Give each sequence a seed of its own.
        positions: An int64 tensor of shape `(...)`. Give each draw of a sequence a position of its own.
        temperature: The divisor of the logits. With 0, the first of the largest logits is taken.

    Returns:
        An int64 tensor of shape `(...)`.

    Raises:
        RuntimeError: If the shapes do not suit each other, or a row holds NaN, `+inf` or only `-inf`. On a
            GPU, such a row trips a device-side assertion instead.
        ValueError: If the temperature is negative or not finite.

    Example:
        >>> logits, seeds, positions = torch.randn(8, 1000), torch.arange(8), torch.full((8,), 5)
        >>> batch = redux.sample(logits, seeds, positions)
        >>> torch.equal(batch[3:4], redux.sample(logits[3:4], seeds[3:4], positions[3:4]))
        True
    """
    drawn: Tensor = torch.ops.redux.sample.default(
        as_tensor("sample", "logits", logits),
        as_tensor("sample", "seeds", seeds),
        as_tensor("sample", "positions", positions),
        temperature=as_number("sample", "temperature", temperature),
    )
    return drawn
