"""A policy small enough to train in seconds, with no download."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast  # type: ignore[attr-defined]

from .task import Policy


def build_tiny_policy(words: list[str]) -> Policy:
    """Build a random two-layer Llama of width 64 and its tokenizer. A word's token id is its index in `words`."""
    words = [*words, "<eos>", "<pad>"]
    backend = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return LlamaForCausalLM(config), tokenizer
