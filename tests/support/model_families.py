"""A tiny random model of any family that transformers ships."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .models import EOS_TOKEN_ID, VOCAB_SIZE

# Each tiny value, with the space-separated config fields that are set to it.
CONFIG_FIELDS_BY_VALUE = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff ffn_hidden_size d_inner "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    16: "head_dim global_head_dim kv_channels moe_intermediate_size shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank v_head_dim expert_ffn_hidden_size hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim mamba_chunk_size chunk_size d_head "
    "moe_shared_expert_intermediate_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window mamba_d_state state_size ssm_state_size",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads mamba_n_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace n_groups",
    0.15: "initializer_range init_std",
}
OTHER_CONFIG_VALUES = {
    "pad_token_id": EOS_TOKEN_ID,
    "eos_token_id": EOS_TOKEN_ID,
    "bos_token_id": 0,
    "is_decoder": True,
    "router_aux_loss_coef": 0.0,
}
OTHER_CONFIG_VALUES |= {
    "mamba_d_head": 32,
    "num_kv_shared_layers": 0,
    "router_jitter_noise": 0.0,
    "input_jitter_noise": 0.0,
}
TINY_CONFIG_VALUES = {
    name: value for value, names in CONFIG_FIELDS_BY_VALUE.items() for name in names.split()
} | OTHER_CONFIG_VALUES

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# With few indexer heads many scores are exactly 0, and the model then breaks those ties by the width of the batch.
_QWEN4 = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_QWEN4 |= {"indexer_compress_ratio": 2, "hc_lowrank": 8, "ngram_vocab_size_base": 200, "split_ngram_parts": 1}
_DOTS3 = {"index_n_heads": 32, "index_topk": 8, "shared_experts_intermediate_size": 16, "per_layer_config": {}}
_DOTS3 |= {"head_dim": 16}
_BLT_SUB_CONFIG = {"hidden_size_global": 64, "intermediate_size": 48}
# Sizes that constrain each other, and values that a default config leaves unset.
FAMILY_OVERRIDES = {
    "bailing_hybrid": {"num_expert_group": 1, "layer_group_size": 2},
    "blt": {"encoder_hash_byte_group_vocab": 50, "encoder_config": _BLT_SUB_CONFIG, "decoder_config": _BLT_SUB_CONFIG},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config": _DOTS3,
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64, "pyramid_num_routed": [-1] * 4},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 16},
    },
    "dots3_note_text": _DOTS3,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4, "window_size": 8},
    "kimi_linear": {"linear_num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1, "layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def make_tiny_config_kwargs(config):
    """Return the constructor arguments for a tiny version of `config`, without dropout."""
    values = {name: value for name, value in config.to_dict().items() if not isinstance(value, list | tuple)}
    options = {name: TINY_CONFIG_VALUES[name] for name in values.keys() & TINY_CONFIG_VALUES.keys()}
    options |= {name: 0.0 for name, x in values.items() if "drop" in name and isinstance(x, float)}
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            options[name] = make_tiny_config_kwargs(sub_config) | (
                {"model_type": sub_config.model_type} if sub_config.model_type else {}
            )
    return options


def build_tiny_family_model(family):
    default = AutoConfig.for_model(family)
    options = make_tiny_config_kwargs(default)
    for name, value in copy.deepcopy(FAMILY_OVERRIDES.get(family, {})).items():
        options[name] = options.get(name, {}) | value if name in default.sub_configs else value
    config = AutoConfig.for_model(family, **options)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > 3e7:
            raise ValueError(f"The shrunk `{family}` model still has more than 30 million parameters.")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).float()
