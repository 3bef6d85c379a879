"""The ways of running a language model that `verify` tries.

Each is a method of `Trial`, and yields pairs: some tokens' logits as that way computes them, and the same
tokens' logits from one forward pass over their sequence alone. Both have the shape (tokens, vocabulary).
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

Pairs = Iterator[tuple[Tensor, Tensor]]

_NEW_TOKENS = 4
_PADDING = 13


class UnsupportedError(Exception):
    """Says why a model cannot be run in some way."""


class Trial:
    """One model, and one sequence of random tokens to run it on."""

    def __init__(self, model: Any, length: int) -> None:
        self.model, self.length = model, length
        self._parameters = inspect.signature(model.forward).parameters
        self._generator = torch.Generator().manual_seed(0)
        self.tokens = self._draw(1, length)

    def _draw(self, rows: int, length: int) -> Tensor:
        """Returns random tokens. The ends of a vocabulary are left out, since special tokens lie there."""
        vocabulary = self.model.config.get_text_config().vocab_size
        bounds = vocabulary // 4, vocabulary // 2 + 1
        return torch.randint(*bounds, (rows, length), generator=self._generator, device="cpu").to(
            self.model.device
        )

    def _require_positions(self) -> None:
        if "position_ids" not in self._parameters:
            raise UnsupportedError("it takes no position_ids")

    def _forward(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> Any:
        """Runs the model as `generate` would. `mask` also covers any cached tokens."""
        options.setdefault("use_cache", False)
        if "position_ids" in self._parameters and "position_ids" not in options:
            counts = (torch.ones_like(tokens) if mask is None else mask).cumsum(1)
            options["position_ids"] = (counts - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return self.model(input_ids=tokens, attention_mask=mask, **options)

    def _alone(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._forward(tokens.view(1, -1)).logits[0]
        return logits

    @cached_property
    def expected(self) -> Tensor:
        return self._alone(self.tokens)

    def _in_a_batch(self, place: int, padding: int, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Returns a batch and its mask. Row 1 holds the first `length` tokens, with padding at `place`."""
        batch = self._draw(3, (length or self.length) + padding)
        mask = torch.ones_like(batch)
        mask[1, place : place + padding] = 0
        batch[1, mask[1] == 1] = self.tokens[0, :length]
        return batch, mask

    def _padded(self, place: int, padding: int) -> Pairs:
        batch, mask = self._in_a_batch(place, padding)
        yield self._forward(batch, mask).logits[1, mask[1] == 1], self.expected

    def _in_steps(self, tokens: Tensor, mask: Tensor, lengths: list[int]) -> Tensor:
        """Returns the logits from feeding the columns to a cache, in pieces of these lengths."""
        cache: dict[str, Any] = {}
        logits, end = [], 0
        for piece in tokens.split(lengths, 1):
            end += piece.shape[1]
            output = self._forward(piece, mask[:, :end], use_cache=True, **cache)
            name = next(
                (name for name in ("cache", "past_key_values", "cache_params") if name in output), None
            )
            if name is None:
                raise UnsupportedError("it returns no cache of keys and values")
            cache = {name: output[name]}
            logits.append(output.logits)
        return torch.cat(logits, 1)

    def _generated(self, tokens: Tensor, mask: Tensor, **options: Any) -> Pairs:
        """Generates greedily, and compares the middle row with one forward pass over what it has become."""
        settings: dict[str, Any] = {
            "max_new_tokens": _NEW_TOKENS,
            "do_sample": False,
            "num_beams": 1,
            "num_return_sequences": 1,
        }
        settings |= {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(input_ids=tokens, attention_mask=mask, **settings, **options)
        row, length = len(tokens) // 2, tokens.shape[1]
        prompt, new_tokens = tokens[row, mask[row] == 1], output.sequences[row, length:]
        logits = torch.stack(output.logits, 1)[row, : len(new_tokens)]
        yield logits, self._alone(torch.cat([prompt, new_tokens]))[len(prompt) - 1 : -1]

    def _prompts(self) -> tuple[Tensor, Tensor]:
        """Returns a batch for `generate`, which is padded on the left if the model can be told of that."""
        return self._in_a_batch(0, _PADDING * ("position_ids" in self._parameters), self.length - _NEW_TOKENS)

    def batched(self) -> Pairs:
        return self._padded(0, 0)

    def padded_on_the_right(self) -> Pairs:
        return self._padded(self.length, _PADDING)

    def padded_on_the_left(self) -> Pairs:
        self._require_positions()
        return self._padded(0, _PADDING)

    def padded_in_the_middle(self) -> Pairs:
        self._require_positions()
        return self._padded(self.length // 3, _PADDING)

    def packed(self) -> Pairs:
        self._require_positions()
        sequences = [self._draw(1, _PADDING), self.tokens, self._draw(1, 1)]
        positions = torch.cat([torch.ones_like(sequence).cumsum(1) - 1 for sequence in sequences], 1)
        yield (
            self._forward(torch.cat(sequences, 1), position_ids=positions).logits[0, _PADDING:-1],
            self.expected,
        )

    def chunked(self) -> Pairs:
        lengths = [self.length // 4, self.length - self.length // 4 - 2, 2]
        yield self._in_steps(self.tokens, torch.ones_like(self.tokens), lengths)[0], self.expected

    def after_a_shared_prefix(self) -> Pairs:
        """Caches a prefix, then a padded suffix, and then decodes with the padding still in any window."""
        self._require_positions()
        prefix = self.length - 2 * _NEW_TOKENS
        batch, mask = self._in_a_batch(prefix, _PADDING)
        logits = self._in_steps(batch, mask, [prefix, _PADDING + _NEW_TOKENS, *[1] * _NEW_TOKENS])
        yield logits[1, mask[1] == 1], self.expected

    def decoded(self) -> Pairs:
        return self._generated(*self._prompts())

    def static_cache(self) -> Pairs:
        return self._generated(*self._prompts(), cache_implementation="static", disable_compile=True)

    def assisted(self) -> Pairs:
        """Guesses tokens from the prompt, which repeats itself so that there is a guess to check."""
        prompt = self.tokens[:, : self.length // 2 - _NEW_TOKENS].repeat(1, 2)
        return self._generated(prompt, torch.ones_like(prompt), prompt_lookup_num_tokens=3)

    def generate_batch(self) -> Pairs:
        """Runs with a budget of tokens that cuts the prompts into chunks, and with one that does not."""
        self._require_positions()
        prompts = [self._draw(1, _PADDING)[0].tolist(), self.tokens[0, :-_NEW_TOKENS].tolist()]
        for budget in self.length // 3, 2 * self.length:
            sequences, logits = _batch_continuously(self.model, prompts, budget)
            # A step's logits do not say whose they are, so each expected row is paired with its nearest.
            for prompt, sequence in zip(prompts, sequences, strict=True):
                expected = self._alone(self.tokens.new_tensor(sequence))[len(prompt) - 1 : -1]
                nearest = [(logits - row).nan_to_num().abs().amax(-1).argmin() for row in expected]
                yield logits[torch.stack(nearest)], expected


def _batch_continuously(model: Any, prompts: list[list[int]], budget: int) -> tuple[list[list[int]], Tensor]:
    """Returns the sequences from `generate_batch`, and all the rows of logits that its steps computed."""
    steps: list[Tensor] = []
    errors: list[Exception] = []
    forward, implementation = model.forward, model.config._attn_implementation

    def recording_forward(*args: Any, **kwargs: Any) -> Any:
        try:
            output = forward(*args, **kwargs)
        except Exception as error:  # The manager's thread would only log it.
            errors.append(error)
            raise
        steps.append(output.logits[0].clone())
        return output

    blocks = 8 * (sum(map(len, prompts)) // 256 + len(prompts) + 1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=blocks, max_batch_tokens=budget, use_cuda_graph=False
    )
    generation = transformers.GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=-1)
    recorder = copy.copy(model)
    recorder.forward = functools.wraps(forward)(recording_forward)
    try:
        outputs = recorder.generate_batch(prompts, generation, batching, progress_bar=False)
    finally:
        if model.config._attn_implementation != implementation:
            model.set_attn_implementation(implementation)
    if errors:
        raise errors[0]
    finished = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    if any(len(finished.get(tuple(prompt), ())) != _NEW_TOKENS for prompt in prompts):
        raise UnsupportedError(
            next((output.error for output in outputs.values() if output.error), "it stopped")
        )
    return [[*prompt, *finished[tuple(prompt)]] for prompt in prompts], torch.cat(steps)


WAYS: dict[str, Callable[[Trial], Pairs]] = {
    "batched": Trial.batched,
    "padded on the right": Trial.padded_on_the_right,
    "padded on the left": Trial.padded_on_the_left,
    "padded in the middle": Trial.padded_in_the_middle,
    "packed": Trial.packed,
    "chunked": Trial.chunked,
    "after a shared prefix": Trial.after_a_shared_prefix,
    "decoded": Trial.decoded,
    "static cache": Trial.static_cache,
    "assisted": Trial.assisted,
    "generate_batch": Trial.generate_batch,
}
