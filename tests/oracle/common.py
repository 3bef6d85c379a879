"""Between tensors and arrays, and the fixed order."""

import numpy as np
import torch

CHUNK = 8192


def to_numpy(tensor):
    """bfloat16 becomes float32, exactly; any nonzero byte of a bool is true."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8).cpu().numpy() != 0
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def to_torch(array, dtype):
    return convert(torch.from_numpy(np.array(array)), dtype)


def convert(tensor, dtype):
    """16-bit floats are reached through float32."""
    return (tensor.float() if dtype in (torch.float16, torch.bfloat16) else tensor).to(dtype)


def fixed_order(rows, combine, identity):
    total = np.full(len(rows), identity, rows.dtype)
    for start in range(0, rows.shape[1], CHUNK):
        level = rows[:, start : start + CHUNK]
        while level.shape[1] > 1:
            if level.shape[1] % 2:
                level = np.concatenate([level, np.full((len(rows), 1), identity, rows.dtype)], axis=1)
            level = combine(level[:, 0::2], level[:, 1::2])
        total = combine(total, level[:, 0])
    return total
