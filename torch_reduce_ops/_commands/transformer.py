"""A small transformer made of torch's own layers, with which check.py shows what `invariant` does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_VOCABULARY, _WIDTH, _TOKENS, _PADDING = 1000, 256, 100, 13


@torch.no_grad()
def changed_log_probs(device: torch.device) -> Tensor:
    """Returns whether each of a prompt's log-probs changes when it is padded on the left, and batched."""
    torch.manual_seed(0)
    embedding, head = nn.Embedding(_VOCABULARY, _WIDTH).to(device), nn.Linear(_WIDTH, _VOCABULARY).to(device)
    options: dict[str, Any] = {"nhead": 4, "dim_feedforward": 512, "dropout": 0.0, "activation": "gelu"}
    layers = [nn.TransformerEncoderLayer(_WIDTH, **options, batch_first=True).to(device) for _ in range(2)]

    def log_probs(tokens: Tensor, padding: int) -> Tensor:
        """Returns the log-probs of the first prompt in the batch, after its padding."""
        positions, hidden = torch.arange(tokens.shape[1], device=device), embedding(tokens)
        is_masked = (positions > positions[:, None]) | (positions < padding)  # Later tokens, and the padding.
        for layer in layers:
            hidden = layer(hidden, is_masked)
        return torch.log_softmax(head(hidden), -1)[0, padding:]

    batch = torch.randint(_VOCABULARY, (8, _PADDING + _TOKENS), device=device)
    return log_probs(batch[:1, _PADDING:], 0) != log_probs(batch, _PADDING)
