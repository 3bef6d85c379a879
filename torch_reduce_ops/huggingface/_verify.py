"""`verify`, which runs a language model in every way and counts the tokens whose logits change."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from torch_reduce_ops._integrations.notices import NotVouchedError, Report
from torch_reduce_ops._integrations.switch import is_invariant, reporting

from ._ways import WAYS, Trial, UnsupportedError

_SHORTEST, _USUAL_LENGTH = 16, 80  # The usual length is more than one block of attention's keys.
_LONGEST_WINDOW_BY_DEFAULT = 1024
_TOKENS_PAST_THE_WINDOW = 24


@dataclass(repr=False)
class Verification:
    """What `verify` has found. It prints as a table."""

    title: str
    mismatches: dict[str, int] = field(default_factory=dict)
    """For each way that ran, the number of tokens whose logits differ in any bit from the reference."""
    compared: dict[str, int] = field(default_factory=dict)
    """For each way that ran, the number of tokens that were compared."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """For each way that did not run, the reason."""
    uncovered: dict[str, set[str]] = field(default_factory=dict)
    """For each way, the names that `invariant` warns of there. In plain torch, they are not looked for."""

    def __repr__(self) -> str:
        outcomes = {way: f"{count} of {self.compared[way]}" for way, count in self.mismatches.items()}
        outcomes |= {way: f"{outcomes[way]}, with a warning" for way in outcomes if self.uncovered[way]}
        outcomes |= {way: f"not supported: {reason}" for way, reason in self.unsupported.items()}
        rows = [("way", "tokens that changed"), *((way, outcomes[way]) for way in WAYS if way in outcomes)]
        return "\n".join(
            [self.title, *(f"  {way:<{max(map(len, WAYS))}}  {outcome}" for way, outcome in rows)]
        )


def one_line(error: BaseException) -> str:
    """Returns the start of an error's message."""
    line = (str(error).strip().splitlines() or [""])[0]
    line = line if len(line) <= 160 else f"{line[:157]}..."
    return line if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {line}"


def _default_length(config: Any) -> int:
    """Returns a length at which the model's window slides, unless that is long."""
    window = vars(config).get("sliding_window") or 0
    length = max(
        _USUAL_LENGTH, window + _TOKENS_PAST_THE_WINDOW if window <= _LONGEST_WINDOW_BY_DEFAULT else 0
    )
    most = getattr(config, "max_position_embeddings", None) or 0
    return (
        min(length, most - _TOKENS_PAST_THE_WINDOW) if most >= _SHORTEST + _TOKENS_PAST_THE_WINDOW else length
    )


def _count_changed(actual: Tensor, expected: Tensor) -> int:
    return int((actual.float().view(torch.int32) != expected.float().view(torch.int32)).any(-1).sum())


@contextmanager
def _quietly_in_eval_mode(model: Any) -> Iterator[None]:
    """Turns dropout off. It silences logging too, where `transformers` prints its threads' tracebacks."""
    modes = {module: module.training for module in model.modules()}
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # `generate_batch` reseeds torch's generators.
        with torch.no_grad(), torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            model.eval()
            yield
    finally:
        logging.disable(disabled)
        for module, was_training in modes.items():
            module.training = was_training


def verify(model: Any, *, length: int | None = None, progress: bool | None = None) -> Verification:
    """Runs a causal language model in every way that it supports, and counts the tokens whose logits change.

    Each way is compared with one forward pass over the sequence alone. Call it inside `invariant` to check
    the promise, or outside to see what plain torch does. Under `strict`, a model that would warn raises.

    Args:
        model: A causal language model of `transformers`. It runs without dropout, and is left as it was.
        length: The number of tokens in the sequence. The default is 80, or enough for a window of up to 1024
            tokens to slide.
        progress: Whether to name each way on standard error as it starts. By default, only on a terminal.

    Returns:
        A report, which prints as a table. Its `mismatches` maps each way that ran to the number of tokens
        that changed, and its `unsupported` maps each other way to the reason.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=1, vocab_size=99))
        >>> with redux.invariant():
        ...     verify(model).mismatches["packed"]
        0
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT edits it in place.
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        raise TypeError(
            f"verify takes a causal language model of transformers, but got {type(model).__name__}"
        )
    length = _default_length(model.config.get_text_config()) if length is None else length
    if length < _SHORTEST:
        raise ValueError(f"verify: length must be at least {_SHORTEST}, but got {length}")
    mode = "under invariant" if is_invariant() else "in plain torch"
    dtype = str(model.dtype).removeprefix("torch.")
    report = Verification(f"{type(model).__name__} {mode}: {length} tokens, {dtype}, {model.device.type}")
    with _quietly_in_eval_mode(model):
        trial = Trial(model, length)
        trial.expected  # noqa: B018  (if even this fails, there is nothing to report)
        for number, (way, run) in enumerate(WAYS.items(), 1):
            if sys.stderr.isatty() if progress is None else progress:
                print(f"[{number}/{len(WAYS)}] {way}, {mode}", file=sys.stderr, flush=True)
            noticed = Report()
            try:
                with reporting() if is_invariant() else nullcontext(noticed) as noticed:
                    pairs = list(run(trial))
                report.mismatches[way] = sum(_count_changed(*pair) for pair in pairs)
                report.compared[way] = sum(len(expected) for _, expected in pairs)
            except (NotVouchedError, torch.AcceleratorError):  # After the latter, a GPU runs nothing more.
                raise
            except Exception as error:
                report.unsupported[way] = one_line(error)
            report.uncovered[way] = noticed.uncovered
    return report
