"""The public function `convolution`. It checks its arguments' types, and calls the operator."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_flag, as_int, as_ints, as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (it defines the operators)


@public
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
) -> Tensor:
    """Returns a convolution whose bits do not depend on the batch, the memory format or the input's size.

    Each result is accumulated as in `linear`: over the kernel's taps in row-major order, and within a tap
    over the input channels. On a GPU, 16-bit floats use the tensor cores, so the bits may differ between
    architectures. An option that is a single int applies to every spatial dim.

    Args:
        input: A tensor of shape `(batch, in_channels, *sizes)` with one to three sizes, in any float dtype.
        weight: A tensor of shape `(out_channels, in_channels / groups, *kernel)` in the same dtype. With
            `transposed`, its shape is `(in_channels, out_channels / groups, *kernel)`.
        bias: A tensor of shape `(out_channels,)` in the same dtype.
        stride: The distance in the input between neighbouring results, or with `transposed` the reverse.
        padding: The number of zeros on both sides of the input. With `transposed`, this many results are cut
            from both sides instead.
        dilation: The distance between neighbouring taps of the kernel.
        transposed: Whether to compute the transposed convolution, as `conv_transpose2d` does.
        output_padding: The number of results that are added at the end of a transposed convolution.
        groups: The number of independent groups into which the channels are divided.

    Returns:
        A tensor of shape `(batch, out_channels, *sizes)`, with torch's sizes and memory format.

    Raises:
        RuntimeError: If the shapes and options do not suit each other, or the dtypes or devices differ.
        TypeError: If the dtype is not a float.

    Example:
        >>> images, weight = torch.randn(16, 3, 32, 32), torch.randn(8, 3, 3, 3)
        >>> alone = redux.convolution(images[5:6], weight, padding=1)
        >>> torch.equal(alone[0], redux.convolution(images, weight, padding=1)[5])
        True
    """
    op = "convolution"
    return call_operator(
        op,
        None,
        input,
        as_tensor(op, "weight", weight),
        as_optional_tensor(op, "bias", bias),
        as_ints(op, "stride", stride),
        as_ints(op, "padding", padding),
        as_ints(op, "dilation", dilation),
        as_flag(op, "transposed", transposed),
        as_ints(op, "output_padding", output_padding),
        as_int(op, "groups", groups),
    )
