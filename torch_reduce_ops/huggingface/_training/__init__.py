"""`prepare`, which makes a trainer of `transformers` or TRL reproducible on any number of ranks."""

from __future__ import annotations

from typing import Any, TypeVar

TrainerT = TypeVar("TrainerT")


def prepare(trainer: TrainerT) -> TrainerT:
    """Makes `trainer.train()` run under `invariant`, and end with the same weights on any number of ranks.

    The runs must have the same `per_device_train_batch_size`, and the same product of
    `gradient_accumulation_steps` and the number of ranks. In GRPO, the log-probs that the trainer computes
    then also equal those of its sampler. docs/trainers.md has the details.

    Args:
        trainer: A `Trainer`, `SFTTrainer` or `GRPOTrainer`, or an instance of your own subclass of one.

    Returns:
        The same trainer, changed in place.

    Raises:
        TypeError: If `trainer` is not a `Trainer`.
        ValueError: If a setting cannot be made reproducible. The message names it.

    Example:
        In a script that `python`, `torchrun` or `accelerate launch` starts::

            config = SFTConfig(gradient_accumulation_steps=12 // ranks)
            prepare(SFTTrainer(model, config, train_dataset=data)).train()
    """
    # These imports take seconds, which other programs need not spend.
    from transformers import Trainer

    from .grpo import PreparedGRPOTrainer
    from .refusals import is_trl_trainer
    from .trainer import PreparedTrainer

    stock: Any = trainer
    if not isinstance(stock, Trainer):
        raise TypeError(f"prepare takes a Trainer, SFTTrainer or GRPOTrainer, but got {type(stock).__name__}")
    if not isinstance(stock, PreparedTrainer):
        mixin = PreparedGRPOTrainer if is_trl_trainer(stock, "GRPOTrainer") else PreparedTrainer
        mixin.check(stock)
        stock.__class__ = type(type(stock).__name__, (mixin, type(stock)), {})
    return trainer
