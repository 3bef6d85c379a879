"""Scoring, sampling, training and checking for the language models of `transformers`.

It needs the extra `[huggingface]`. A model needs none of this to be reproducible: `invariant` is enough.
"""

from ._log_probs import log_probs
from ._sampler import SeededSampler
from ._tensor_parallel import parallelize_plan, tp_plan
from ._training import prepare
from ._verify import verify

__all__ = ["SeededSampler", "log_probs", "parallelize_plan", "prepare", "tp_plan", "verify"]
