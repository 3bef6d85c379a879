"""Lets a Python kernel pass a call such as `x / 2` on to torch's own kernel.

torch wraps the number of such a call in a tensor. A Python kernel gets it as a number again, which torch's
own kernel would not take. Only the two operands of a binary operator can be such numbers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import Function


def _number_as_tensor(number: Any, other: Any) -> Tensor:
    """Returns a 0-d tensor that gives the same result as a number, and the same dtype, beside `other`."""
    if isinstance(number, (torch.SymInt, torch.SymFloat)):
        dtype = torch.result_type(0 if isinstance(number, torch.SymInt) else 0.0, other)
        return torch.scalar_tensor(number, dtype=dtype, device="cpu")  # type: ignore[arg-type]
    exact_dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
    if exact_dtype is None and number >= 2**63:
        exact_dtype = torch.uint64
    exact, dtype = torch.tensor(number, dtype=exact_dtype, device="cpu"), torch.result_type(number, other)
    return exact if torch.result_type(exact, other) == dtype else exact.to(dtype)


def call_with_tensors(positions: list[int], kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `kernel` with a tensor in place of any number at these positions among its arguments."""
    operands = list(args)
    for position, operand in enumerate(args[:2]):
        if position in positions and isinstance(operand, (int, float, complex, torch.SymInt, torch.SymFloat)):
            operands[position] = _number_as_tensor(operand, other=args[1 - position])
    return kernel(*operands, **kwargs)
