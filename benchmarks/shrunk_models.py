"""Builds a tiny model with random weights for any causal language model of `transformers`.

It keeps what is particular to the architecture, such as its types of layer, and shrinks every size. Windows
become so short that they slide, and soft caps so low that they matter.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WINDOW = 23

_LAYERS, _VOCABULARY, _MOST_PARAMETERS = (
    4,
    320,
    400_000_000,
)  # Gemma 3n's vision tower comes from timm, and does not shrink.
# Each value is given to those of its names that a config has.
_NAMES_BY_VALUE: dict[Any, str] = {
    _VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    _LAYERS: """
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_encoder_layers num_blocks depth num_attention_heads n_head n_heads num_heads
        decoder_attention_heads encoder_attention_heads num_decoder_attention_heads
        num_encoder_attention_heads swa_num_attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_value_heads
    """,
    128: """
        hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size attention_hidden_size lru_width mamba_d_ssm
        adapter_in_dim adapter_out_dim adapter_input_size
    """,
    96: """
        intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size mlp_intermediate_size feed_forward_size
    """,
    48: """
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank
    """,
    32: """
        head_dim global_head_dim v_head_dim swa_head_dim swa_v_head_dim kv_channels d_head dim_head
        index_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head index_topk
        index_n_heads
    """,
    16: """
        qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_d_state state_size
        ssm_state_size chunk_size mamba_chunk_size
    """,
    8: "mamba_n_heads mamba_num_heads",
    2: """
        num_key_value_heads num_global_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk
        moe_k top_k_experts linear_num_key_heads zero_expert_num o_groups indexer_n_heads
    """,
    1: """
        n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_codebooks indexer_kv_heads
        index_num_heads
    """,
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    2.5: "attn_logit_softcapping",
}
_SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_SIZES |= {"is_decoder": True, "use_sliding_window": True, "max_window_layers": 2}
_NEEDED = (
    "num_key_value_heads",
    "head_dim",
    "n_group",
    "topk_group",
    "indexer_n_heads",
    "indexer_kv_heads",
)  # These are set even where the default is None.
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
_ZAMBA = {"attention_hidden_size": 256, "attention_head_dim": 64, "num_key_value_heads": 4, "kv_channels": 32}
# These configs give a name another meaning, or have defaults that do not run.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "num_experts": 4},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 300, "patch_in_forward": False},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"global_head_dim": 64},
    "gemma4_unified_text": {"global_head_dim": 64, "num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_head_dim": 32, "indexer_budget": 32, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def _sizes_for(config: Any) -> dict[str, Any]:
    """Returns the arguments that shrink a default config, and those of the configs inside it."""
    defaults = config.to_dict()
    sizes: dict[str, Any] = {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, default in defaults.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            sizes[name] = {"model_type": inner.model_type, **_sizes_for(inner)}
        elif name in _SIZES and (default is not None or "expert" in name or name in _NEEDED):
            sizes[name] = [_SIZES[name]] * _LAYERS if isinstance(default, list) else _SIZES[name]
        elif name.endswith("token_id") and default is not None:
            sizes[name] = default if isinstance(default, int) and default < 8 else 3
        elif isinstance(default, list) and len(default) == layers and "idx" not in name and "ids" not in name:
            kinds = [kind for index, kind in enumerate(default) if kind not in default[:index]]
            sizes[name] = list(itertools.islice(itertools.cycle(kinds), _LAYERS))
    if "qk_rope_head_dim" in sizes and "kv_lora_rank" in sizes:  # Latent attention has no groups of heads.
        sizes["num_key_value_heads"] = _SIZES["num_attention_heads"]
        sizes.pop("head_dim", None)
    return sizes | _EXCEPTIONS.get(config.model_type, {})


def shrunk_model(name: str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """Returns a model on the CPU of the architecture that `transformers` calls `name`."""
    config_class, build = transformers.CONFIG_MAPPING[name], transformers.AutoModelForCausalLM.from_config
    if name.startswith("musicgen"):  # Its language model is only the decoder of what the name stands for.
        model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
        config_class, build = model_class.config_class, model_class._from_config
    config = config_class(**_sizes_for(config_class()))
    with torch.device("meta"):
        if (size := build(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = build(config, dtype=dtype, **options).eval()
    with torch.no_grad():  # Some weights start as zeros, which would hide a whole layer.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model
