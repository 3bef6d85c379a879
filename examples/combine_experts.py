"""The top-k combine of a mixture of experts: a sum over a short middle dim."""

import torch

import torch_reduce_ops as redux


def combine(outputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """From (tokens, k, hidden) and (tokens, k) to (tokens, hidden), added in float32."""
    return redux.sum(outputs * weights.unsqueeze(-1), dim=1)


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        outputs = torch.randn(64, 8, 7168, dtype=torch.bfloat16)
        weights = torch.randn(64, 8).softmax(-1).bfloat16()
    assert torch.equal(combine(outputs[5:6], weights[5:6])[0], combine(outputs, weights)[5])
    print("a token has the same bits alone and in a batch")
