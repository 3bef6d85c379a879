"""Builds an RMSNorm on `redux.mean`, so that a row's output is the same at every batch size."""

import torch

import torch_reduce_ops as redux


class RMSNorm(torch.nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x_float32 = x.float()
        mean_square = redux.mean(x_float32 * x_float32, dim=-1, keepdim=True)
        return self.weight * (x_float32 * torch.rsqrt(mean_square + self.eps)).to(x.dtype)


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        norm, batch = RMSNorm(4096), torch.randn(256, 4096)
    for size in (1, 7, 256):
        assert torch.equal(norm(batch[:size])[0], norm(batch)[0])
        print(f"batch of {size}: the first row has the same bits")
