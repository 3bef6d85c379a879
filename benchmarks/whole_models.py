"""What `invariant` costs whole models, as they are served and trained. The README's table comes from here.

The models are those of `transformers` with random weights, and have the layers' real sizes but fewer layers.
"""

from __future__ import annotations

import gc
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .compare import Times, with_ratios
from .llama_decoding import llama_decoding_times
from .model import random_language_model, running_as, training_step

Step = Callable[[], object]

# These are four layers of Llama-3-8B, and two of Qwen3-30B-A3B.
_LLAMA = {
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}
_EXPERTS = {
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 32000,
}
_TRAINING_TOKENS = 16384
_TURNS, _SECONDS_PER_TURN = 3, 0.3
_LONG_STEP_MICROSECONDS = 2e6  # One counted turn is enough for a step that takes this long.


def llama(device: torch.device) -> Any:
    return random_language_model("llama", _LLAMA, device)


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)


@torch.no_grad()
def infer(model: Any, tokens: Tensor) -> Any:
    return model(tokens)


def _generate_batch(model: Any, prompts: list[list[int]]) -> None:
    import transformers

    options = transformers.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation_config=options, progress_bar=False)
    assert [len(result.generated_tokens) for result in results.values()] == [32] * len(prompts)


def _llama_steps(device: torch.device) -> Iterator[tuple[str, Step]]:
    model, draws = llama(device), random.Random(0)
    yield "train on one row", partial(training_step, model, _tokens(model, 1, _TRAINING_TOKENS))

    cuts = [0, *sorted(draws.sample(range(1, _TRAINING_TOKENS), 8)), _TRAINING_TOKENS]
    positions = torch.cat([torch.arange(length) for length in torch.tensor(cuts).diff()]).to(device)
    tokens = _tokens(model, 1, _TRAINING_TOKENS)
    yield "train on 9 packed", partial(training_step, model, tokens, position_ids=positions[None])

    tokens = _tokens(model, 8, _TRAINING_TOKENS // 8)
    lengths = torch.linspace(tokens.shape[1] // 2, tokens.shape[1], 8, device=device)
    mask = (torch.arange(tokens.shape[1], device=device) < lengths[:, None]).long()
    yield "train on 8 padded", partial(training_step, model, tokens, attention_mask=mask)

    prompts = [_tokens(model, draws.randint(50, 1500)).tolist() for _ in range(48)]
    yield "generate_batch", partial(_generate_batch, model, prompts)


def _expert_steps(device: torch.device) -> Iterator[tuple[str, Step]]:
    model = random_language_model("qwen3_moe", _EXPERTS, device)
    yield "prefill 8x1024", partial(infer, model, _tokens(model, 8, 1024))
    yield "32 tokens", partial(infer, model, _tokens(model, 32, 1))
    yield "train on 8x1024", partial(training_step, model, _tokens(model, 8, 1024))


@contextmanager
def allowing_tf32() -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _bert_steps(device: torch.device) -> Iterator[tuple[str, Step]]:
    import transformers

    with device:
        model = transformers.BertModel(transformers.BertConfig()).eval()
    step = partial(infer, model, _tokens(model, 64, 256))
    yield "64x256 in float32", step
    yield "64x256 with TF32 allowed", allowing_tf32()(step)
    yield "64x256 under autocast", torch.autocast(device.type, torch.bfloat16)(step)


STEPS_OF_MODELS = {"Llama": _llama_steps, "experts": _expert_steps, "BERT": _bert_steps}


def turn_microseconds(step: Step, device: torch.device) -> float:
    """Returns the median wall-clock time of the steps in one turn, which has at least one."""
    times: list[float] = []
    while sum(times) < _SECONDS_PER_TURN:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def time_in_turns(
    step: Step, names: Sequence[str], device: torch.device, ways: dict[str, Any] | None = None
) -> dict[str, float]:
    """Times each contender. They take turns, since a GPU slows as it warms, and turn one is a warm-up.

    A contender is a backend or "torch", unless `ways` has a context manager of its own for that name.
    """
    turns: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(1 + _TURNS):
        for name in names:
            with ways[name]() if ways and name in ways else running_as(name):
                turns[name].append(turn_microseconds(step, device))
        if min(turns["torch"][1:], default=0) > _LONG_STEP_MICROSECONDS:
            break
    return {name: statistics.median(times[1:]) for name, times in turns.items()}


def whole_model_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    """Times the cases whose names the regular expression finds."""
    decoding = llama_decoding_times(backends, device, wanted)
    times = {
        f"Llama: {case}": {name: row[name] for name in (*backends, "torch")}
        for case, row in decoding.items()
        if "torch" in row
    }
    for model, steps in STEPS_OF_MODELS.items():
        for title, step in steps(device):
            if re.search(wanted, case := f"{model}: {title}"):
                times[case] = time_in_turns(step, (*backends, "torch"), device)
                print(f"  {case}: {times[case]}", file=sys.stderr, flush=True)
                gc.collect()
                torch.cuda.empty_cache()
    return with_ratios(times, backends, "models")
