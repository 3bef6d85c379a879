"""`prepare` keeps the stock trainer's gradients, matches GRPO's sampler, and refuses what it cannot keep."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
import trl
from language_models import tiny

import torch_reduce_ops as redux
from torch_reduce_ops.huggingface import _sampler, prepare, tp_plan

from . import runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def losses_and_gradients(trainer):
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append([each.grad.clone() for each in model.parameters() if each.requires_grad])

    trainer.add_callback(Recorder)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:-1]], gradients


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 12}], ids=["padded", "packed"])
def test_sft_has_the_stock_losses_and_gradients(tmp_path, options):
    make = partial(runs.sft, tmp_path, "cpu", dropout=0.0, optim="sgd", **options)
    expected = losses_and_gradients(make())
    torch.testing.assert_close(losses_and_gradients(prepare(make())), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("name", "loss_type"), [("llama", "dapo"), ("qwen3_moe", "grpo")])
def test_grpo_has_the_stock_losses_and_gradients_for_the_same_rollouts(tmp_path, name, loss_type):
    def complete(trainer, prompt_ids, *_):
        draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))
        return [draw(2, 27, (length,)).tolist() for length in draw(1, 9, (len(prompt_ids),))], None, None

    def make():
        torch.manual_seed(0)
        # An auxiliary loss depends on which rollouts share a microbatch, so here all of them do.
        batches = (
            {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1} if "moe" in name else {}
        )
        options = {"optim": "sgd", "loss_type": loss_type, "max_grad_norm": 0, "max_steps": 2, **batches}
        return runs.grpo(tmp_path, "cpu", model=tiny(name), **options)

    with mock.patch.object(trl.GRPOTrainer, "_generate_single_turn", complete):
        expected = losses_and_gradients(make())
        torch.testing.assert_close(losses_and_gradients(prepare(make())), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("sampler", [{}, runs.CONTINUOUS], ids=["generate", "continuous"])
@pytest.mark.parametrize("is_lean", [False, True], ids=["float32", "bfloat16-lora-checkpointing"])
def test_grpos_log_probs_are_the_samplers(tmp_path, device, sampler, is_lean):
    options = copy.deepcopy(sampler) | ({"adapter": runs.lora(), **runs.LEAN} if is_lean else {})
    trainer = prepare(runs.grpo(tmp_path, device, max_steps=2, **options))
    sampled, scored, sample, score = set(), [], _sampler.sample, trainer._get_per_token_logps_and_entropies

    def record_sample(scores, *keys):
        tokens = sample(scores, *keys)
        log_probs = scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        sampled.update(zip(tokens.tolist(), log_probs.tolist(), strict=True))
        return tokens

    def record_score(model, tokens, mask, length, **others):
        results, is_token = score(model, tokens, mask, length, **others), mask[:, -length:].bool()
        scored.extend(zip(tokens[:, -length:][is_token].tolist(), results[0][is_token].tolist(), strict=True))
        return results

    trainer._get_per_token_logps_and_entropies = record_score
    with mock.patch.object(_sampler, "sample", record_sample), redux.invariant(strict=True):
        trainer.train()
    assert len(set(scored)) > 100 and not set(scored) - sampled


def test_both_samplers_draw_the_same_rollouts(tmp_path):
    trainers = [prepare(runs.grpo(tmp_path, "cpu", max_steps=2, **each)) for each in ({}, runs.CONTINUOUS)]
    first, second = (losses_and_gradients(trainer)[1] for trainer in trainers)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_workers_and_evaluation_change_nothing(tmp_path):
    alone, busy = (prepare(runs.plain(tmp_path, "cpu", dataloader_num_workers=workers)) for workers in (0, 2))
    busy.eval_dataset, busy.args.eval_strategy, busy.args.eval_steps = busy.train_dataset, "steps", 1
    for trainer in alone, busy:
        assert prepare(trainer) is trainer
        trainer.train()
    assert any("eval_loss" in entry for entry in busy.state.log_history) and not redux.is_invariant()
    torch.testing.assert_close(runs.weights_of(busy), runs.weights_of(alone), atol=0, rtol=0)


def test_a_mixture_of_experts_resumes_with_its_experts(tmp_path):
    def train(checkpoint=None):
        torch.manual_seed(0)
        trainer = runs.plain(tmp_path, "cpu", model=tiny("qwen3_moe"), max_steps=2, save_steps=1)
        prepare(trainer).train(checkpoint)
        return runs.weights_of(trainer)

    expected = train()
    torch.testing.assert_close(train(str(tmp_path / "checkpoint-1")), expected, atol=0, rtol=0)


def test_evaluation_may_steer_training_only_on_one_rank(tmp_path):
    trainer = runs.plain(tmp_path, "cpu")
    trainer.args.load_best_model_at_end = True
    prepare(trainer)
    with mock.patch.object(type(trainer.args), "world_size", 2), pytest.raises(ValueError, match="load_best"):
        trainer.train()


def test_an_error_in_a_step_leaves_the_trainer_usable(tmp_path):
    trainer = prepare(runs.sft(tmp_path, "cpu"))
    with mock.patch.object(trl.SFTTrainer, "compute_loss", side_effect=KeyError), pytest.raises(KeyError):
        trainer.train()
    assert trainer.args.gradient_accumulation_steps == 6 and not redux.is_invariant()
    assert trainer.train().global_step == 4


@pytest.mark.parametrize(
    ("setting", "options", "attributes"),
    [
        ("DeepSpeed", {}, {"is_deepspeed_enabled": True}),
        ("FSDP1", {}, {"is_fsdp_enabled": True}),
        ("use_vllm", {}, {"use_vllm": True}),
        ("reward_funcs", {}, {"reward_funcs": [torch.nn.Dropout()]}),
        ("rollout_func", {}, {"rollout_func": print}),
        ("ignore_data_skip", {"ignore_data_skip": True}, {}),
        ("top_entropy_quantile", {"top_entropy_quantile": 0.2}, {}),
        ("gradient_accumulation_steps", {"steps_per_generation": 9}, {}),
        ("disable_dropout", {"adapter": runs.lora(0.1)}, {}),
    ],
)
def test_a_setting_that_cannot_be_reproduced_is_named(tmp_path, setting, options, attributes):
    trainer = runs.grpo(tmp_path, "cpu", **options)
    vars(trainer).update(attributes)
    with pytest.raises(ValueError, match=setting):
        prepare(trainer)
    assert type(trainer) is trl.GRPOTrainer


def test_a_version_whose_hooks_have_moved_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(trl.GRPOTrainer, "_generate_single_turn")
    with pytest.raises(ValueError, match=f"trl {trl.__version__}.*_generate_single_turn"):
        prepare(runs.grpo(tmp_path, "cpu"))


def test_a_checkpoint_from_the_middle_of_a_batch_of_rollouts_is_refused(tmp_path):
    make = partial(runs.grpo, tmp_path, "cpu", num_iterations=2, save_steps=1, max_steps=2)
    prepare(make()).train()
    with pytest.raises(ValueError, match="resume_from_checkpoint"):
        prepare(make()).train(str(tmp_path / "checkpoint-1"))


def test_resuming_without_the_synced_reference_model_is_refused(tmp_path):
    prepare(runs.grpo(tmp_path, "cpu", max_steps=1)).train()
    trainer = runs.grpo(tmp_path, "cpu")
    trainer.args.sync_ref_model = True
    with pytest.raises(ValueError, match="sync_ref_model"):
        prepare(trainer).train(str(tmp_path / "checkpoint-1"))


def test_other_things_than_trainers_and_dense_models_are_refused():
    with pytest.raises(TypeError, match="takes a Trainer"):
        prepare(runs.llama())
    with pytest.raises(TypeError, match="model of transformers"):
        tp_plan("llama")
    with pytest.raises(ValueError, match="no tp_plan"):
        tp_plan(transformers.GPT2Config())
    model = runs.llama()
    model.tp_plan = {"model.layers.*.mlp.up_proj": "packed_colwise"}
    with pytest.raises(ValueError, match="packed_colwise"):
        tp_plan(model)
