"""Makes the Llama RMSNorm of `transformers` independent of the batch size, without editing it.

That module calls torch's `mean`, which `override_torch` replaces. Plain torch shows the difference on a GPU.
"""

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import torch_reduce_ops as redux

torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    norm, rows = LlamaRMSNorm(4096), torch.randn(256, 4096)


def run_in_batches(batch_size: int) -> torch.Tensor:
    return torch.cat([norm(batch) for batch in rows.split(batch_size)])


def rows_that_depend_on_the_batch() -> int:
    """Returns how many rows have other bits in a batch of 7 or of 256 than they have alone."""
    alone = run_in_batches(1)
    differs = (run_in_batches(7) != alone) | (run_in_batches(256) != alone)
    return int(differs.any(dim=-1).sum())


print(f"torch:          {rows_that_depend_on_the_batch()} of 256 rows depend on the batch size")
with redux.override_torch():
    differing = rows_that_depend_on_the_batch()
print(f"override_torch: {differing} of 256 rows depend on the batch size")
assert differing == 0
