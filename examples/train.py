"""Trains a small Llama to the same weights on any number of ranks. It needs `transformers`.

Both of these commands print the same hash of the weights:

    python examples/train.py
    torchrun --nproc-per-node=2 examples/train.py
"""

import hashlib
import os

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import torch_reduce_ops as redux

STEPS, MICROBATCHES, SEQUENCES_PER_MICROBATCH, SEQUENCE_LENGTH = 5, 12, 2, 16

if "RANK" in os.environ:  # torchrun sets it.
    dist.init_process_group("gloo")
redux.set_invariant(True, strict=True)
torch.manual_seed(0)  # Every rank starts with the same weights and the same data.
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
optimizer = torch.optim.AdamW(model.parameters())

for batch in torch.randint(256, (STEPS, MICROBATCHES, SEQUENCES_PER_MICROBATCH, SEQUENCE_LENGTH)):
    # Each rank gets its share of the indices. After the loop, every rank has the sum of all the gradients.
    for index in redux.distributed.accumulate(model, MICROBATCHES):
        loss = model(batch[index], labels=batch[index]).loss
        (loss / MICROBATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

if os.environ.get("RANK", "0") == "0":
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    print("weights:", hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])
if dist.is_initialized():
    dist.destroy_process_group()
