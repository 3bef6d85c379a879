"""`log_probs`, which scores the tokens of a padded batch as `generate` would have."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor


def _check_inputs(input_ids: Any, attention_mask: Any) -> None:
    for name, tensor in ("input_ids", input_ids), ("attention_mask", attention_mask):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"log_probs: {name} must be a tensor, but got {type(tensor).__name__}")
    if input_ids.dim() != 2 or not input_ids.shape[1] or attention_mask.shape != input_ids.shape:
        raise ValueError(
            "log_probs: input_ids and attention_mask must have one shape (batch, length), with a length of "
            f"at least 1, but got {list(input_ids.shape)} and {list(attention_mask.shape)}"
        )


def _logits(model: Any, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Runs the model on rows that start with a token, and gives it the positions that `generate` gives."""
    parameters = inspect.signature(model.forward).parameters
    takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand(input_ids.shape)
    options = {"position_ids": positions, "use_cache": False, "return_dict": True}
    taken = {name: option for name, option in options.items() if takes_anything or name in parameters}
    logits: Tensor = model(input_ids=input_ids, attention_mask=attention_mask, **taken).logits
    return logits


def log_probs(model: Any, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Returns the log-probability of each token after the first, given the tokens before it.

    Under `invariant`, it has the bits of `log_softmax` over the logits that `generate` had at that token. The
    padding may lie anywhere in a row, and changes nothing. The result has a gradient.

    Args:
        model: A causal language model of `transformers`. It may be wrapped, as by DDP or PEFT.
        input_ids: The tokens, in the shape `(batch, length)`.
        attention_mask: A tensor of the same shape, which is 0 at padding. By default there is no padding.

    Returns:
        A float32 tensor of shape `(batch, length - 1)`, whose column `i` is for the token in column `i + 1`.
        It is 0 at padding, and at a row's first token.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=1)).eval()
        >>> tokens, mask = torch.tensor([[0, 0, 7, 8, 9]]), torch.tensor([[0, 0, 1, 1, 1]])
        >>> with redux.invariant():
        ...     torch.equal(log_probs(model, tokens, mask)[:, 2:], log_probs(model, tokens[:, 2:]))
        True
    """
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise TypeError(f"log_probs takes a causal language model, but got {type(model).__name__}")
    _check_inputs(input_ids, input_ids if attention_mask is None else attention_mask)
    is_token = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    # Each row's padding is moved to its end, where it shifts no position, whatever the model is.
    order = (~is_token).byte().argsort(dim=1, stable=True).to(input_ids.device)
    is_token = is_token.to(input_ids.device).gather(1, order)
    tokens = input_ids.gather(1, order).long() * is_token
    logits = _logits(model, tokens, None if attention_mask is None else is_token.long())
    following = tokens.roll(-1, 1)[..., None].to(logits.device)
    scores = logits.float().log_softmax(-1).gather(2, following)[..., 0].to(input_ids.device)
    scores = scores.roll(1, 1).where(is_token & (is_token.cumsum(1) > 1), 0)
    return scores.gather(1, order.argsort(dim=1))[:, 1:]
