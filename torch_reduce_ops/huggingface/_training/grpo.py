"""The further methods that `prepare` puts in front of those of TRL's `GRPOTrainer`.

A *rollout* is one sampled completion of a prompt. The ranks sample consecutive parts of a batch of rollouts,
as they do in the stock trainer. Then every rank receives the whole batch, and cuts it into microbatches as
one process would.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from . import refusals, rollouts
from .seeds import seed_for, seed_generators
from .shares import Slot
from .trainer import PreparedTrainer


class PreparedGRPOTrainer(PreparedTrainer):
    _hooks: ClassVar[dict[str, tuple[str, ...]]] = PreparedTrainer._hooks | {
        "_prepare_inputs": ("generation_batch",),
        "_generate_and_score_completions": ("inputs",),
        "_generate_single_turn": ("prompt_ids",),
        "_get_per_token_logps_and_entropies": ("model", "input_ids", "attention_mask", "logits_to_keep"),
    }
    _counts_for_each_rank = "gradient_accumulation_steps", "steps_per_generation"

    _step: int  # The stock trainer counts its microbatches here. We count those of all ranks.

    @classmethod
    def check(cls, trainer: Any) -> None:
        super().check(trainer)
        refusals.check_grpo(trainer)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._buffered_inputs = None
        return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """With continuous batching in mixed precision, first casts the weights to 16 bits.

        The stock trainer casts them at its first rollout. By then a resumed optimizer has loaded its state
        in the old dtype.
        """
        if self.use_transformers_continuous_batching and (self.args.bf16 or self.args.fp16):
            self.model.to(torch.bfloat16 if self.args.bf16 else torch.float16)
        return super().create_optimizer(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The stock loader already gives the ranks consecutive parts of the same batches of prompts."""
        return super(PreparedTrainer, self).get_train_dataloader()  # type: ignore[no-any-return]

    def _own_microbatches(self, loaded: list[Any]) -> list[tuple[Slot, Any]]:
        start, microbatches, began = self.state.global_step * self._shares.full_step, [], time.perf_counter()
        self.model.train()
        with self._as_in_one_process():
            if self._buffered_inputs is None:
                refusals.check_start(self, start)
            for index in range(len(loaded) * self._shares.ranks):
                self._step = start + index
                microbatches.append(super()._prepare_inputs(loaded[index // self._shares.ranks]))
        slots = self._shares.own_slots(len(microbatches))
        # The trainer adds one for each slot that it runs, and logs the step's time when it reaches the end.
        self._step = start + len(microbatches) - len(slots)
        self._current_train_step_time += time.perf_counter() - began
        return [(slot, microbatches[slot.place]) for slot in slots]

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """In training, `_own_microbatches` has already made the inputs."""
        return generation_batch if self._accumulation else super()._prepare_inputs(generation_batch)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        own: dict[str, Any] = super()._generate_and_score_completions(inputs)
        if not self.model.training:
            return own
        seed_generators(self.args.seed, "shuffle", self._step)  # The trainer shuffles the batch next.
        return rollouts.of_all_ranks(own, self.accelerator, self._tokenizer.pad_token_id)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        first = self.args.process_index * len(prompt_ids)
        seeds = [
            seed_for(self.args.seed, "rollout", self._step, first + row, *prompt)
            for row, prompt in enumerate(prompt_ids)
        ]
        model, autocast = self.accelerator.unwrap_model(self.model), self.accelerator.autocast
        with rollouts.seeded(model, seeds, prompt_ids, autocast, self.use_transformers_continuous_batching):
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        scorer = partial(
            rollouts.scored, model, logits_to_keep, self.temperature, self._entropy_bonus_enabled
        )
        tokens = input_ids, attention_mask, logits_to_keep
        return super()._get_per_token_logps_and_entropies(scorer, *tokens, *args, **kwargs)
