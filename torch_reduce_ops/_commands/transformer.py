"""A small transformer of torch's own layers, to show what `invariant` does."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_VOCABULARY, _WIDTH, _TOKENS, _PADDING = 1000, 256, 100, 13


@torch.no_grad()
def changed_log_probs(device: torch.device) -> str:
    """How many of a prompt's log-probs change when it is padded on the left, in a batch."""
    torch.manual_seed(0)
    embedding, head = nn.Embedding(_VOCABULARY, _WIDTH).to(device), nn.Linear(_WIDTH, _VOCABULARY).to(device)
    layers = [
        nn.TransformerEncoderLayer(_WIDTH, 4, 512, 0.0, "gelu", batch_first=True).to(device) for _ in range(2)
    ]

    def log_probs(tokens: Tensor, padding: int) -> Tensor:
        places, hidden = torch.arange(tokens.shape[1], device=device), embedding(tokens)
        for layer in layers:
            hidden = layer(hidden, (places > places[:, None]) | (places < padding))
        found: Tensor = head(hidden).log_softmax(-1)
        return found[0, padding:]

    batch = torch.randint(_VOCABULARY, (8, _PADDING + _TOKENS), device=device)
    changed = log_probs(batch[:1, _PADDING:], 0) != log_probs(batch, _PADDING)
    return f"{int(changed.sum())} of {changed.numel()}"
