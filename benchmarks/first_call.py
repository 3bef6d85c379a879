"""How long a new process waits for its first two calls of `generate`, while the kernels are compiled.

Each measurement is a process of its own, which runs this file.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import torch

from .compare import Times
from .model import running_as
from .whole_models import llama

_PROMPT_LENGTHS, _NEW_TOKENS = (100, 333), 16


def _seconds_of_two_calls(name: str) -> float:
    model = llama(torch.device("cuda"))
    prompts = [torch.randint(1000, (1, length), device="cuda") for length in _PROMPT_LENGTHS]
    torch.cuda.synchronize()
    start = time.perf_counter()
    with running_as(name):
        for prompt in prompts:
            model.generate(prompt, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_call_times(device: torch.device) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TRITON_CACHE_DIR": folder, "REDUX_CACHE_DIR": folder}

        def microseconds(name: str) -> float:
            return (
                float(subprocess.check_output([sys.executable, "-m", __name__, name], env=environment)) * 1e6
            )

        return {
            "with a cold cache": {"auto": microseconds("auto"), "torch": microseconds("torch")},
            "with a warm cache": {"auto": microseconds("auto")},
        }


if __name__ == "__main__":
    print(_seconds_of_two_calls(sys.argv[1]))
