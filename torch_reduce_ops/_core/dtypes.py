"""The families of dtypes that operators take, and conversions between them."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HALVES = FLOATS[:2]
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
BOOL = (torch.bool,)
INDEX_DTYPES = (torch.int32, torch.int64)

# The keys are sizes in bytes.
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(op: str, dtype: torch.dtype, taken: tuple[torch.dtype, ...], what: str = "input") -> None:
    """Raises a TypeError unless `dtype` is one of `taken`. The message names `op` and the tensor `what`."""
    if dtype not in taken:
        names = ", ".join(map(dtype_name, taken))
        raise TypeError(f"redux::{op}: got {what} of dtype {dtype_name(dtype)}, but takes {names}")


def check_layout(op: str, tensor: torch.Tensor) -> None:
    """Raises a TypeError, which names the operator `op`, unless the tensor is an ordinary strided one."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"redux::{op}: got a {kind} tensor, but takes only dense (strided) tensors")


def rounds_through_float32(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether our conversion from `source` to `target` rounds to float32 first, and then to 16 bits.

    We always round twice in that way, for sources such as float64 and int32. Left to itself, torch rounds
    once or twice, depending on its version.
    """
    return target in HALVES and source.itemsize > 2 and source != torch.float32


def roundable(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the tensor from which to convert to `dtype`: this one, or its copy in float32."""
    return tensor.float() if rounds_through_float32(tensor.dtype, dtype) else tensor


def converted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the tensor in `dtype`, with the same rounding under every version of torch."""
    return tensor if tensor.dtype == dtype else roundable(tensor, dtype).to(dtype)


def widened(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which arithmetic on this float is done."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether both are floats, and `target` holds every value of `source`."""
    return source in FLOATS and target in FLOATS and (source == target or source.itemsize < target.itemsize)


def autocast_to_narrow(tensor: torch.Tensor) -> torch.Tensor:
    """Converts an operand of a matrix product as autocast does, which leaves float64 alone."""
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if tensor.dtype in FLOATS[:3] else tensor
