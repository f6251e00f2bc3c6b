"""Completions end at a stop string, and do not count as truncated."""

import pytest
from datasets import Dataset
from tokenizers import models
from trl.chat_template_utils import qwen3_chat_template
from trl.trainer import grpo_trainer

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.rollouts.fast_sampling.policy import POLICY_BY_DEVICE

from ..support import vllm
from ..support.models import EOS_TOKEN_ID, make_tiny_model, make_tokenizer
from ..support.training import (
    FixedRollout,
    compute_max_relative_error,
    get_logged_values,
    make_config,
    make_trainer,
    train_and_record_gradients,
)
from .support import RECORDED, get_fallback_messages

# Matches a token that ends in 1 or 3, followed by any word. A truncated completion can end in that word too.
STOP_STRINGS = ["1 w", "3 w"]
PROMPTS = [[2], [4, 5], [6, 7, 8], [9]]
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 64, "block_size": 16},
}


@pytest.fixture(autouse=True)
def use_fast_sampling_for_tiny_models(monkeypatch):
    monkeypatch.setitem(POLICY_BY_DEVICE, "cpu", RECORDED)


def make_stop_string_tokenizer(pad_token="<eos>"):
    """Replace the last word with "abcdef", which `StopStringCriteria` must be able to encode."""
    result = make_tokenizer()
    vocabulary = {word.replace("w96", "abcdef"): index for word, index in result.get_vocab().items()}
    result.backend_tokenizer.model = models.WordLevel(vocabulary, "<bos>")
    result.pad_token = pad_token
    return result


def contains_stop_string(ids):
    return any(string in make_tokenizer().decode(ids).replace("w96", "abcdef") for string in STOP_STRINGS)


def make_recording_trainer(directory, model=None, processing_class=None, prompts=None, tools=None, **options):
    """Return a trainer, and the list to which its reward function appends each completion."""
    completions = []

    def reward(completion_ids, **_):
        completions.extend(completion_ids)
        return [float(ids[0] % 3) for ids in completion_ids]

    dataset = Dataset.from_dict({"prompt": prompts or make_tokenizer().batch_decode(PROMPTS)})
    defaults = {"max_completion_length": 5, "generation_kwargs": {"stop_strings": STOP_STRINGS}}
    config = make_config(directory, **defaults | options)
    processing_class = processing_class or make_stop_string_tokenizer()
    trainer = EntropyGRPOTrainer(
        model or make_tiny_model(), reward, config, dataset, dataset, processing_class, tools=tools
    )
    return trainer, completions


def find_truncated_completions(completions):
    """Assert that no token follows a stop string, and return whether each completion is truncated."""
    assert not any(contains_stop_string(ids[:-1]) for ids in completions)
    is_truncated = [ids[-1] != EOS_TOKEN_ID and not contains_stop_string(ids) for ids in completions]
    assert any(is_truncated) and any(len(ids) < 5 and contains_stop_string(ids) for ids in completions)
    return is_truncated


@pytest.mark.parametrize(
    ("pad_token", "options"),
    [
        ("<eos>", {}),
        ("<bos>", {"mask_truncated_completions": True}),
        ("<eos>", {"mask_truncated_completions": True, "fast_sampling": False}),
        ("<bos>", {"fast_sampling": False}),
        ("<eos>", {"mask_truncated_completions": True, **CONTINUOUS_BATCHING}),
    ],
)
def test_training_uses_exactly_the_tokens_up_to_the_stop_string(pad_token, options, tmp_path, caplog):
    trainer, completions = make_recording_trainer(
        tmp_path, processing_class=make_stop_string_tokenizer(pad_token), **options
    )
    (gradients,) = train_and_record_gradients(trainer)
    assert get_fallback_messages(caplog) == []
    is_truncated = find_truncated_completions(completions)
    lengths = [len(ids) for ids, truncated in zip(completions, is_truncated, strict=True) if not truncated]
    assert get_logged_values(trainer, "completions/clipped_ratio") == [sum(is_truncated) / 16]
    assert get_logged_values(trainer, "completions/mean_terminated_length") == [
        pytest.approx(sum(lengths) / len(lengths))
    ]

    is_masked = [truncated and trainer.mask_truncated_completions for truncated in is_truncated]
    rollouts = [
        FixedRollout(PROMPTS[index // 4], ids, float(ids[0] % 3), [int(not is_masked[index])] * len(ids))
        for index, ids in enumerate(completions)
    ]
    assert (
        compute_max_relative_error(
            gradients,
            *train_and_record_gradients(make_trainer(make_tiny_model(), rollouts, tmp_path / "upstream", True)),
        )
        < 1e-4
    )


def test_evaluation_uses_the_stop_strings_of_the_model_generation_config(tmp_path):
    model = make_tiny_model()
    model.generation_config.stop_strings = STOP_STRINGS
    trainer, completions = make_recording_trainer(tmp_path, model, generation_kwargs=None)
    metrics = trainer.evaluate()
    assert metrics["eval_completions/clipped_ratio"] == sum(find_truncated_completions(completions)) / 16


def test_stopped_completions_raise_no_truncation_alarm(tmp_path, caplog):
    options = {"generation_kwargs": {"stop_strings": "w"}, "mask_truncated_completions": True, "max_steps": 6}
    trainer, completions = make_recording_trainer(tmp_path, learning_rate=0.01, entropy_control="target", **options)
    trainer.train()
    assert max(map(len, completions)) < 5
    assert get_logged_values(trainer, "completions/clipped_ratio") == [0.0] * 6
    assert "truncated" not in caplog.text


def test_every_tool_turn_ends_at_a_stop_string(tmp_path, monkeypatch):
    turns = []

    def look_up() -> str:
        """Returns a word."""
        return " w8 "

    def parse_response(_, ids, **__):  # a random model writes no tool calls, so every turn counts as one
        turns.append(ids)
        call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    monkeypatch.setattr(grpo_trainer, "parse_response", parse_response)
    processing_class = make_stop_string_tokenizer()
    processing_class.chat_template = qwen3_chat_template
    prompts = [[{"role": "user", "content": f" w{index} "}] for index in range(4, 8)]
    options = {"max_completion_length": 120, "max_tool_calling_iterations": 1}
    trainer, _ = make_recording_trainer(tmp_path, None, processing_class, prompts, [look_up], **options)
    trainer.train()
    assert len(turns) == 32
    assert not any(contains_stop_string(ids[:-1]) for ids in turns)
    assert sum(map(contains_stop_string, turns[16:])) > 8
    assert get_logged_values(trainer, "completions/clipped_ratio") == [0.0]


def test_completions_that_vllm_stopped_are_not_truncated(tmp_path, monkeypatch):
    sample = vllm.FakeEngine.sample_completion

    def sample_until_stop(self, prompt, stop, **options):
        assert stop == STOP_STRINGS
        outputs = sample(self, prompt, **options)
        length = next((n for n in range(1, 5) if contains_stop_string(outputs[0][:n])), 5)
        return [values[:length] for values in outputs]

    make_tiny_model().save_pretrained(tmp_path / "model")
    vllm.install_fake_vllm(monkeypatch, tmp_path / "model")
    monkeypatch.setattr(vllm.FakeEngine, "sample_completion", sample_until_stop)
    options = {"use_vllm": True, "vllm_mode": "colocate", "generation_kwargs": {"stop": STOP_STRINGS}}
    trainer, completions = make_recording_trainer(tmp_path / "run", str(tmp_path / "model"), **options)
    trainer.train()
    assert get_logged_values(trainer, "completions/clipped_ratio") == [
        sum(find_truncated_completions(completions)) / 16
    ]
