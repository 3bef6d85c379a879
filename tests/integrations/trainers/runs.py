"""Small training runs with 6 microbatches in a step. As a program, it trains the named ones on this rank."""

import os
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor

import torch_reduce_ops as redux
from torch_reduce_ops.huggingface import prepare

WORDS = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxy"]
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)), "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.1, **options)
    return transformers.LlamaForCausalLM(config)


def texts(count):
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(1))
    return [" ".join(WORDS[word] for word in draw(2, 27, (length,))) for length in draw(3, 14, (count,))]


def lora(dropout=0.0):
    return peft.LoraConfig(r=4, lora_dropout=dropout, init_lora_weights=False, task_type="CAUSAL_LM")


def arguments(folder, device, **options):
    return {
        "output_dir": str(folder),
        "use_cpu": device == "cpu",
        "ddp_backend": "gloo" if "WORLD_SIZE" in os.environ else None,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 6 // RANKS,
        "learning_rate": 0.01,
        "max_grad_norm": 0.1,
        "max_steps": 4,
        "save_steps": 3,
        "logging_steps": 1,
        "disable_tqdm": True,
        "bf16": False,
        "gradient_checkpointing": False,
    } | options


def sft(folder, device, adapter=None, dropout=0.1, **options):
    """An epoch's second step has only 4 microbatches, of which the last has only one text."""
    return trl.SFTTrainer(
        llama(attention_dropout=dropout),
        trl.SFTConfig(**arguments(folder, device, **options)),
        train_dataset=datasets.Dataset.from_dict({"text": texts(19)}),
        processing_class=tokenizer(),
        peft_config=adapter,
    )


def _masking_at_random(examples):
    inputs = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)(examples)
    return {**inputs, "labels": inputs["labels"].where(torch.rand(inputs["labels"].shape) < 0.8, -100)}


def plain(folder, device, streamed=False, model=None, **options):
    data = datasets.Dataset.from_dict({"input_ids": tokenizer()(texts(13))["input_ids"]})
    return transformers.Trainer(
        model or llama(attention_dropout=0.1),
        transformers.TrainingArguments(**arguments(folder, device, **options)),
        _masking_at_random,
        data.to_iterable_dataset() if streamed else data,
    )


def _mean_token(completion_ids, **_):
    return [sum(tokens) / len(tokens) / 7 for tokens in completion_ids]


def grpo(folder, device, adapter=None, model=None, **options):
    """A prompt has 3 rollouts, which on 3 ranks do not all lie on one rank."""
    options = {"num_generations": 3, "max_completion_length": 9, "temperature": 0.7} | options
    return trl.GRPOTrainer(
        model or llama(),
        _mean_token,
        trl.GRPOConfig(**arguments(folder, device, **options)),
        datasets.Dataset.from_dict({"prompt": texts(8)}),
        processing_class=tokenizer(),
        peft_config=adapter,
    )


LEAN = {"bf16": True, "gradient_checkpointing": True}
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {
        "num_blocks": 64,
        "max_batch_tokens": 24,
        "use_cuda_graph": False,
    },
}
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
RUNS = {
    "sft": sft,
    "sft-lora": lambda *place: sft(*place, lora(0.1), **LEAN),
    "sft-packed": partial(sft, packing=True, max_length=12),
    "sft-fsdp2": partial(sft, **FSDP2),
    "plain": plain,
    "plain-streamed": partial(plain, streamed=True),
    "grpo": grpo,
    "grpo-lora": lambda *place: grpo(*place, lora(), beta=0.1, top_p=0.9, **LEAN),
    "grpo-continuous": lambda *place: grpo(*place, lora(), **LEAN, **CONTINUOUS),
    "grpo-reused": partial(grpo, num_iterations=2, loss_type="grpo", save_steps=2),
    "grpo-fsdp2": partial(grpo, **FSDP2),
}


def weights_of(trainer):
    weights = trainer.model.state_dict().items()
    return {name: (each.full_tensor() if isinstance(each, DTensor) else each).cpu() for name, each in weights}


def _with_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators, though torch's FSDP2 runs on the CPU too."""
    initialize = accelerate.state.AcceleratorState.__init__

    def initialize_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    return mock.patch.object(accelerate.state.AcceleratorState, "__init__", initialize_with_fsdp)


def main(device, folder, *names):
    """Saves each run's last weights. A name that ends in "+" resumes from the checkpoint of 2 ranks."""
    if device == "cuda":
        os.environ["LOCAL_RANK"] = "0"  # The ranks share one GPU.
    warnings.simplefilter("ignore")
    for name in names:
        run = name.removesuffix("+")
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # A run under FSDP2 leaves it set.
        with _with_fsdp_on_the_cpu() if device == "cpu" else nullcontext(), redux.invariant(strict=True):
            trainer = prepare(RUNS[run](Path(folder, f"{name}-{RANKS}"), device))
            assert trainer.args.world_size == RANKS
            assert trainer.is_fsdp_enabled == run.endswith("fsdp2")
            checkpoint = Path(folder, f"{run}-2", f"checkpoint-{trainer.args.save_steps}")
            trainer.train(None if name == run else str(checkpoint))
        torch.save(weights_of(trainer), Path(folder, f"{name}-{RANKS}-{os.environ['RANK']}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
