"""Keeps `accumulate`'s sum of sparse gradients sparse, which optimizers such as SparseAdam need."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._operators.groups.functions import group_reduce


class SparseRows:
    """Makes gradients dense for summing, and remembers which rows the sparse ones had.

    A row is one index into a gradient's sparse dims. The sum's nonzeros would not tell which rows to keep,
    since SparseAdam also steps a row whose sum is zero.
    """

    def __init__(self) -> None:
        self._row_masks: dict[nn.Parameter, Tensor] = {}
        self._had_dense_gradient: set[nn.Parameter] = set()

    def to_dense(self, parameter: nn.Parameter, grad: Tensor) -> Tensor:
        """Returns a microbatch's gradient as a dense tensor. Repeated rows are summed reproducibly."""
        if not grad.is_sparse:
            self._had_dense_gradient.add(parameter)
            return grad.to_dense()
        row_mask, indices = self._row_mask(parameter, grad.sparse_dim()), grad._indices()
        flat_rows = torch.zeros_like(indices[0])
        for size, index in zip(row_mask.shape, indices, strict=True):
            flat_rows = flat_rows * size + index
        row_mask.view(-1).index_fill_(0, flat_rows, True)
        return group_reduce("sum", grad._values(), flat_rows, row_mask.numel()).view(grad.shape)

    def restore_sparsity(self, sums: dict[Any, Tensor], ranks: CollectiveCall | None) -> dict[Any, Tensor]:
        """Returns the sums by parameter. As in torch, a sum is sparse if all its terms on all ranks were."""
        is_dense = [parameter in self._had_dense_gradient for parameter in sums]
        if ranks:
            is_dense = ranks.any_of(is_dense)
        for parameter in compress(sums, [not flag for flag in is_dense]):
            if ranks:
                # A rank that got no gradient for it must learn how many of its dims are sparse.
                sparse_dims = self._row_masks[parameter].dim() if parameter in self._row_masks else 0
                own_mask = self._row_mask(parameter, max(ranks.gather_numbers(sparse_dims)))
                self._row_masks[parameter] = ranks.gather(own_mask[None], [1] * ranks.count).any(0)
            indices, total = self._row_masks[parameter].nonzero().T, sums[parameter]
            sums[parameter] = torch.sparse_coo_tensor(
                indices, total[tuple(indices)], total.shape, is_coalesced=True, check_invariants=False
            )
        return sums

    def _row_mask(self, parameter: nn.Parameter, sparse_dims: int) -> Tensor:
        """Returns a flag for each of the parameter's rows, which is set once a gradient has had that row."""
        if parameter not in self._row_masks:
            self._row_masks[parameter] = parameter.new_zeros(parameter.shape[:sparse_dims], dtype=torch.bool)
        return self._row_masks[parameter]
