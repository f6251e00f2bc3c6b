from pathlib import Path

import datasets
import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def write_config():
    """A function that writes its argument to a config file and returns the `--config` flags for that file."""

    def write_config_file(text):
        Path("run.yaml").write_bytes(text.encode())
        return ["--config", "run.yaml"]

    return write_config_file


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """The directory of a tiny random chat model, with one token for each byte and a context of 32,768."""
    directory = tmp_path_factory.mktemp("model")
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Qwen2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=0, **sizes)
    Qwen2ForCausalLM(config).save_pretrained(directory)
    return str(directory)
