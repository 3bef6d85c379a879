"""Tiny language models of `transformers`, and batches for them."""

import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.shrunk_models import WINDOW, shrunk_model  # noqa: E402

LENGTH = 3 * WINDOW


def tiny(name, device="cpu", implementation=None):
    """In bfloat16 on a GPU. Any implementation may be named, since `invariant` needs no package for it."""
    model = shrunk_model(name, torch.bfloat16 if device == "cuda" else torch.float32).to(device)
    if implementation:
        model.config._attn_implementation = implementation
    return model


def pretrained(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {str(error)[:100]}")


def draw_tokens(model, *shape):
    return torch.randint(80, 160, shape, device=model.device)


def positions_of(mask):
    return (mask.cumsum(-1) - 1).clamp(min=0)


def padded_batch(model, length=LENGTH):
    """Returns tokens and a mask. The rows have no padding, or have it left, right, inside or all over."""
    mask = torch.ones(5, length, dtype=torch.int64, device=model.device)
    mask[1, :9], mask[2, -7:], mask[3, 20:31], mask[4, ::3] = 0, 0, 0, 0
    return draw_tokens(model, 5, length), mask


def packed_row(model, lengths=(37, 1, 70, 20)):
    """Returns sequences, and the inputs that pack them into one row."""
    sequences = [draw_tokens(model, 1, length) for length in lengths]
    positions = torch.cat([positions_of(torch.ones_like(sequence)) for sequence in sequences], 1)
    return sequences, {"input_ids": torch.cat(sequences, 1), "position_ids": positions}


def generate_batch(model, prompts, new_tokens=4, **settings):
    generation = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**{"num_blocks": 32, "max_batch_tokens": 64, **settings})
    outputs = model.generate_batch(prompts, generation, batching, progress_bar=False)
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    return [by_prompt.get(tuple(prompt)) for prompt in prompts]
