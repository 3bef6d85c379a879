"""Samples, scores and gathers GRPO's rollouts, so that neither their batch nor their rank changes a bit."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from .._sampler import SeededSampler, only_the_drawn


def language_model_in(model: nn.Module) -> Any:
    """Returns the model of `transformers` inside wrappers such as those of PEFT and DDP."""
    return next(module for module in model.modules() if isinstance(module, GenerationMixin))


class _RequestSampler(ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """Draws in continuous batching the tokens that `SeededSampler` draws in `generate`.

    A processor is given one int32 for each row of scores. It holds `step * requests + request`.
    """

    supported_kwargs: ClassVar[dict[str, type]] = {}
    ignored_kwargs = ()

    def __init__(self, seeds: Tensor, prompts: Sequence[Sequence[int]]) -> None:
        self._seeds, self._prompts = seeds, prompts

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def _number(self, state: Any) -> int:
        request = int(state.request_id.removeprefix("req_"))
        return int(state.position_offset - len(self._prompts[request])) * len(self._prompts) + request

    def prepare_tensor_args(self, requests_with_new_token: Sequence[Any]) -> Tensor:
        return torch.tensor([self._number(each.state) for each in requests_with_new_token], dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        numbers, requests = tensor_arg[: len(scores)].long(), len(self._prompts)
        return only_the_drawn(scores, self._seeds[numbers % requests], numbers // requests)


def _with_last_processor(make_manager: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    manager = make_manager(*args, **kwargs)
    processors = manager.logit_processor
    processors.logits_processor.append(processor)
    processors.tensors_required += 1
    processors.do_processing = True
    return manager


@contextmanager
def seeded(
    model: nn.Module,
    seeds: Sequence[int],
    prompts: Sequence[Sequence[int]],
    autocast: Callable[[], Any],
    is_continuous: bool,
) -> Iterator[None]:
    """Makes the model sample each prompt from its seed, and in the precision in which it is trained."""
    inner = language_model_in(model)
    if is_continuous:
        sampler = _RequestSampler(torch.tensor(seeds, device=inner.device), prompts)
        make_manager = partial(_with_last_processor, inner.init_continuous_batching, sampler)
        # The manager calls the model on a thread of its own, which an autocast around it would not reach.
        forward = wraps(inner.forward)(autocast()(inner.forward))
        with patch.multiple(inner, init_continuous_batching=make_manager, forward=forward):
            yield
    else:
        generate = partial(inner.generate, logits_processor=[SeededSampler(seeds)])
        with patch.object(inner, "generate", generate), autocast():
            yield


class Scores(NamedTuple):
    """What the trainer reads from its own fused head. There is a column for each scored token."""

    log_probs: Tensor
    entropy: Tensor
    aux_loss: Tensor | None


def scored(
    model: nn.Module,
    length: int,
    temperature: float,
    entropy_has_gradient: bool,
    *,
    labels: Tensor,
    fused_lm_head: bool,
    **inputs: Any,
) -> Scores:
    """Scores the last `length` tokens of each row with the sampler's positions, logits and formula."""
    inner, tokens = language_model_in(model), inputs["input_ids"]
    parameters = inspect.signature(inner.forward).parameters
    if "position_ids" in parameters:
        inputs["position_ids"] = inner._prepare_position_ids_for_generation(tokens, dict(inputs))
    if "logits_to_keep" in parameters:
        inputs["logits_to_keep"] = length + 1
    outputs = model(**inputs, use_cache=False)
    log_probs, entropies = [], []
    # Taking one row at a time keeps the temporaries small.
    for logits, following in zip(
        outputs.logits[:, -length - 1 :], tokens.roll(-1, 1)[:, -length - 1 :], strict=True
    ):
        scores = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
        log_probs.append(scores.gather(1, following[:, None].to(scores.device))[:-1, 0])
        scores = scores if entropy_has_gradient else scores.detach()
        entropies.append(-(scores.exp() * scores.nan_to_num(torch.nan)).sum(-1)[:-1])
    is_scored = labels[:, -length:] != -100

    def with_zeros_at_padding(rows: list[Tensor]) -> Tensor:
        return torch.stack(rows).to(is_scored.device).where(is_scored, 0)

    return Scores(with_zeros_at_padding(log_probs), with_zeros_at_padding(entropies), outputs.get("aux_loss"))


def of_all_ranks(own: dict[str, Any], accelerator: Any, pad_token: int) -> dict[str, Any]:
    """Joins the ranks' parts of a batch of rollouts, and pads them as one process would have."""

    def joined(name: str, part: Any) -> Any:
        if not isinstance(part, Tensor):
            return gather_object(part)
        if part.dim() > 1:
            padding = pad_token if name.endswith("_ids") else 0
            part = accelerator.pad_across_processes(part, 1, padding, pad_first=name.startswith("prompt_"))
        return accelerator.gather(part) if part.dim() else part

    return {name: joined(name, part) for name, part in own.items()}
