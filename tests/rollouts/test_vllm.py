"""vLLM's rollouts through TRL's own weight sync, sleep mode and importance-sampling correction."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOTrainer

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.methods.control import CONTROLLERS

from ..support import vllm
from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import compute_max_relative_error, get_logged_values, make_config, train_and_record_gradients

MODES = {
    "colocated": {"vllm_mode": "colocate"},
    "sleeping": {"vllm_mode": "colocate", "vllm_enable_sleep_mode": True},
    "server": {"vllm_mode": "server"},
}


@pytest.fixture
def build_trainer(tmp_path, monkeypatch):
    make_tiny_model().save_pretrained(tmp_path / "model")
    vllm.install_fake_vllm(monkeypatch, tmp_path / "model")

    def reward(prompts, completion_ids, **_):
        """Give the group of every second prompt zero variance."""
        return [
            float(len(prompt.split()) % 2 or sum(ids) % 3) for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]

    def build(is_upstream=False, lora=False, **options):
        defaults = {"use_vllm": True, "max_steps": 3, "max_completion_length": 5, "learning_rate": 0.02}
        config = make_config(tmp_path / "run", is_upstream, batch=4, accumulation=2, **defaults | options)
        data = Dataset.from_dict({"prompt": [" ".join(f"w{n + k}" for k in range(1 + n % 2)) for n in range(2, 20)]})
        adapter = LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM") if lora else None
        torch.manual_seed(0)
        return (GRPOTrainer if is_upstream else EntropyGRPOTrainer)(
            str(tmp_path / "model"),
            reward,
            config,
            data,
            data.take(2),
            processing_class=make_tokenizer(),
            peft_config=adapter,
        )

    return build


class EngineStateChecker(TrainerCallback):
    """Asserts at each update that the engine is asleep if `sleeps`, and otherwise has the trained weights."""

    def __init__(self, engine, sleeps):
        self.engine = engine
        self.sleeps = sleeps
        self.step_count = 0

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.step_count += 1
        assert bool(self.engine.sleeping_tags) == self.sleeps
        if not self.sleeps:
            torch.testing.assert_close(self.engine.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("colocated", {"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_max": 1.05}),
        (
            "colocated",
            {"vllm_importance_sampling_mode": "sequence_mask", "lora": True, "beta": 0.1, "temperature": 0.7},
        ),
        ("sleeping", {"vllm_importance_sampling_mode": "token_truncate", "top_k": 8, "num_iterations": 2}),
        ("sleeping", {"eval_strategy": "steps", "eval_steps": 1, "off_policy_mask_threshold": 0.01}),
        ("server", {"vllm_importance_sampling_mode": "sequence_truncate", "top_k": 8, "lora": True}),
        ("server", {"vllm_importance_sampling_correction": False}),
    ],
)
def test_gradients_and_engine_weights_match_upstream(mode, options, build_trainer):
    runs = []
    for is_upstream in (False, True):
        trainer = build_trainer(is_upstream, **MODES[mode], **options)
        runs.append((train_and_record_gradients(trainer), vllm.get_engine(trainer)))
    (gradients, engine), (expected, upstream_engine) = runs
    assert max(map(compute_max_relative_error, gradients, expected)) < 1e-4
    assert engine.sync_count == upstream_engine.sync_count > 1
    assert engine.sleeping_tags == upstream_engine.sleeping_tags
    torch.testing.assert_close(engine.model.state_dict(), upstream_engine.model.state_dict(), equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "correction"),
    [("colocated", "token_mask"), ("sleeping", "sequence_truncate"), ("server", "sequence_mask")],
)
@pytest.mark.parametrize("control", CONTROLLERS)
def test_control_and_replay_keep_weights_synced_and_log_probs_aligned(control, mode, correction, build_trainer):
    options = {"entropy_control": control, "replay_buffer_class": "SSRReplayBuffer", "top_k": 8, "max_steps": 4}
    runs = []
    for pack in (True, False):
        trainer = build_trainer(**MODES[mode], **options, vllm_importance_sampling_mode=correction, pack_sequences=pack)
        trainer.add_callback(check := EngineStateChecker(vllm.get_engine(trainer), sleeps=mode == "sleeping"))
        runs.append(train_and_record_gradients(trainer))
        assert check.step_count == check.engine.sync_count == 4
    assert max(map(compute_max_relative_error, *runs)) < 1e-4
    assert max(get_logged_values(trainer, "replay/token_share")) > 0.2
    # The engine's logit error is about 0.1. Misaligned log-probs or candidates would give an error of about 1.
    assert 0.01 < max(get_logged_values(trainer, "sampling/sampling_logp_difference/mean")) < 0.2
