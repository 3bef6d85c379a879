"""What the adapter cannot vouch for warns, raises under `strict`, and shows in an audit."""

import functools
import sys
import types
import warnings

import pytest
import torch
from language_models import (
    LENGTH,
    draw_tokens,
    generate_batch,
    packed_row,
    padded_batch,
    positions_of,
    shrunk_model,
    tiny,
    transformers,
)
from support import assert_same_bits, run_python
from transformers.models.llama import modeling_llama

import torch_reduce_ops as redux


@torch.no_grad()
def assert_noticed(name, run):
    with redux.invariant(strict=True), pytest.raises(RuntimeError, match=f"does not vouch for {name}: "):
        run()
    with redux.invariant(), pytest.warns(RuntimeWarning) as caught:
        run()
    assert any(f"does not vouch for {name}: " in str(warning.message) for warning in caught)
    with redux.audit() as report:
        run()
    assert name in report.uncovered
    with redux.invariant(strict=True, allow=report.uncovered):
        run()


@pytest.mark.parametrize(
    ("model", "name"), [("mpt", "MptAttention"), ("xlstm", "xLSTMModel"), ("doge", "DogeAttention")]
)
def test_a_model_with_code_of_its_own(model, name):
    model = tiny(model, implementation="eager")
    assert_noticed(f"transformers::{name}", lambda: model(draw_tokens(model, 1, 16), use_cache=False))


def test_a_compiled_model_with_code_of_its_own(fresh_compiler):
    model = tiny("mpt").transformer
    compiled = torch.compile(model, backend="eager")
    with redux.invariant(strict=True), pytest.raises(RuntimeError, match="transformers::MptAttention"):
        compiled(draw_tokens(model, 1, 9))


@pytest.mark.parametrize("origin", ["the user", "transformers"])
def test_an_attention_function_with_another_formula_is_kept(monkeypatch, origin):
    original = modeling_llama.eager_attention_forward

    def eager_with_sharper_scores(module, query, *args, **kwargs):
        return original(module, query * 2, *args, **kwargs)

    if origin == "transformers":
        eager_with_sharper_scores.__module__ = original.__module__
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_with_sharper_scores)
    model = tiny("llama", implementation="eager")
    tokens = draw_tokens(model, 1, 9)
    assert_noticed("transformers::LlamaAttention", lambda: model(tokens))
    with redux.invariant(allow=["transformers::LlamaAttention"]):
        ours = model(tokens).logits
    torch.testing.assert_close(ours, model(tokens).logits, atol=1e-4, rtol=0)


def test_a_layer_from_another_package(monkeypatch):
    package = types.ModuleType("fast_kernels")
    package.__file__ = "/lib/site-packages/fast_kernels/__init__.py"
    monkeypatch.setitem(sys.modules, "fast_kernels", package)
    exec("def forward(layer, x): return x * layer.weight", vars(package))
    model = tiny("llama")
    model.model.norm.forward = types.MethodType(package.forward, model.model.norm)
    assert_noticed("fast_kernels::LlamaRMSNorm", lambda: model(draw_tokens(model, 1, 9)))


@pytest.mark.skipif("dory" not in transformers.CONFIG_MAPPING, reason="this transformers has no Dory")
def test_loops_that_share_one_cache():
    model = tiny("dory")
    with redux.invariant(strict=True):
        mismatches = redux.huggingface.verify(model, length=40).mismatches
    assert "decoded" in mismatches and not any(mismatches.values())
    model.config.recurrent_kv_cache_mode = "last_loop"
    assert_noticed("transformers::last_loop", lambda: model(draw_tokens(model, 1, 9)))


def leave_unwrapped(layer):
    pass


def wrap_as_a_trainer_does(layer):
    forward = layer.forward.__func__
    wrapper = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    layer.forward = types.MethodType(wrapper, layer)


def wrap_in_autocast(layer):
    accelerate = pytest.importorskip("accelerate")
    wrapper = torch.autocast("cpu", enabled=False)(layer.forward.__func__)
    layer.forward = types.MethodType(accelerate.utils.convert_outputs_to_fp32(wrapper), layer)


