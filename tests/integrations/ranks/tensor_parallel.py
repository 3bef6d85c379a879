"""A Llama under our tensor-parallel plans generates one process's logits, and sends no weight."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import torch_reduce_ops as redux
from torch_reduce_ops.huggingface import parallelize_plan, tp_plan

from . import start

PROMPTS = [[0, 5, 9], [3, 4, 7]]


def generate(model):
    """Returns the logits, and the most elements that one collective was given."""
    tokens = torch.tensor(PROMPTS)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    with torch.profiler.profile(record_shapes=True) as profile:
        logits = torch.stack(model.generate(tokens, attention_mask=tokens != 0, **options).logits)
    # These are the profiler's raw events. `profile.events()` spends seconds on parsing them.
    events = profile.profiler.kineto_results.events()
    sent = [event.shapes()[0] for event in events if event.name().startswith("gloo:")]
    return logits, max(map(math.prod, sent), default=0)


def check(folder, mesh, dtype, is_tied):
    sizes = {"hidden_size": 256, "intermediate_size": 344, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=128, num_hidden_layers=2, tie_word_embeddings=is_tied, **sizes
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)
    dist.barrier()

    def load(plan=None):
        split = DistributedConfig(tp_size=mesh.size(), tp_plan=plan) if plan else None
        return transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=split)

    whole = load()
    smallest_shard = whole.model.layers[0].self_attn.k_proj.weight.numel() // mesh.size()
    with redux.invariant(strict=True):
        expected, _ = generate(whole)
        for model in load(tp_plan(config)), parallelize_module(load(), mesh, parallelize_plan(config)):
            assert model.model.layers[1].mlp.down_proj.weight.to_local().shape == (256 // mesh.size(), 344)
            logits, most_sent = generate(model)
            assert torch.equal(logits, expected)
            assert 0 < most_sent < smallest_shard

        # The usual plans show that this test would notice other bits, or a weight that is sent.
        usual = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(whole.model.layers[0].mlp, mesh, usual)
        assert generate(whole)[1] >= smallest_shard
        with pytest.raises(RuntimeError, match="transformers::tp_plan"):
            generate(load("auto"))
    dist.barrier()


if __name__ == "__main__":
    mesh = init_device_mesh(start(), (dist.get_world_size(),))
    for dtype, is_tied in (torch.float32, False), (torch.bfloat16, True):
        check(Path(sys.argv[-1]).with_name(str(dtype)), mesh, dtype, is_tied)
    dist.destroy_process_group()
