"""Checks that one of cuBLASLt's algorithms has the bits of our own kernel, on this GPU and in this process.

An *algorithm* is one of cuBLASLt's kernels. The check runs it and our own kernel on a *sample*, which is the
product cut down to a moderate size, with inputs that show any difference in the order or the rounding. The
verdict then also serves similar products, which `_verdict_key` defines.

No verdict is kept on disk. A check takes a few milliseconds, and this way none can outlive a change of
the card, the driver, the library or its environment variables.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import cublaslt
from torch_reduce_ops._backends.cublaslt import Algorithm
from torch_reduce_ops._backends.gpu import TENSOR_CORE_DEPTH, despite_captures_on_other_threads
from torch_reduce_ops._core.dtypes import INTEGER_OF_SIZE
from torch_reduce_ops._core.geometry import round_up
from torch_reduce_ops._runtime.execute import execute

from ..problem import Matrices, Product, Strides
from . import launch

# A smaller product would give the two kernels too few chances to differ.
SHALLOWEST_DEPTH, _FEWEST_RESULTS = 16, 512
# A sample is cut down to about this size, at which each multiprocessor still gets several of any tile.
_LONGEST_SIDE, _LARGEST_BATCH = 2304, 2
# A kernel walks the shared dim in steps of up to this length. In float32 and float64, the zeros that pad its
# last step can turn a total of -0.0 into +0.0.
_LONGEST_STEP = 128

# Threads need no lock for these. Two that meet the same new algorithm both check it, and agree.
_verdicts: dict[tuple[Any, ...], bool] = {}
_started_devices: set[torch.device] = set()


class Postponed(Exception):
    """No check can run now, though one may later. The message completes the words "cannot check one"."""


def why_not(product: Product) -> str | None:
    if product.depth < SHALLOWEST_DEPTH or product.rows * product.columns < _FEWEST_RESULTS:
        return "cannot check an algorithm's bits on so small a product"
    return None


def _postpone_during_capture(device: torch.device) -> None:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise Postponed("while a CUDA graph is captured")


def start(device: torch.device) -> None:
    """Creates cuBLASLt's handle for a device. Raises Postponed if a graph's capture forbids that."""
    if device not in _started_devices:
        _postpone_during_capture(device)
        with despite_captures_on_other_threads():
            cublaslt.library_and_handle(device)
        _started_devices.add(device)


def _verdict_key(product: Product, algorithm: Algorithm) -> tuple[Any, ...]:
    """Returns what two products must have in common for one check of an algorithm to serve both.

    That is their dtype and layouts, the power of two below each size, and the length of the kernel's last
    step along the shared dim, which it pads with zeros.
    """
    params = launch.params_of(product, algorithm)
    magnitudes = [size.bit_length() for size in (product.rows, product.columns, product.depth)]
    options = params.transposes_a, params.transposes_b, product.bias.tensor, product.inner > 1
    last_step = product.depth % (_LONGEST_STEP if params.has_bias_as_c else TENSOR_CORE_DEPTH)
    return product.device, product.element, product.tf32, *options, *magnitudes, last_step


def trials(left: Tensor, right: Tensor, bias: Tensor) -> Iterator[str]:
    """Fills the tensors with one set of inputs after another, and yields what each is meant to show."""
    generator, info = torch.Generator(left.device).manual_seed(0), torch.finfo(left.dtype)
    half = left.shape[-1] // 2

    def draw(left_scale: float, right_scale: float, bias_scale: float) -> None:
        for tensor, scale in ((left, left_scale), (right, right_scale), (bias, bias_scale)):
            tensor.normal_(generator=generator).mul_(scale)

    draw(1, 1, 1)
    yield "how the total is rounded, and when the bias is added"
    draw(1, 1, 0)
    # The cubes vary widely in size, and the second half of each sum cancels the first. So a result is nothing
    # but rounding errors, which survive its conversion to 16 bits.
    left.mul_(left * left)
    right.mul_(right * right)
    left[..., half : 2 * half], right[..., half : 2 * half, :] = left[..., :half], -right[..., :half, :]
    left[..., 2 * half :] *= 2**-14
    yield "the order of the additions"
    draw(info.tiny, 1, 0)
    yield "subnormal numbers"
    draw(info.tiny, info.tiny, 0)
    right[..., half:, ::2].zero_().neg_()
    left[..., ::2, :].abs_()
    yield "the sign of a total that underflows"
    draw(1, 2**-4, 1)
    left[..., 0], right[..., -1, ::3], right[..., -1, 1::3] = info.max, math.inf, math.nan
    yield "the largest number, infinity and NaN"


def _empty(product: Product, rows: int, columns: int, is_column_major: bool = False) -> Tensor:
    """Returns a batch of matrices whose contiguous dim is padded to whole vectors."""
    if is_column_major:
        return _empty(product, columns, rows).mT
    shape = min(product.inner, _LARGEST_BATCH), rows, round_up(columns, TENSOR_CORE_DEPTH)
    return torch.empty(shape, dtype=product.element, device=product.device)[..., :columns]


def _with_tensors(product: Product, left: Tensor, right: Tensor, out: Tensor) -> Product:
    """Returns the product with the sizes and strides of these tensors."""
    tensors = {"left": left, "right": right, "out": out}
    matrices: Any = {name: Matrices(name, Strides(0, *tensor.stride())) for name, tensor in tensors.items()}
    bias = Matrices(product.bias.tensor, Strides(column=1))
    return product._replace(inner=len(out), rows=out.shape[1], columns=out.shape[2], bias=bias, **matrices)


def _matches(product: Product, algorithm: Algorithm) -> bool:
    from ..triton import standard_program  # Importing Triton is slow, and waits until it is needed.

    rows, columns = (
        min(size, _LONGEST_SIDE + size % TENSOR_CORE_DEPTH) for size in (product.rows, product.columns)
    )
    params = launch.params_of(product, algorithm)
    left = _empty(product, rows, product.depth, params.transposes_b)
    right = _empty(product, product.depth, columns, params.transposes_a)
    bias = _empty(product, 1, columns)[0, 0]
    theirs, ours = _empty(product, rows, columns), _empty(product, rows, columns)
    sample = _with_tensors(product, left, right, theirs)
    runs = (launch.program_of(sample, algorithm), theirs), (standard_program(sample), ours)

    differences, bits = [], INTEGER_OF_SIZE[product.element.itemsize]
    for _ in trials(left, right, bias):
        for program, out in runs:
            out.fill_(math.nan)  # This shows an element that is not written, or is read first.
            execute(program, product.device, {"left": left, "right": right, "bias": bias, "out": out})
        differences.append(((theirs.view(bits) != ours.view(bits)) & ~(theirs.isnan() & ours.isnan())).any())
    differs = torch.stack(differences).any().to("cpu", non_blocking=True)
    torch.cuda.current_stream(product.device).record_event().synchronize()
    return not differs


@cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the stream for checks, on which they need not wait for the work that the user has queued."""
    return torch.cuda.Stream(device, priority=-1)


def has_our_bits(product: Product, algorithm: Algorithm) -> bool:
    """Returns whether an algorithm has our bits on a product with a row-major result. It may run a check."""
    key = *_verdict_key(product, algorithm), algorithm.settings
    if key not in _verdicts:
        _postpone_during_capture(product.device)
        try:
            with despite_captures_on_other_threads(), torch.cuda.stream(_own_stream(product.device)):
                _verdicts[key] = _matches(product, algorithm)
        except torch.OutOfMemoryError as error:
            raise Postponed("without more free memory") from error
        except Exception:  # cuBLASLt refuses the sample, or Triton cannot compile our own kernel.
            _verdicts[key] = False
    return _verdicts[key]
