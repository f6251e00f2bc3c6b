"""Through `train()` and `evaluate()`, the trainer samples what upstream samples."""

import copy
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template
from trl.trainer import grpo_trainer

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.rollouts.fast_sampling.decoder import DynamicDecoder
from trl_entropy.rollouts.fast_sampling.policy import POLICY_BY_DEVICE
from trl_entropy.rollouts.fast_sampling.selection import DecodingPath

from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import make_config, make_sampling_trainer
from ..update.test_trl_features import make_vision_model_and_processor
from .support import END_IDS, RECORDED, get_decoding_paths, get_fallback_messages

TEXTS = [{"prompt": " ".join(f"w{n + k}" for k in range(1 + n % 3))} for n in range(2, 10)]


@pytest.fixture(autouse=True)
def replay_toy_models(monkeypatch):
    monkeypatch.setitem(POLICY_BY_DEVICE, "cpu", RECORDED)


def train_and_evaluate(output_directory, model, upstream, rows=TEXTS, extras=None, **options):
    """Return the completions of two steps and an evaluation, and the mean fraction of slots that sampling saved."""
    completions = []
    saved_slot_counts = []
    call_decoder = DynamicDecoder.__call__

    def compute_reward(completion_ids, **_):
        completions.extend(completion_ids)
        return [float(ids[0] % 3) for ids in completion_ids]

    def count_saved_slots(decoder, **inputs):
        output = call_decoder(decoder, **inputs)
        if decoder._batch_size != 7:  # not the parity check
            saved_slot_counts.append(1 - len(decoder._sequences) / decoder._batch_size)
        return output

    defaults = {"max_steps": 2, "learning_rate": 0.01, "max_completion_length": 20}
    defaults |= {"generation_kwargs": {"eos_token_id": END_IDS}, "per_device_eval_batch_size": 8}
    model = copy.deepcopy(model)
    data = Dataset.from_list(rows)
    extras = {"processing_class": make_tokenizer()} | copy.deepcopy(extras or {})
    torch.manual_seed(0)
    config = make_config(output_directory, upstream, **defaults | options)
    trainer = (GRPOTrainer if upstream else EntropyGRPOTrainer)(
        model, compute_reward, config, data, data.take(2), **extras
    )
    with patch.object(DynamicDecoder, "__call__", count_saved_slots):
        trainer.train()
        trainer.evaluate()
    return completions, sum(saved_slot_counts) / max(len(saved_slot_counts), 1)


def assert_same_completions(output_directory, model, **arguments):
    """Assert upstream's completions, and return the fraction of upstream's slots that ours ran."""
    actual, saved_fraction = train_and_evaluate(output_directory, model, False, **arguments)
    assert actual == train_and_evaluate(output_directory, model, True, **arguments)[0]
    return 1 - saved_fraction


@pytest.mark.parametrize("extras", [{}, {"peft_config": LoraConfig(task_type="CAUSAL_LM")}], ids=["full", "lora"])
def test_training_and_evaluation_sample_upstream_tokens(extras, tmp_path, caplog):
    assert assert_same_completions(tmp_path, make_tiny_model(), extras=extras, pad_to_multiple_of=8) < 0.8
    assert get_fallback_messages(caplog) == []


def test_fast_sampling_false_takes_the_upstream_path(tmp_path):
    assert train_and_evaluate(tmp_path, make_tiny_model(), False, fast_sampling=False) == train_and_evaluate(
        tmp_path, make_tiny_model(), True
    )


def test_rollout_func_gets_the_plain_generate(tmp_path, caplog):
    def rollout_func(prompts, trainer):
        inputs = trainer.processing_class(prompts, padding=True, padding_side="left", return_tensors="pt")
        model_inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        tokens = trainer.model.generate(**model_inputs, generation_config=trainer.generation_config)
        completions = tokens[:, inputs["input_ids"].size(1) :].tolist()
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": completions,
            "logprobs": None,
        }

    assert assert_same_completions(tmp_path, make_tiny_model(), extras={"rollout_func": rollout_func}, max_steps=1) == 1
    assert get_fallback_messages(caplog) == []


@pytest.mark.parametrize("kind", ["lora dropout", "qlora", "autocast"])
def test_training_replays_the_decoding_step(kind, tmp_path, caplog):
    model = make_tiny_model()
    if kind == "qlora":
        model.save_pretrained(tmp_path / "base")
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=quantization)
    lora = None if kind == "autocast" else LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05)
    trainer = make_sampling_trainer(model, tmp_path, peft_config=lora, bf16=kind == "autocast", max_steps=2)
    trainer.train()
    trainer.evaluate()
    assert get_decoding_paths(trainer.model) == [DecodingPath.CAPTURED] * 2
    assert get_fallback_messages(caplog) == []


def test_tool_turns_sample_upstream_tokens(tmp_path, monkeypatch, caplog):
    calls = []

    def look_up(number: int) -> str:
        """Looks a word up.

        Args:
            number: Which word.
        """
        calls.append(number)
        return f" w{number} " * (1 + number % 3)

    def parse_response(_, ids, **__):  # a random model writes no tool calls, so an odd first token stands for one
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"number": ids[0]}}}
        return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if ids[0] % 2 else {})

    monkeypatch.setattr(grpo_trainer, "parse_response", parse_response)
    chat_tokenizer = make_tokenizer()
    chat_tokenizer.chat_template = qwen3_chat_template
    rows = [{"prompt": [{"role": "user", "content": f" {row['prompt']} "}]} for row in TEXTS]
    extras = {"processing_class": chat_tokenizer, "tools": [look_up]}
    options = {"max_completion_length": 60, "max_tool_calling_iterations": 2, "max_steps": 1}
    assert assert_same_completions(tmp_path, make_tiny_model(), rows=rows, extras=extras, **options) < 0.8
    assert len(calls) > 16
    assert get_fallback_messages(caplog) == []


def test_one_prompt_with_different_images_is_not_shared(tmp_path, caplog):
    model, processor = make_vision_model_and_processor()
    prompt = [{"role": "user", "content": "w5 w6"}]
    rows = [{"prompt": prompt, "image": Image.new("RGB", (8, 8), color)} for color in ("red", "blue") * 2]
    assert_same_completions(
        tmp_path, model, rows=rows, extras={"processing_class": processor}, max_steps=1, max_completion_length=6
    )
    (message,) = get_fallback_messages(caplog)
    assert "pixel_values" in message
