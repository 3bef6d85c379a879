import math

import torch
from support import FLOATS

from . import draw_input, draw_normal

WEIGHT = 1


def draw_geometry(rng, rank, transposed):
    """Returns the input's spatial sizes, the kernel's, and the options."""
    sizes, taps, options = [], [], {"stride": [], "padding": [], "dilation": [], "output_padding": []}
    is_pointwise = rng.randrange(8) == 0
    for _ in range(rank):
        count, stride = (
            (1, 1)
            if is_pointwise
            else (rng.choice([1, 2, 3, 3, 4, 7, 13][: 9 - 2 * rank]), rng.choice([1, 1, 2, 3]))
        )
        dilation, padding = (
            rng.choice([1, 1, 1, 2, 3]),
            0 if is_pointwise else rng.choice([0, count // 2, rng.randint(0, 4)]),
        )
        extent = (count - 1) * dilation + 1
        size = rng.choice([1, 2, 7, 8, 9, 16, rng.randint(1, 300 if rank == 1 else 30 // rank)])
        smallest = -((extent - 1 - 2 * padding) // stride) + 1 if transposed else extent - 2 * padding
        sizes.append(max(size, smallest)), taps.append(count)
        extra = rng.randrange(max(stride, dilation)) if transposed and rng.randrange(2) else 0
        for name, value in zip(options, (stride, padding, dilation, extra), strict=True):
            options[name].append(value)
    return sizes, taps, options


def draw(rng, most_elements):
    dtype, rank, transposed = rng.choice(FLOATS), rng.choice([1, 2, 2, 3]), rng.randrange(3) == 0
    sizes, taps, options = draw_geometry(rng, rank, transposed)
    groups = rng.choice([1, 1, 1, 2, 3, rng.randint(2, 140)])
    batch = rng.choice([1, 2, 3, rng.randint(1, 70)])
    widths = [rng.choice([1, 3, 4, 8, 24, 64, rng.randint(1, 80)]) for _ in range(2)]
    if groups > 3 or (groups > 1 and rng.randrange(2)):
        widths = [1, rng.choice([1, 1, 1, 2])]
    # The oracle takes a step for each position, and float64 one for each product.
    most = most_elements // (8 if dtype == torch.float64 else 1)
    padded = zip(sizes, options["stride"], options["padding"], strict=True)
    work = math.prod(
        size * (stride if transposed else 1) + 2 * padding for size, stride, padding in padded
    ) * math.prod(taps)
    counts = [batch, groups, *widths]
    while work * math.prod(counts) > 4 * most and max(counts) > 1:
        counts[rng.choice([index for index, count in enumerate(counts) if count > 1])] //= 2
    batch, groups, inputs, outputs = counts

    def operand(*shape):  # The model of the tensor cores takes only finite values.
        tensor = (
            draw_normal(rng, dtype, shape)
            if dtype.itemsize == 2
            else draw_input(rng, "sum", dtype, shape, 9 * math.prod(shape))
        )
        is_channels_last = len(shape) > 1 and rng.randrange(2)
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else tensor

    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    tensors = [operand(batch, groups * inputs, *sizes), operand(*channels, *taps)]
    tensors += [operand(groups * outputs)] * rng.randrange(2)
    return "convolution", tensors, options | {"transposed": transposed, "groups": groups}