def wrap_in_a_hook(layer):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(layer, hooks.ModelHook())


@pytest.mark.parametrize("wrap", [leave_unwrapped, wrap_as_a_trainer_does, wrap_in_autocast, wrap_in_a_hook])
def test_a_kernel_from_the_hub(wrap):
    """A wrapper around `forward` is not mistaken for such a kernel, and does not hide one that it wraps."""
    model = tiny("llama")
    model._use_kernels = True
    wrap(model)
    with redux.invariant(strict=True):
        model(draw_tokens(model, 1, 9))
    norm = model.model.norm
    norm.forward = types.MethodType(lambda layer, x: x * layer.weight, norm)
    wrap(norm)
    assert_noticed("transformers::use_kernels", lambda: model(draw_tokens(model, 1, 9)))


def test_a_triton_kernel_that_a_model_launches(monkeypatch):
    jit = pytest.importorskip("triton.runtime.jit")
    monkeypatch.setattr(jit.JITFunction, "run", lambda *args, **kwargs: None)  # It then needs no GPU.

    def rotate(pointer):
        pass

    kernel, model = jit.JITFunction(rotate), tiny("llama")
    model.model.norm.register_forward_pre_hook(lambda layer, inputs: kernel[(1,)](inputs[0]))
    assert_noticed("triton::rotate", lambda: model(draw_tokens(model, 1, 9)))
    with redux.invariant(strict=True):
        kernel[(1,)](torch.ones(1))  # Outside a model, a program's own kernels are its own concern.


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_padding_that_shifts_the_positions(name):
    model = tiny(name)
    tokens, mask = padded_batch(model)
    assert_noticed("transformers::position_ids", lambda: model(tokens[:2], mask[:2]))
    slots = torch.arange(LENGTH)[None]
    assert_noticed("transformers::position_ids", lambda: model(tokens[:2], mask[:2], position_ids=slots))
    with redux.invariant(strict=True):
        model(tokens[2:3], mask[2:3])  # Padding on the right shifts nothing.


def test_a_gap_that_a_static_sliding_cache_cannot_hold():
    model = tiny("mistral")
    tokens, mask = (each[3:4, :40] for each in padded_batch(model))
    options = {"max_new_tokens": 2, "cache_implementation": "static", "eos_token_id": None}
    assert_noticed(
        "transformers::inner_padding", lambda: model.generate(tokens, attention_mask=mask, **options)
    )


def test_packing_that_we_cannot_keep_apart():
    model = tiny("llama")
    _, packed = packed_row(model)
    assert_noticed(
        "transformers::packing",
        lambda: model(**packed, past_key_values=transformers.StaticCache(model.config, max_cache_len=200)),
    )
    offsets = torch.tensor([0, 37, 128])
    assert_noticed("transformers::packing", lambda: model(packed["input_ids"], cu_seq_lens_q=offsets))


def test_a_logits_processor_that_counts_the_padding():
    model = tiny("llama")
    tokens, mask = (each[:2] for each in padded_batch(model))
    options = {"attention_mask": mask, "max_new_tokens": 1}
    assert_noticed(
        "transformers::logits_processor", lambda: model.generate(tokens, no_repeat_ngram_size=2, **options)
    )
    with redux.invariant(strict=True):
        model.generate(tokens, min_new_tokens=1, **options)


def test_positions_that_depend_on_the_length():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = tiny("llama").config
    config.rope_parameters, config.max_position_embeddings = rope, 32
    model = transformers.LlamaForCausalLM(config)
    with redux.invariant(strict=True):
        model(draw_tokens(model, 1, 32))
    assert_noticed("transformers::long_context", lambda: model(draw_tokens(model, 1, 33)))


