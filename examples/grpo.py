"""Counts the tokens whose log-prob in GRPO's loss differs from the sampler's, without and with `prepare`.

It takes one step with SmolLM2 and LoRA, and needs the packages `trl` and `peft`.
"""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from torch_reduce_ops.huggingface import prepare

PROMPTS = ["Paris is", "The order in which floating-point numbers are added"]


class CountingTrainer(GRPOTrainer):  # type: ignore[misc]
    """Records the sampler's log-probs, and compares them with the trainer's. It changes neither."""

    differing = compared = 0

    def _generate_single_turn(self, *args: Any) -> Any:
        steps: list[torch.Tensor] = []

        def record(_layer: Any, _inputs: Any, logits: torch.Tensor) -> None:
            steps.append(logits[:, -1].float().log_softmax(-1))

        with self.model.get_output_embeddings().register_forward_hook(record):
            completions = super()._generate_single_turn(*args)[0]
        log_probs = [
            [steps[step][row, token].item() for step, token in enumerate(tokens)]
            for row, tokens in enumerate(completions)
        ]
        return completions, log_probs, None

    def compute_loss(self, model: Any, inputs: Any, **options: Any) -> Any:
        tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        is_token = inputs["completion_mask"].bool()
        scored = self._get_per_token_logps_and_entropies(model, tokens, mask, is_token.shape[1])[0]
        self.differing += int((scored != inputs["sampling_per_token_logps"])[is_token].sum())
        self.compared += int(is_token.sum())
        return super().compute_loss(model, inputs, **options)


def distinct_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(set(tokens))) for tokens in completion_ids]


def new_trainer(folder: str) -> Any:
    config = GRPOConfig(
        folder,
        max_steps=1,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=12,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = CountingTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        distinct_tokens,
        config,
        Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, trainer in ("without", new_trainer(folder)), ("with", prepare(new_trainer(folder))):
            trainer.train()
            print(f"{name} prepare: {trainer.differing} of {trainer.compared} log-probs differ")
    assert trainer.differing == 0
