"""Keeps `generate`'s logits processors from reading a prompt's padding.

They are given the tokens without the mask. So a repetition penalty would also punish the padding token, which
is often the one that ends a text.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .calls import is_replacing, notice


class _PenaltyOnTokens:
    """A repetition penalty that finds each prompt's last token in place of its padding.

    That changes nothing else, since a token is punished only once, however often it is seen.
    """

    def __init__(self, penalize: Callable[..., Any], is_token: Tensor) -> None:
        self._penalize, self._is_token = penalize, is_token

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        rows, length = self._is_token.shape
        is_token = self._is_token.to(input_ids.device).repeat_interleave(len(input_ids) // rows, dim=0)
        prompts, tokens = input_ids[:, :length], input_ids.clone()
        tokens[:, :length] = prompts.where(
            is_token, prompts.gather(1, is_token.cumsum(1).argmax(1, keepdim=True))
        )
        return self._penalize(tokens, scores)


def hiding_the_padding(list_processors: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method in which `generate` lists its processors."""

    def list_without_padding(
        model: Any, generation_config: Any, input_ids_seq_length: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        processors = list_processors(model, generation_config, input_ids_seq_length, *args, **kwargs)
        mask: Any = (kwargs.get("model_kwargs") or {}).get("attention_mask")
        is_prompts_mask = isinstance(mask, Tensor) and mask.shape[1:] == (input_ids_seq_length,)
        if not is_prompts_mask or model.config.is_encoder_decoder or not processors or mask.all():
            return processors
        has_min_length = generation_config.min_new_tokens is None and generation_config.min_length
        if generation_config.no_repeat_ngram_size or has_min_length:
            notice(
                "transformers::logits_processor",
                "no_repeat_ngram_size and min_length count a prompt's padding. Use repetition_penalty and "
                "min_new_tokens",
            )
        penalty_type = sys.modules["transformers.generation.logits_process"].RepetitionPenaltyLogitsProcessor
        for index, processor in enumerate(processors):
            if isinstance(processor, penalty_type) and is_replacing():
                processors[index] = _PenaltyOnTokens(processor, mask.bool())
        return processors

    return list_without_padding