@pytest.mark.parametrize("version", ["4.57.1", "5.16.0", "6.0.0.dev0"])
def test_an_unknown_version(monkeypatch, version):
    model = tiny("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    assert_noticed("transformers::version", lambda: model(draw_tokens(model, 1, 9)))


def test_a_missing_interface_of_continuous_batching_affects_only_that(monkeypatch):
    model = tiny("llama")
    monkeypatch.delattr(
        "transformers.generation.continuous_batching.continuous_api.is_flash_attn_2_available"
    )
    monkeypatch.setattr(model, "_supports_flash_attn", False)
    with redux.invariant(strict=True):
        model(draw_tokens(model, 1, 9))
    with redux.invariant(), pytest.warns(RuntimeWarning, match="lacks .*is_flash_attn_2_available"):
        tokens = generate_batch(model, [[5, 6, 7], [8]])
    assert tokens == generate_batch(model, [[5, 6, 7], [8]])


def test_generate_batch_under_autocast_is_noticed():
    model = tiny("llama")
    with redux.invariant(strict=True), torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(RuntimeError, match="autocast does not reach"):
            generate_batch(model, [[5, 6, 7], [8]])
        assert model.config._attn_implementation == "sdpa"


def test_checkpointed_dropout_needs_the_backward_inside():
    model = tiny("gpt2").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    tokens = draw_tokens(model, 2, 12)
    with redux.invariant(strict=True):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    with pytest.raises(RuntimeError, match="inside torch_reduce_ops"):
        loss.backward()


def test_a_manager_from_inside_does_not_run_outside():
    """It has no masks, so its requests would see each other."""
    model = tiny("llama")
    generation = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=64)
    with redux.invariant():
        manager = model.init_continuous_batching(generation, batching)
        manager.start()
        manager.add_request([5, 6, 7])
        assert len(manager.get_result(timeout=60).generated_tokens) == 2
    try:
        manager.add_request([5, 6, 7])
        assert "was made under torch_reduce_ops.invariant" in manager.get_result(timeout=60).error
    finally:
        manager.stop()


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@torch.no_grad()
def test_an_audit_changes_nothing_and_reports_nothing_that_invariant_mends(implementation):
    model = tiny("mistral", implementation=implementation)
    tokens, mask = padded_batch(model)
    padded = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions_of(mask)}
    for inputs in padded, packed_row(model)[1]:
        with redux.audit() as report:
            audited = model(**inputs).logits
        assert_same_bits(audited, model(**inputs).logits)
        assert not report.uncovered


def test_leaving_restores_everything():
    shrunk_model("llama")

    def attributes():
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.")]
        owners = [
            *modules,
            *(each for module in modules for each in vars(module).values() if type(each) is type),
        ]
        return {
            (id(owner), name): value
            for owner in owners
            for name, value in vars(owner).items()
            if callable(value)
        }

    before, registry = attributes(), dict(transformers.AttentionInterface())
    with redux.invariant(), warnings.catch_warnings(), redux.audit():
        inside = attributes()
    after = attributes()
    assert any(inside[key] is not value for key, value in before.items())
    assert all(after[key] is value for key, value in before.items())
    assert (
        "_call_impl" not in vars(transformers.PreTrainedModel)
        and dict(transformers.AttentionInterface()) == registry
    )


def test_a_patch_that_is_made_inside_outlasts_invariant(monkeypatch):
    """`SeededSampler` relies on that, if it is imported inside."""
    mixin = transformers.GenerationMixin
    monkeypatch.setattr(mixin, "_get_logits_processor", mixin._get_logits_processor)
    with redux.invariant():
        mixin._get_logits_processor = len
        with redux.invariant():
            assert mixin._get_logits_processor is len
    assert mixin._get_logits_processor is len


def test_transformers_may_be_imported_afterwards():
    run_python(
        script="""
        import sys, torch, torch_reduce_ops as redux
        redux.set_invariant(True, strict=True)
        assert "transformers" not in sys.modules
        from language_models import packed_row, tiny
        model = tiny("gpt_oss")
        sequences, packed = packed_row(model)
        assert torch.equal(model(**packed).logits[:, -20:], model(sequences[-1]).logits)
        """
    )
