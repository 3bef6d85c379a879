"""Models that show each query only its best keys, as DeepSeek-V3.2 does, hold or else warn."""

import pytest
import torch
import transformers
from language_models import draw_tokens, packed_row, padded_batch, positions_of, tiny
from support import assert_all_same_bits, assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops import huggingface
from torch_reduce_ops._integrations.huggingface.layers import INDEXED_ATTENTION, MASK_FROM_INDICES

if not hasattr(transformers.masking_utils, MASK_FROM_INDICES):
    pytest.skip("this version gives such layers an ordinary mask", allow_module_level=True)

# The first picks single tokens, and the second groups of them.
one_of_each_sort = pytest.mark.parametrize("name", ["deepseek_v32", "qwen4_text"])


@pytest.mark.parametrize("name", INDEXED_ATTENTION)
def test_it_holds_in_every_way(device, name):
    with redux.invariant(strict=True):
        report = huggingface.verify(tiny(name, device), length=60)
    assert not any(report.mismatches.values()) and not any(report.uncovered.values()), str(report)
    assert {"packed", "padded in the middle", "decoded", "static cache"} <= report.mismatches.keys()


@one_of_each_sort
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_static_cache_with_padding_anywhere(device, name, implementation):
    model = tiny(name, device, implementation)
    tokens, mask = padded_batch(model)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with redux.invariant(strict=True):
        batch = model.generate(tokens[3:], attention_mask=mask[3:], cache_implementation="static", **options)
        alone = model.generate(tokens[4:, mask[4] == 1], **options)
    assert_all_same_bits([step[1:] for step in batch.logits], alone.logits)


@one_of_each_sort
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(name, is_packed, use_reentrant):
    model = tiny(name).train()
    tokens, mask = padded_batch(model)
    padded = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions_of(mask)}
    call = packed_row(model)[1] if is_packed else padded

    def gradients():
        model.zero_grad()
        model(**call, use_cache=False).logits.square().sum().backward()
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    with redux.invariant(strict=True):
        expected = gradients()
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert_all_same_bits(gradients(), expected)


@one_of_each_sort
@torch.no_grad()
def test_a_packed_row_with_offsets(name):
    model = tiny(name)
    sequences, packed = packed_row(model)
    offsets = torch.tensor([0, *(sequence.shape[1] for sequence in sequences)]).cumsum(0).int()
    with redux.invariant(strict=True):
        alone = torch.cat([model(sequence).logits for sequence in sequences], 1)
        assert_same_bits(model(**packed, cu_seq_lens_q=offsets, use_cache=False).logits, alone)


@torch.no_grad()
def test_what_it_cannot_mend_is_noticed():
    model = tiny("deepseek_v32")
    tokens, positions = draw_tokens(model, 2, 12), (torch.arange(12) % 6).expand(2, 12)
    mask = (torch.arange(12) >= 3).expand(2, 12).long()
    with redux.invariant(strict=True):
        with pytest.raises(RuntimeError, match="transformers::packing"):
            model(tokens, position_ids=positions)
        with pytest.raises(RuntimeError, match="transformers::packing"):
            model(tokens[:1], position_ids=positions[:1], attention_mask=mask[:1].flip(1))
        with pytest.raises(RuntimeError, match="transformers::position_ids"):
            model(tokens, attention_mask=mask)
        with pytest.raises(RuntimeError, match="transformers::position_ids"):
            model(tokens, attention_mask=mask, position_ids=torch.arange(12)[None])
        with pytest.raises(RuntimeError, match="does with `indices`"):
            tiny("deepseek_v32", implementation="flash_attention_2")(tokens)
