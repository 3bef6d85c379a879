"""Turns the data loader of one process into a loader of one rank's share of the same microbatches.

Each new loader yields pairs of a `Slot` and the model's inputs. Whatever is random in making a microbatch,
such as an augmentation or a collator's masking, gets a seed that depends only on which microbatch it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from torch_reduce_ops._core.geometry import ceil_div

from .seeds import seed_generators
from .shares import Shares, Slot

_WORKER_OPTIONS = "num_workers", "persistent_workers", "multiprocessing_context", "prefetch_factor"


class _Order(NamedTuple):
    """Tells a worker which microbatch to make."""

    slot: Slot
    examples: Sequence[int]
    identity: tuple[int | str, ...]


class _OwnOrders:
    """The batch sampler of a dataset that has indices. A rank loads only its own microbatches."""

    def __init__(self, whole: DataLoader[Any], shares: Shares, seed: int) -> None:
        self._whole: Any = whole
        self._shares, self._seed, self.epoch = shares, seed, 0

    def __len__(self) -> int:
        return ceil_div(len(self._whole), self._shares.ranks)

    def __iter__(self) -> Iterator[_Order]:
        sampler = self._whole.sampler
        if isinstance(sampler, RandomSampler):  # This gives the order that the stock trainer has.
            sampler.generator = torch.Generator().manual_seed(self._seed + self.epoch)
        elif hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self.epoch)
        seed_generators(self._seed, "order", self.epoch)
        microbatches = list(self._whole.batch_sampler)
        for start in range(0, len(microbatches), self._shares.full_step):
            for slot in self._shares.own_slots(min(self._shares.full_step, len(microbatches) - start)):
                index = start + slot.microbatch
                yield _Order(slot, microbatches[index], (self._seed, "load", self.epoch, index))


class _Indexed(Dataset[Any]):
    def __init__(self, whole: DataLoader[Any]) -> None:
        self._dataset: Any = whole.dataset
        self._collate = whole.collate_fn

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, order: _Order) -> tuple[Slot, Any]:
        seed_generators(*order.identity)
        if hasattr(self._dataset, "__getitems__"):
            return order.slot, self._collate(self._dataset.__getitems__(order.examples))
        return order.slot, self._collate([self._dataset[index] for index in order.examples])


class _Streamed(IterableDataset[Any]):
    """Every rank reads the whole stream, and collates its own share. At its end the stream starts again."""

    def __init__(self, whole: DataLoader[Any], shares: Shares, seed: int) -> None:
        self._dataset, self._collate = whole.dataset, whole.collate_fn
        self._shares, self._seed = shares, seed
        options = {name: getattr(whole, name) for name in _WORKER_OPTIONS}
        self._reader = DataLoader(whole.dataset, whole.batch_size, collate_fn=list, **options)

    def _one_pass(self, epoch: int) -> Iterator[Any]:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        microbatches = iter(self._reader)
        if (first := next(microbatches, None)) is None:
            raise ValueError("prepare: train_dataset is empty, or cannot be read again from its start")
        return chain([first], microbatches)

    def __iter__(self) -> Iterator[tuple[Slot, Any]]:
        stream = chain.from_iterable(map(self._one_pass, count()))
        for step in count():
            seed_generators(self._seed, "read", step)
            microbatches = list(islice(stream, self._shares.full_step))
            for slot in self._shares.own_slots(len(microbatches)):
                seed_generators(self._seed, "load", step, slot.place)
                yield slot, self._collate(microbatches[slot.place])


def _unchanged(pair: Any) -> Any:
    return pair


def own_share_of(whole: DataLoader[Any], shares: Shares, seed: int) -> DataLoader[Any]:
    if not isinstance(whole, DataLoader) or isinstance(whole.sampler, DistributedSampler):
        raise ValueError(
            "prepare: get_train_dataloader must return a DataLoader that has no DistributedSampler"
        )
    options: dict[str, Any] = {"collate_fn": _unchanged, "pin_memory": whole.pin_memory}
    if isinstance(whole.dataset, IterableDataset):
        return DataLoader(_Streamed(whole, shares, seed), batch_size=None, **options)
    options |= {name: getattr(whole, name) for name in _WORKER_OPTIONS}
    orders: Any = _OwnOrders(whole, shares, seed)
    return DataLoader(_Indexed(whole), batch_sampler=orders, **options)


def set_epoch(loader: DataLoader[Any], epoch: int) -> None:
    """The trainer sets the epoch too, but not through the wrapper that skips batches in a resumed run."""
    if isinstance(loader.batch_sampler, _OwnOrders):
        loader.batch_sampler.epoch = epoch
    elif hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
