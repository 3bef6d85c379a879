"""A model that we did not write, with and without `override_torch`. Needs `transformers`."""

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import torch_reduce_ops as redux

torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    norm, batch = LlamaRMSNorm(4096), torch.randn(256, 4096)


def rows_that_depend_on_the_batch() -> int:
    """Of 256 rows, each run in batches of 1, 7 and 256."""
    alone, *others = (torch.cat([norm(part) for part in batch.split(size)]) for size in (1, 7, 256))
    return int((torch.stack(others) != alone).any(0).any(-1).sum())


print(f"torch:          {rows_that_depend_on_the_batch()} of 256 rows depend on the batch size")
with redux.override_torch():
    differing = rows_that_depend_on_the_batch()
print(f"override_torch: {differing} of 256 rows depend on the batch size")
assert differing == 0
