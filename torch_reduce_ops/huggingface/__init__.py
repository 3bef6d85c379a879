"""Scoring, sampling and checking for the language models of `transformers`.

It needs the extra `[huggingface]`. A model needs none of this to be reproducible: `invariant` is enough.
"""

from ._log_probs import log_probs
from ._sampler import SeededSampler
from ._verify import verify

__all__ = ["SeededSampler", "log_probs", "verify"]
