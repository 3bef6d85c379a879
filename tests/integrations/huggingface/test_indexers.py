"""Sparse attention picks the same keys in every way, also among keys with equal scores."""

import pytest
import torch
import transformers
from language_models import draw_tokens, packed_row, tiny
from support import assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops import huggingface
from torch_reduce_ops._integrations.huggingface.layers import is_indexer


def with_ties(name, picks, device="cpu"):
    """Returns a model whose indexers have one head that counts, so that half of their scores are zero."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this version lacks the model")
    model = tiny(name, device)
    indexers = list(filter(is_indexer, model.modules()))
    assert indexers
    for indexer in indexers:
        if hasattr(indexer, "index_topk"):
            indexer.index_topk = picks
            indexer.weights_proj.weight.data[1:] = 0
        else:
            indexer.token_budget = picks * indexer.compress_ratio
    return model


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "qwen4_text"])
@pytest.mark.parametrize("picks", [4, 31, 32])
def test_tied_scores_hold_in_every_way(device, name, picks):
    with redux.invariant(strict=True):
        report = huggingface.verify(with_ties(name, picks, device), length=70)
    assert not any(report.mismatches.values()) and not any(report.uncovered.values()), str(report)


@torch.no_grad()
def test_compiled_code_takes_the_same_ties():
    model = with_ties("deepseek_v32", 4)
    tokens = draw_tokens(model, 1, 40)
    with redux.invariant(strict=True):
        compiled = torch.compile(model, backend="eager")
        assert_same_bits(compiled(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)


@pytest.mark.parametrize("name", ["deepseek_v32", "qwen4_text"])
def test_only_a_checkpointed_backward_outside_invariant_raises(name):
    model = with_ties(name, 4).train()
    _, packed = packed_row(model)

    @redux.invariant(strict=True)
    def loss():
        return model(**packed, labels=packed["input_ids"], use_cache=False).loss

    loss().backward()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(RuntimeError, match="inside torch_reduce_ops"):
        loss().backward()
