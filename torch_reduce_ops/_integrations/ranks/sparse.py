"""Keeps `accumulate`'s sum of sparse gradients sparse, which optimizers such as SparseAdam need."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.exchange import Ranks
from torch_reduce_ops._operators.groups.functions import group_reduce


class SparseRows:
    """Remembers which rows the gradients named. One that sums to zero must stay: SparseAdam steps it."""

    def __init__(self) -> None:
        self._named: dict[nn.Parameter, Tensor] = {}
        self._dense: set[nn.Parameter] = set()

    def dense(self, parameter: nn.Parameter, grad: Tensor) -> Tensor:
        """One microbatch's gradient. Entries for the same row are summed in the fixed order."""
        if not grad.is_sparse:
            self._dense.add(parameter)
            return grad.to_dense()
        rows, indices = self._rows(parameter, grad.sparse_dim()), grad._indices()
        places = torch.zeros_like(indices[0])
        for size, index in zip(rows.shape, indices, strict=True):
            places = places * size + index
        rows.view(-1).index_fill_(0, places, True)
        return group_reduce("sum", grad._values(), places, rows.numel()).view(grad.shape)

    def restored(self, sums: dict[nn.Parameter, Tensor], ranks: Ranks | None) -> dict[nn.Parameter, Tensor]:
        """As in torch, a sum is sparse if all of its terms were."""
        dense = [each in self._dense for each in sums]
        for parameter, is_dense in zip(sums, ranks.any_of(dense) if ranks else dense, strict=True):
            if is_dense:
                continue
            if ranks:
                mine = self._named[parameter].dim() if parameter in self._named else 0
                rows = self._rows(parameter, max(ranks.gather_numbers(mine)))
                self._named[parameter] = ranks.gather(rows[None], [1] * ranks.count).any(0)
            indices, total = self._named[parameter].nonzero().T, sums[parameter]
            sums[parameter] = torch.sparse_coo_tensor(
                indices, total[tuple(indices)], total.shape, is_coalesced=True, check_invariants=False
            )
        return sums

    def _rows(self, parameter: nn.Parameter, dims: int) -> Tensor:
        if parameter not in self._named:
            self._named[parameter] = parameter.new_zeros(parameter.shape[:dims], dtype=torch.bool)
        return self._named[parameter]
