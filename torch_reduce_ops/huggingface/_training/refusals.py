"""Raises a ValueError for the settings of a trainer that `prepare` cannot make reproducible."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import EarlyStoppingCallback

_DEPENDS_ON_RANKS = "its result depends on the number of ranks"
_OWN_SUMS = "it sums the gradients in an order of its own"
_STEERED_BY_EVALUATION = "it acts on the metrics of evaluation, which depend on the number of ranks"
_STEERED_SCHEDULES = "reduce_lr_on_plateau", "greedy"

Refusal = tuple[Any, str, str]  # Whether it applies, the setting's name, and the reason.


def _trl_classes(trainer: Any) -> list[type]:
    return [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]


def is_trl_trainer(trainer: Any, *names: str) -> bool:
    """Whether the trainer's nearest class from TRL has one of the names. It does not import TRL."""
    return any(base.__name__ in names for base in _trl_classes(trainer)[:1])


def _refuse(refusals: Iterable[Refusal]) -> None:
    for applies, setting, reason in refusals:
        if applies:
            raise ValueError(f"prepare cannot make training with {setting} reproducible: {reason}")


def check_hooks(trainer: Any, hooks: Mapping[str, Iterable[str]]) -> None:
    """Raises unless `transformers` or TRL defines each method, with at least the given parameters."""
    stock = [base for base in type(trainer).__mro__ if base.__module__.startswith(("trl.", "transformers."))]
    for name, parameters in hooks.items():
        methods = [vars(base)[name] for base in stock if name in vars(base)]
        if not any(set(parameters) <= inspect.signature(method).parameters.keys() for method in methods):
            packages = dict.fromkeys(base.__module__.partition(".")[0] for base in stock)
            versions = " and ".join(f"{package} {version(package)}" for package in packages)
            _refuse([(True, versions, f"the trainer has no method {name}({', '.join(parameters)})")])


def check_trainer(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    parallelism = accelerator.parallelism_config
    steering = {
        "load_best_model_at_end": args.load_best_model_at_end,
        f"lr_scheduler_type={args.lr_scheduler_type.value}": args.lr_scheduler_type in _STEERED_SCHEDULES,
        "ReduceLROnPlateau": isinstance(trainer.lr_scheduler, ReduceLROnPlateau),
        "EarlyStoppingCallback": any(
            isinstance(callback, EarlyStoppingCallback) for callback in trainer.callback_handler.callbacks
        ),
    }
    has_statistics = any(getattr(module, "track_running_stats", False) for module in trainer.model.modules())
    _refuse(
        [
            (trainer.is_deepspeed_enabled, "DeepSpeed", _OWN_SUMS),
            (trainer.is_fsdp_enabled and not accelerator.is_fsdp2, "FSDP1", f"{_OWN_SUMS}. Use FSDP2"),
            (args.n_gpu > 1, "DataParallel", f"{_OWN_SUMS}. Start one process for each GPU"),
            (args.ddp_static_graph, "ddp_static_graph", _OWN_SUMS),
            (
                "lomo" in args.optim or "layerwise" in args.optim,
                f"optim={args.optim.value}",
                "it steps in the backward",
            ),
            (
                parallelism
                and args.world_size not in (parallelism.dp_replicate_size, parallelism.dp_shard_size),
                "this parallelism_config",
                "all ranks must replicate the model, or all must shard it with FSDP2",
            ),
            (args.use_liger_kernel, "use_liger_kernel", "Liger's kernels have orders of their own"),
            (args.auto_find_batch_size, "auto_find_batch_size", "its result depends on the free memory"),
            (not args.dataloader_in_order, "dataloader_in_order=False", "its order depends on timing"),
            (args.ignore_data_skip, "ignore_data_skip", "a resumed run would see other data"),
            (accelerator.split_batches, "split_batches", _DEPENDS_ON_RANKS),
            (args.train_sampling_strategy == "batch_rebalance", "batch_rebalance", _DEPENDS_ON_RANKS),
            (
                getattr(trainer.data_collator, "seed", None) is not None,
                "a data_collator that has a seed",
                "its draws depend on what its rank has loaded before. Leave the seed out",
            ),
            *(
                (applies and args.world_size > 1, f"{setting} on several ranks", _STEERED_BY_EVALUATION)
                for setting, applies in steering.items()
            ),
            (
                has_statistics and args.world_size > 1,
                "track_running_stats on several ranks",
                "each rank's batch norms would keep other statistics",
            ),
            (
                _trl_classes(trainer) and not is_trl_trainer(trainer, "SFTTrainer", "GRPOTrainer"),
                type(trainer).__name__,
                "of TRL's trainers, it knows only SFTTrainer and GRPOTrainer",
            ),
        ]
    )


def _has_dropout(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
    return isinstance(rate, float) and rate > 0


def check_grpo(trainer: Any) -> None:
    args, is_continuous = trainer.args, trainer.use_transformers_continuous_batching
    samples_alone = "it samples without our kernels and seeds"
    reward_models = [function for function in trainer.reward_funcs if isinstance(function, nn.Module)]
    periods = args.gradient_accumulation_steps, args.steps_per_generation * trainer.num_iterations
    _refuse(
        [
            (trainer.use_vllm, "use_vllm", "vLLM samples with kernels of its own"),
            (trainer.rollout_func, "rollout_func", samples_alone),
            (
                trainer.tools or trainer.environment_factories,
                "tools or environments",
                "their turns have no seeds",
            ),
            (args.top_entropy_quantile < 1, "top_entropy_quantile", _DEPENDS_ON_RANKS),
            (args.use_adaptive_entropy, "use_adaptive_entropy", _DEPENDS_ON_RANKS),
            (
                any(map(_has_dropout, trainer.model.modules())),
                "dropout in GRPO",
                "sampling and scoring would drop other values. Pass disable_dropout=True, and set the "
                "attention_dropout of the model's config to 0",
            ),
            (
                any(model.training and any(map(_has_dropout, model.modules())) for model in reward_models),
                "dropout in reward_funcs",
                "a reward would depend on its batch. Call eval() on the reward model",
            ),
            (
                max(periods) % min(periods),
                "these gradient_accumulation_steps",
                "they must divide steps_per_generation * num_iterations, or be a multiple of it",
            ),
            (
                is_continuous and trainer.is_fsdp_enabled and args.world_size > 1,
                "use_transformers_continuous_batching under FSDP2",
                "the ranks would not run the model equally often",
            ),
        ]
    )


def check_start(trainer: Any, microbatch: int) -> None:
    """Raises if a GRPO run that resumes at this microbatch needs something that a checkpoint lacks."""
    _refuse(
        [
            (
                microbatch % (trainer.args.steps_per_generation * trainer.num_iterations),
                "this resume_from_checkpoint",
                "it was saved midway through a batch of rollouts, which it does not hold. Change save_steps",
            ),
            (
                microbatch and trainer.args.sync_ref_model,
                "resume_from_checkpoint and sync_ref_model",
                "a checkpoint does not hold the reference model",
            ),
        ]
    )
