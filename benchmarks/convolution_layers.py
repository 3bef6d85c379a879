"""The convolutions of real models, for `convolution.py` to time. Each distinct layer is listed once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    """A square convolution of square images."""

    batch: int
    inputs: int
    outputs: int
    side: int
    kernel: int
    stride: int = 1
    groups: int = 1

    @property
    def padding(self) -> int:
        """A kernel that is as long as its stride cuts the image into patches, and has no padding."""
        return 0 if self.kernel == self.stride else self.kernel // 2

    def __str__(self) -> str:
        name = f"{self.batch}x{self.side}x{self.side}, {self.inputs} to {self.outputs}, kernel {self.kernel}"
        return (
            name
            + f", stride {self.stride}" * (self.stride > 1)
            + f", {self.groups} groups" * (self.groups > 1)
        )


def _resnet50() -> Iterator[Layer]:
    yield Layer(64, 3, 64, 224, 7, stride=2)
    yield from (Layer(64, 64, 64, 56, kernel) for kernel in (1, 3))
    for width, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        if width > 64:
            yield Layer(64, 2 * width, width, 2 * side, 1)
            yield Layer(64, width, width, 2 * side, 3, stride=2)
            yield Layer(64, 2 * width, 4 * width, 2 * side, 1, stride=2)
            yield Layer(64, width, width, side, 3)
        yield Layer(64, width, 4 * width, side, 1)
        yield Layer(64, 4 * width, width, side, 1)


def _convnext_tiny() -> Iterator[Layer]:
    yield Layer(64, 3, 96, 224, 4, stride=4)
    for width, side in ((96, 56), (192, 28), (384, 14), (768, 7)):
        yield Layer(64, width, width, side, 7, groups=width)
        if side > 7:
            yield Layer(64, width, 2 * width, side, 2, stride=2)


def _unet() -> Iterator[Layer]:
    """Yields the layers of Stable Diffusion 1.5's U-Net, for one image with guidance."""
    yield from (Layer(2, 4, 320, 64, 3), Layer(2, 320, 4, 64, 3))
    levels = (320, 64, (320, 640, 960)), (640, 32, (320, 640, 1280, 1920)), (1280, 16, (640, 1280, 2560))
    for width, side, input_widths in levels:
        yield from (Layer(2, inputs, width, side, 3) for inputs in input_widths)
        yield from (Layer(2, width, width, side, 3, stride=2), Layer(2, input_widths[-1], width, side, 1))
    yield from (Layer(2, 640, 640, 64, 3), Layer(2, 1280, 1280, 32, 3))
    yield from (Layer(2, inputs, 1280, 8, 3) for inputs in (1280, 2560))


LAYERS = {"ResNet-50": list(_resnet50()), "ConvNeXt": list(_convnext_tiny()), "U-Net": list(_unet())}

LAYERS_NOT_TUNED_ON = [
    Layer(48, 3, 768, 224, 16, stride=16),  # ViT-B/16
    Layer(24, 256, 256, 56, 3),  # VGG-16
    Layer(50, 128, 32, 28, 3),  # DenseNet-121
    Layer(40, 256, 256, 28, 3, groups=32),  # ResNeXt-50
    Layer(96, 144, 144, 56, 3, stride=2, groups=144),  # MobileNetV2
    Layer(96, 672, 672, 14, 5, groups=672),  # EfficientNet-B0
    Layer(32, 48, 192, 48, 3),  # EfficientNetV2-S
    Layer(33, 80, 192, 73, 3),  # Inception-v3
    Layer(1, 256, 256, 256, 3),  # Stable Diffusion's decoder
    Layer(5, 96, 96, 80, 3),  # YOLOv8m
]

# These give the batch, the channels and the tokens of the causal convolutions of four taps in Qwen3.5-9B,
# Mamba-2 2.7B and Nemotron-H 8B.
CAUSAL = [(1, 8192, 8192), (8, 8192, 1024), (4, 5376, 2000), (2, 10240, 3333)]
