"""What `invariant` costs whole vision and speech models. They have their real sizes, and random weights."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .compare import Times, with_ratios
from .whole_models import Step, infer, time_in_turns

_ON_A_GPU = {"ResNet-50": "resnet50", "ConvNeXt-T": "convnext_tiny", "ViT-B": "vit_base_patch16_224"}
_IMAGES = 64
# float32 convolutions use TF32, as they do by default.
_FORMS = {
    "bfloat16, channels-last": (torch.bfloat16, torch.channels_last),
    "bfloat16": (torch.bfloat16, torch.contiguous_format),
    "float32": (torch.float32, torch.contiguous_format),
}


def _train(model: Any, images: Tensor, labels: Tensor) -> None:
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    model.zero_grad()


def _gpu_steps(device: torch.device) -> Iterator[tuple[str, Step]]:
    import timm

    for (form, (dtype, memory_format)), (title, name) in itertools.product(_FORMS.items(), _ON_A_GPU.items()):
        with device:
            model = timm.create_model(name).to(dtype, memory_format=memory_format)
            images = torch.randn(_IMAGES, 3, 224, 224).to(dtype, memory_format=memory_format)
            labels = torch.arange(_IMAGES)
        yield f"{title}, {form}: infer", partial(infer, model.eval(), images)
        yield f"{title}, {form}: train", partial(_train, model.train(), images, labels)


def _cpu_steps() -> Iterator[tuple[str, Step]]:
    import timm
    import transformers

    model = timm.create_model("resnet18").eval()
    for count in (1, 16):
        yield f"ResNet-18, batch of {count}", partial(infer, model, torch.randn(count, 3, 224, 224))
    sizes = {"encoder_attention_heads": 6, "decoder_attention_heads": 6, "d_model": 384}
    whisper = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)).eval()
    with_tokens = partial(whisper, decoder_input_ids=torch.arange(32)[None])
    yield "Whisper tiny, 30 seconds and 32 tokens", partial(infer, with_tokens, torch.randn(1, 80, 3000))


def vision_model_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    times: Times = {}
    for case, step in _gpu_steps(device) if device.type == "cuda" else _cpu_steps():
        if re.search(wanted, case):
            times[case] = time_in_turns(step, (*backends, "torch"), device)
            print(f"  {case}: {times[case]}", file=sys.stderr, flush=True)
    return with_ratios(times, backends, "models")
