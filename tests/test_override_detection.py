"""Overrides are detected once per step, and one log line names the optimizations that they disable."""

import pytest

from trl_entropy.trl_adapter.override_detection import Overrides

from .support.models import make_tiny_model
from .support.training import make_rollouts, make_trainer
from .support.upstream import override_in_mixin, override_in_subclass

OPTIONS = {"batch": 4, "accumulation": 4, "max_steps": 2, "learning_rate": 0.01}


def call_unchanged(method, *args, **kwargs):
    return method(*args, **kwargs)


@pytest.mark.parametrize(
    ("extend", "method_name", "expected_effects"),
    [
        (override_in_subclass, "_calculate_rewards", []),
        (override_in_subclass, "compute_loss", ["regrouping"]),
        (override_in_mixin, "_compute_loss", ["regrouping", "the reuse of log-probs"]),
        (override_in_mixin, "_get_per_token_logps_and_entropies", ["regrouping", "the reuse of", "sequence packing"]),
    ],
)
def test_disabled_optimizations_are_logged_once(extend, method_name, expected_effects, tmp_path, caplog):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **OPTIONS)
    extend(trainer, **{method_name: call_unchanged}).train()
    trainer.evaluate()
    lines = [message for message in caplog.messages if message.startswith("Overriding")]
    assert len(lines) == bool(expected_effects)
    assert "".join(lines).count("Overriding") == len(expected_effects)
    assert all(f"Overriding `{method_name}` disables {effect}" in lines[0] for effect in expected_effects)


def test_overrides_are_detected_at_the_start_of_training_and_once_per_step(tmp_path, monkeypatch):
    trainer = override_in_subclass(
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **OPTIONS), compute_loss=call_unchanged
    )
    steps, detect = [], Overrides.from_trainer
    monkeypatch.setattr(
        Overrides, "from_trainer", lambda *args: steps.append(trainer.state.global_step) or detect(*args)
    )
    trainer.train()
    assert steps == [0, 0, 1]
