"""`SeededSampler`, with which `generate` gives a prompt the same tokens in any batch."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor

from torch_reduce_ops._operators.sampling.functions import sample

_STEPS_OF_A_SEQUENCE = 1 << 32  # Several sequences of one prompt take their positions this far apart.


def _as_int64(seed: Any) -> int:
    """Returns the int64 with the bits of a signed or unsigned 64-bit integer."""
    seed = operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"SeededSampler: a seed must fit in 64 bits, but got {seed}")
    return int(seed - 2**64 if seed >= 2**63 else seed)


def only_the_drawn(scores: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws a token from each row. Returns its log-probability in its column, and -inf in all others."""
    is_drawn = (
        torch.arange(scores.shape[1], device=scores.device) == sample(scores, seeds, positions)[:, None]
    )
    return scores.log_softmax(-1).where(is_drawn, -torch.inf)


class SeededSampler(LogitsProcessor):  # type: ignore[misc]
    """A logits processor for `generate` that draws each prompt's tokens from a seed of its own.

    It runs after every other processor. So with `do_sample=True`, the temperature, top-k and top-p of
    `generate` apply as usual. It leaves only the drawn token, whose score becomes its log-probability.

    Args:
        seeds: One integer for each prompt, as a list or a tensor. With `num_return_sequences`, a prompt's
            sequences share its seed, and still differ.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=1)).eval()
        >>> def generate(prompts, seeds):
        ...     return model.generate(prompts, max_new_tokens=5, logits_processor=[SeededSampler(seeds)])
        >>> prompts = torch.tensor([[7, 8], [3, 4]])
        >>> with redux.invariant():
        ...     torch.equal(generate(prompts, [10, 11])[1:], generate(prompts[1:], [11]))
        True
    """

    supports_continuous_batching = False

    def __init__(self, seeds: Iterable[int] | Tensor) -> None:
        try:
            self._seeds = torch.tensor([_as_int64(seed) for seed in seeds], dtype=torch.int64, device="cpu")
        except TypeError:
            raise TypeError(
                f"SeededSampler: seeds must hold one integer for each prompt, but got {seeds!r}"
            ) from None
        self._prompt_length: int | None = None  # In a loop of the user's own, it is that of the first call.
        self._sequences_per_prompt = 1
        self._is_for_one_call = False

    def _for_one_call(self, config: Any, prompt_length: int) -> SeededSampler:
        """Returns a copy for one call of `generate`. An assistant's `generate` inside it shares that copy."""
        if self._is_for_one_call:
            return self
        if (config.num_beams or 1) > 1:
            raise ValueError("SeededSampler draws one token for each sequence, so it needs num_beams=1")
        sampler = copy.copy(self)
        sampler._prompt_length, sampler._is_for_one_call = prompt_length, True
        sampler._sequences_per_prompt = config.num_return_sequences or 1
        return sampler

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows, per_prompt = len(scores), self._sequences_per_prompt
        if rows != len(self._seeds) * per_prompt:
            raise ValueError(f"SeededSampler has {len(self._seeds)} seeds for {rows // per_prompt} prompts")
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        self._seeds = self._seeds.to(scores.device)
        sequences = torch.arange(rows, device=scores.device) % per_prompt
        positions = sequences * _STEPS_OF_A_SEQUENCE + (input_ids.shape[1] - self._prompt_length)
        return only_the_drawn(scores, self._seeds.repeat_interleave(per_prompt), positions)


def _running_samplers_last(list_processors: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method in which `generate` orders its processors.

    It puts the user's own before the temperature and top-p, which would then find a single token left.
    """

    @functools.wraps(list_processors)
    def list_with_samplers_last(
        model: Any, generation_config: Any, input_ids_seq_length: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        processors = list_processors(model, generation_config, input_ids_seq_length, *args, **kwargs)
        for sampler in [processor for processor in processors if isinstance(processor, SeededSampler)]:
            processors.remove(sampler)
            processors.append(sampler._for_one_call(generation_config, input_ids_seq_length))
        return processors

    return list_with_samplers_last


# This changes nothing for a call that has no SeededSampler.
GenerationMixin._get_logits_processor = _running_samplers_last(GenerationMixin._get_logits_processor)
