"""The same weights on any number of ranks: torchrun --nproc-per-node=2 examples/train.py"""

import hashlib
import os

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import torch_reduce_ops as redux

if "RANK" in os.environ:
    dist.init_process_group("gloo")
redux.set_invariant(True, strict=True)
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
optimizer = torch.optim.AdamW(model.parameters())

for batch in torch.randint(256, (5, 12, 2, 16)):
    for i in redux.distributed.accumulate(model, microbatches=12):
        (model(batch[i], labels=batch[i]).loss / 12).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

if os.environ.get("RANK", "0") == "0":
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    print("weights:", hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])
if dist.is_initialized():
    dist.destroy_process_group()
