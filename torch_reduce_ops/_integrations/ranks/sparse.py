"""Keeps `accumulate`'s sum of sparse gradients sparse, which optimizers such as SparseAdam need."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.exchange import Ranks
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
        """Returns a microbatch's gradient as a dense tensor. Repeated rows are summed in the fixed order."""
        if not grad.is_sparse:
            self._had_dense_gradient.add(parameter)
            return grad.to_dense()
        row_mask, indices = self._row_mask(parameter, grad.sparse_dim()), grad._indices()
        flat_rows = torch.zeros_like(indices[0])
        for size, index in zip(row_mask.shape, indices, strict=True):
            flat_rows = flat_rows * size + index
        row_mask.view(-1).index_fill_(0, flat_rows, True)
        return group_reduce("sum", grad._values(), flat_rows, row_mask.numel()).view(grad.shape)

    def restore_sparsity(
        self, sums: dict[nn.Parameter, Tensor], ranks: Ranks | None
    ) -> dict[nn.Parameter, Tensor]:
        """Returns `sums`, in which a sum is sparse again if all its terms on all ranks were, as in torch."""
        dense_flags = [parameter in self._had_dense_gradient for parameter in sums]
        for parameter, is_dense in zip(
            sums, ranks.any_of(dense_flags) if ranks else dense_flags, strict=True
        ):
            if is_dense:
                continue
            row_mask = self._row_masks.get(parameter)
            if ranks:
                # A rank that got no gradient for it must learn how many of its dims are sparse.
                sparse_dims = max(ranks.gather_numbers(0 if row_mask is None else row_mask.dim()))
                row_mask = ranks.gather(self._row_mask(parameter, sparse_dims)[None], [1] * ranks.count).any(
                    0
                )
            assert row_mask is not None
            indices, total = row_mask.nonzero().T, sums[parameter]
            sums[parameter] = torch.sparse_coo_tensor(
                indices, total[tuple(indices)], total.shape, is_coalesced=True, check_invariants=False
            )
        return sums

    def _row_mask(self, parameter: nn.Parameter, sparse_dims: int) -> Tensor:
        """Returns a flag for each of the parameter's rows, which is set once a gradient has had that row."""
        if parameter not in self._row_masks:
            self._row_masks[parameter] = parameter.new_zeros(parameter.shape[:sparse_dims], dtype=torch.bool)
        return self._row_masks[parameter]
