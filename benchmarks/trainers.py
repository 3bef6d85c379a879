"""The time of a step in TRL's trainers, with `prepare` and without. It needs `trl` and `peft`."""

from __future__ import annotations

import gc
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import torch_reduce_ops

from .compare import Times, with_ratios
from .model import LLAMA, random_language_model

_STEPS, _WARM_UP_STEPS = 5, 2


def _tokenizer(words: int) -> Any:
    """Its words are the numbers of the tokens."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(words)}, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0", eos_token="1")


def _texts(column: str, count: int, longest: int) -> Any:
    import datasets

    lengths = torch.randint(longest // 2, longest, (count,)).tolist()
    texts = [" ".join(map(str, torch.randint(2, 30000, (length,)).tolist())) for length in lengths]
    return datasets.Dataset.from_dict({column: texts})


def _sft(model: Any, arguments: dict[str, Any], **others: Any) -> Any:
    import trl

    config = trl.SFTConfig(per_device_train_batch_size=4, max_length=2048, **arguments)
    return trl.SFTTrainer(model, config, train_dataset=_texts("text", 16 * _STEPS, 2048), **others)


def _mean_token(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [statistics.fmean(tokens) for tokens in completion_ids]


def _grpo(model: Any, arguments: dict[str, Any], **others: Any) -> Any:
    import trl

    config = trl.GRPOConfig(per_device_train_batch_size=8, max_completion_length=128, **arguments)
    return trl.GRPOTrainer(model, _mean_token, config, _texts("prompt", 4 * _STEPS, 256), **others)


def _step_microseconds(
    make: Callable[..., Any], has_lora: bool, device: torch.device, is_prepared: bool
) -> float:
    import peft
    import transformers

    from torch_reduce_ops.huggingface import prepare

    ends = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.accelerator.synchronize()
            ends.append(time.perf_counter())

    torch.manual_seed(0)
    model = random_language_model("llama", LLAMA, device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"output_dir": folder, "max_steps": _STEPS, "gradient_accumulation_steps": 4}
        trainer = make(
            model,
            arguments | {"save_strategy": "no", "disable_tqdm": True},
            processing_class=_tokenizer(model.config.vocab_size),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear") if has_lora else None,
            callbacks=[Clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        # cuDNN would plan its attention anew for each length, which would slow down the stock trainer.
        backends = torch.nn.attention.SDPBackend
        with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
            (prepare(trainer) if is_prepared else trainer).train()
    return 1e6 * statistics.median(end - start for start, end in pairwise(ends[_WARM_UP_STEPS - 1 :]))


def trainer_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    times: Times = {}
    for name, make in ("SFT", _sft), ("GRPO", _grpo):
        for case, has_lora in (f"{name}, all weights", False), (f"{name}, LoRA", True):
            if re.search(wanted, case):
                step = partial(_step_microseconds, make, has_lora, device)
                times[case] = {"stock": step(is_prepared=False)}
                for backend in backends:
                    gc.collect()
                    with torch_reduce_ops.use_backend(backend):
                        times[case][backend] = step(is_prepared=True)
                print(f"  {case}: {times[case]}", file=sys.stderr, flush=True)
    return with_ratios(times, backends, "trainers")
