"""Combines the outputs of a mixture of experts, with the same bits for a token in any batch.

Each token has gone to k experts, and its result is the weighted sum of their outputs.
"""

import torch

import torch_reduce_ops as redux


def combine(outputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Returns the (tokens, hidden) sum of `outputs` (tokens, k, hidden) times `weights` (tokens, k)."""
    return redux.sum(outputs * weights.unsqueeze(-1), dim=1)  # The additions are in float32.


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        outputs = torch.randn(64, 8, 7168, dtype=torch.bfloat16)
        weights = torch.randn(64, 8).softmax(-1).bfloat16()
    assert torch.equal(combine(outputs[5:6], weights[5:6])[0], combine(outputs, weights)[5])
    print("a token has the same bits alone and in a batch")
