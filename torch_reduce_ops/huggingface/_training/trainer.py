"""The methods that `prepare` puts in front of a trainer's own.

The trainer's loop stays as it is. But each microbatch is loaded and run *as in one process*, which would take
all the microbatches of a step by itself. So nothing is scaled by the number of ranks, and the step's gradient
is the plain sum that `distributed.accumulate` makes.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer

from torch_reduce_ops._integrations.notices import WATCH
from torch_reduce_ops._integrations.ranks import accumulate
from torch_reduce_ops._integrations.switch import invariant, is_invariant

from . import loaders, refusals
from .seeds import seed_generators
from .shares import Shares, Slot


class _OneProcess:
    """An accelerator that counts one process, and leaves data loaders whole. Its collectives are real."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def prepare(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        return loader

    prepare_data_loader = prepare


def _reduce_in_order(accelerator: Any, tensors: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
    """Stands for `Accelerator.reduce`, by which TRL adds up its metrics. `invariant` would warn of that."""

    def reduce(tensor: Tensor) -> Tensor:
        stacked: Tensor = accelerator.gather(tensor[None])
        combine = {"max": Tensor.amax, "mean": Tensor.mean}.get(reduction, Tensor.sum)
        return combine(stacked, 0)  # type: ignore[no-any-return, operator]

    return recursively_apply(reduce, tensors)


def _allowing_the_product_in_trls_loss() -> AbstractContextManager[Any]:
    """Returns a context in which `invariant` does not warn of one product in the backward of TRL's loss.

    On a GPU, that product has an `out_dtype`, which we do not cover, so it stays on cuBLAS. Its bits depend
    on the microbatch's shape, but that is the same on any number of ranks.
    """
    head: Any = sys.modules.get("trl.kernels.chunked_logprob")
    if not hasattr(head, "_addmm_fp32"):
        return nullcontext()
    return patch.object(head, "_addmm_fp32", WATCH.unnoticed()(head._addmm_fp32))


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Gives existing attributes other values for a while."""
    originals = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(originals)


class PreparedTrainer(Trainer):  # type: ignore[misc]
    # These are the stock methods that we override or call, with the parameters that we rely on.
    _hooks: ClassVar[dict[str, tuple[str, ...]]] = {
        "_run_epoch": ("epoch", "train_dataloader"),
        "_load_optimizer_and_scheduler": ("checkpoint",),
        "_save_checkpoint": ("model",),
        "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
        "_get_num_items_in_batch": ("batch_samples", "device"),
        "training_step": ("model", "inputs", "num_items_in_batch"),
    }
    _counts_for_each_rank: ClassVar[tuple[str, ...]] = ("gradient_accumulation_steps",)  # They are in `args`.

    _slots: deque[Slot]  # The slots of this step that this rank has yet to run.
    # This loop is open from a step's first slot to its last.
    _accumulation: Generator[int, None, None] | None = None
    _runs_a_filler = False

    @classmethod
    def check(cls, trainer: Any) -> None:
        refusals.check_hooks(trainer, cls._hooks)
        refusals.check_trainer(trainer)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.check(self)
        rank, ranks = self.args.process_index, self.args.world_size
        self._shares = Shares(
            rank, ranks, self.args.gradient_accumulation_steps * ranks, self.is_fsdp_enabled
        )
        # `accumulate` decides when gradients are sent, so the trainer must not use `no_sync`.
        without_no_sync = patch.dict(self.accelerator.gradient_state.plugin_kwargs, sync_each_batch=True)
        metrics_in_order = patch.object(
            self.accelerator, "reduce", partial(_reduce_in_order, self.accelerator)
        )
        with (
            nullcontext() if is_invariant() else invariant(),
            without_no_sync,
            metrics_in_order,
            _allowing_the_product_in_trls_loss(),
        ):
            try:
                return super().train(*args, **kwargs)
            finally:
                if self._accumulation is not None:
                    self._accumulation.close()
                self._accumulation, self._runs_a_filler = None, False

    @contextmanager
    def _as_in_one_process(self) -> Iterator[None]:
        counts = {
            name: getattr(self.args, name) * self.args.world_size for name in self._counts_for_each_rank
        }
        with _replaced(self, accelerator=_OneProcess(self.accelerator)), _replaced(self.args, **counts):
            yield

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not self.is_in_train:
            return super().get_train_dataloader()  # type: ignore[no-any-return]
        with self._as_in_one_process():
            whole = super().get_train_dataloader()
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return loaders.own_share_of(whole, self._shares, seed)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Saves the weights under the names that they have in memory.

        `save_pretrained` usually renames the weights of experts. The trainer does not undo that when it
        resumes, and would skip them.
        """
        if not isinstance(self.model, PreTrainedModel):
            return super()._save_checkpoint(*args, **kwargs)  # type: ignore[no-any-return]
        save = partial(self.model.save_pretrained, save_original_format=False)
        with patch.object(self.model, "save_pretrained", save):
            super()._save_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several CPU ranks the trainer's device is "cpu:0", to which `torch.load` refuses to load."""
        device = self.args.device
        with _replaced(self.args, _setup_devices=torch.device("cpu") if device.type == "cpu" else device):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _run_epoch(self, *, epoch: int, train_dataloader: DataLoader[Any], **others: Any) -> None:
        loaders.set_epoch(train_dataloader, epoch)
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **others)

    def _own_microbatches(self, loaded: list[Any]) -> list[tuple[Slot, Any]]:
        """Returns this rank's slots of a step with their inputs, given what its loader has yielded."""
        return loaded

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        own = self._own_microbatches(list(islice(epoch_iterator, num_batches)))
        self._slots = deque(slot for slot, _ in own)
        # The count of tokens is always that of all ranks, and a filler has none.
        counted = [_without_labels(inputs) if slot.is_filler else inputs for slot, inputs in own]
        with _replaced(self.args, average_tokens_across_devices=True):
            return [inputs for _, inputs in own], self._get_num_items_in_batch(counted, device)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        if self._accumulation is None:
            self._accumulation = accumulate.start(model, len(self._slots) * self._shares.ranks, None)
        slot = self._slots.popleft()
        place = next(self._accumulation)
        assert place == slot.place
        self._runs_a_filler = slot.is_filler
        seed_generators(self.args.seed, "microbatch", self.state.global_step, slot.microbatch)
        with (
            self._as_in_one_process(),
            _replaced(self, current_gradient_accumulation_steps=slot.microbatches),
        ):
            loss: Tensor = super().training_step(model, inputs, num_items_in_batch)
        if not self._slots:
            next(self._accumulation, None)  # This ends its loop, and leaves the sums in `.grad`.
            self._accumulation, self._runs_a_filler = None, False
            seed_generators(self.args.seed, "optimizer", self.state.global_step)
        return loss * self._shares.ranks  # The trainer logs the mean over the ranks.

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(*args, **kwargs)
        return loss * 0 if self._runs_a_filler else loss


def _without_labels(inputs: Any) -> dict[str, Any]:
    names = "labels", "shift_labels"
    labels = {name: inputs[name] for name in names if isinstance(inputs.get(name), Tensor)}
    return {**inputs, **{name: torch.full_like(tensor, -100) for name, tensor in labels.items()}}
