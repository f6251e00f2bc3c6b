"""Tiny random models with peaked logits: near-uniform ones would hide bugs in the LM head."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 97
EOS_TOKEN_ID = PAD_TOKEN_ID = 1

_BASE_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.25,
    "bos_token_id": 0,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": PAD_TOKEN_ID,
}
_MOE_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR_ATTENTION_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
FAMILY_CONFIGS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "head_dim": None, "num_key_value_heads": None},
    "qwen3_moe": _MOE_CONFIG | {"router_aux_loss_coef": 0.0},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 2.0},
    "phi": {},
    "gemma2": {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "qwen3_5_text": _LINEAR_ATTENTION_CONFIG,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {"head_dim": None, "num_key_value_heads": None},
    "mamba": {"head_dim": None, "num_key_value_heads": None, "state_size": 4},
}


def make_tokenizer():
    words = ["<bos>", "<eos>", *(f"w{token_id}" for token_id in range(2, VOCAB_SIZE))]
    backend = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "<bos>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>")


def make_tiny_model(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    options = _BASE_CONFIG | FAMILY_CONFIGS.get(family, {}) | overrides
    attention = options.pop("attn_implementation", None)
    config = AutoConfig.for_model(family, **{key: value for key, value in options.items() if value is not None})
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model


def make_short_completion_model(seed=0):
    """Return a model that samples EOS with a probability of about 0.2, so that completion lengths vary."""
    model = make_tiny_model("phi", seed, num_hidden_layers=1)
    model.lm_head.bias.data[EOS_TOKEN_ID] = 4.5
    return model
