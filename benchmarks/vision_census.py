"""Shows whether vision and speech models give an input the same bits alone and in batches, under `strict`.

It builds architectures of `timm`, `transformers` and `diffusers` with random weights, and runs each on
batches of 2 to 64. It exits with 1 if any result differs, is refused, or is far from plain torch's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_reduce_ops

Built = tuple[Any, Callable[[int], Tensor], Callable[[Any, Tensor], Tensor]]
"""A model, a function that makes a batch of so many inputs, and one that runs the model on a batch."""

# Each is from another file of `timm.models`, and is followed by the side of its images.
_TIMM = """
    resnet18:64 convnext_atto:64 vit_tiny_patch16_224:64 efficientnet_b0:64 mobilenetv3_small_100:64
    densenet121:64 regnety_002:64 vgg11_bn:32 inception_v3:96 legacy_xception:80 dla34:64 dpn68:64
    res2net50_14w_8s:64 resnest14d:64 skresnet18:64 ghostnet_050:64 hrnet_w18_small:64 nf_resnet26:64
    repvgg_a0:64 rexnet_100:64 ese_vovnet19b_dw:64 cspresnet50:64 selecsls42:64 tresnet_m:64
    swin_tiny_patch4_window7_224:224 mixer_s32_224:64 poolformer_s12:64 convmixer_1024_20_ks9_p14:56
    mobilevit_xxs:64 edgenext_xx_small:64 efficientformer_l1:224 levit_128s:224 pvt_v2_b0:64 pit_ti_224:224
    xcit_nano_12_p16_224:64 coat_lite_tiny:64 maxvit_pico_rw_256:64 focalnet_tiny_srf:64 fastvit_t8:64
    efficientvit_b0:64 repvit_m0_9:64 inception_next_atto:64 davit_tiny:64 resnetv2_50d_gn:64
"""
TIMM_SIDES = {name: int(side) for name, side in (entry.split(":") for entry in _TIMM.split())}
BATCHES = 2, 3, 16, 17, 64


def _timm(name: str) -> Built:
    import timm

    side = TIMM_SIDES[name]
    has_fixed_size = timm.models.get_pretrained_cfg_value(name, "fixed_input_size") or name.startswith("coat")
    model = timm.create_model(name, num_classes=10, **({"img_size": side} if has_fixed_size else {}))
    # Some layers start with weights of zero, which would hide the layers before them.
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            torch.nn.init.normal_(parameter, std=0.1)
    return model, lambda count: torch.randn(count, 3, side, side), torch.nn.Module.__call__


def _whisper() -> Built:
    import transformers

    config = transformers.WhisperConfig(encoder_layers=2, decoder_layers=2, max_source_positions=100)

    def run(model: Any, features: Tensor) -> Any:
        tokens = torch.arange(5, device=features.device).expand(len(features), -1)
        return model(features, decoder_input_ids=tokens).logits

    return (
        transformers.WhisperForConditionalGeneration(config),
        lambda count: torch.randn(count, 80, 200),
        run,
    )


def _wav2vec2() -> Built:
    import transformers

    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=2))
    return model, lambda count: torch.randn(count, 4000), lambda model, audio: model(audio).logits


def _llava() -> Built:
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(image_size=56, patch_size=14, **sizes)
    text = transformers.LlamaConfig(vocab_size=500, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=9)

    def run(model: Any, images: Tensor) -> Any:
        tokens = torch.tensor([1, *[9] * 16, 20, 30, 40], device=images.device).expand(len(images), -1)
        return model(tokens, pixel_values=images).logits

    return (
        transformers.LlavaForConditionalGeneration(config),
        lambda count: torch.randn(count, 3, 56, 56),
        run,
    )


def _unet() -> Built:
    import diffusers

    model = diffusers.UNet2DConditionModel(block_out_channels=(64, 128, 128, 128), cross_attention_dim=96)
    prompt = torch.randn(1, 7, 96)

    def run(model: Any, latents: Tensor) -> Any:
        return model(latents, 500, prompt.to(latents).expand(len(latents), -1, -1)).sample

    return model, lambda count: torch.randn(count, 4, 16, 16), run


MODELS: dict[str, Callable[[], Built]] = {name: partial(_timm, name) for name in TIMM_SIDES}
MODELS |= {"whisper": _whisper, "wav2vec2": _wav2vec2, "llava": _llava, "unet": _unet}


def differing_batches(run: Callable[[Tensor], Tensor], inputs: Tensor, batches: Sequence[int]) -> list[int]:
    """Returns the batch sizes at which the last input's result is not the one that it has alone."""
    alone = run(inputs[-1:])
    return [count for count in batches if not torch.equal(run(inputs[-count:])[-1:], alone)]


@torch.no_grad()
def outcome(name: str, device: str, dtype: torch.dtype, batches: Sequence[int]) -> tuple[bool, str]:
    """Returns whether the model holds, and a line for the report."""
    torch.manual_seed(0)
    model, make, call = MODELS[name]()
    run, inputs = partial(call, model.eval().to(device, dtype)), make(max(batches)).to(device, dtype)
    in_torch, expected = differing_batches(run, inputs, batches), run(inputs[:2]).float()
    try:
        with torch_reduce_ops.invariant(strict=True):
            ours, actual = differing_batches(run, inputs, batches), run(inputs[:2]).float()
    except RuntimeError as error:
        return False, f"{name}: {error}"
    error_size = float((actual - expected).norm() / expected.norm())
    line = f"{name}: differs at {ours} (plain torch at {in_torch}), and is {error_size:.0e} from plain torch"
    return not ours and error_size < (0.1 if dtype.itemsize == 2 else 0.01), line


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vision_census", description=__doc__)
    parser.add_argument("models", nargs="*", help="default: all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    run = partial(outcome, device=args.device, dtype=getattr(torch, args.dtype), batches=BATCHES)
    names, held = args.models or list(MODELS), 0
    with multiprocessing.get_context("spawn").Pool(args.jobs, warnings.simplefilter, ["ignore"]) as pool:
        for holds, line in pool.imap_unordered(run, names):
            held += holds
            print("holds" if holds else "FAILS", line, flush=True)
    print(f"{held} of {len(names)} hold")
    return int(held < len(names))


if __name__ == "__main__":
    sys.exit(main())
