"""Changes to a trainer's attributes before a run or between its steps."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import DefaultFlowCallback
from transformers.trainer_utils import HPSearchBackend

from trl_entropy import EntropyGRPOTrainer

from ..support import reference
from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)
from ..support.upstream import EventCallback, assert_matches_upstream, make_lora_config, set_attributes_at_step

ADAPTIVE_OPTIONS = {"use_adaptive_entropy": True, "entropy_target": 15.0, "entropy_coef_delta": 0.1}
HALF_ZERO_VARIANCE_ROLLOUTS = make_rollouts(completion=(40, 40), zero_variance_groups=[0, 1])


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"top_entropy_quantile": 0.8}, {"top_entropy_quantile": 0.2}),
        ({}, {"top_entropy_quantile": 0.2}),
        ({"top_entropy_quantile": 0.2}, {"top_entropy_quantile": 1.0}),
        ({"entropy_coef": 0.1}, {"entropy_coef": 0.5}),
        ({"entropy_coef": 0.1}, {"use_adaptive_entropy": True, "args__entropy_target": 15.0}),
        (ADAPTIVE_OPTIONS, {"entropy_coef": 0.7, "args__entropy_coef_delta": 0.2}),
        ({"batch": 4, "accumulation": 4}, {"loss_type": "bnpo"}),
        ({"batch": 4, "accumulation": 4, "loss_type": "dr_grpo"}, {"max_completion_length": 20}),
        # TRL reads these only at construction.
        ({}, {"temperature": 0.5, "args__temperature": 0.5, "args__loss_type": "bnpo", "args__beta": 0.1}),
    ],
)
def test_option_changed_by_callback_matches_upstream(options, changes, tmp_path):
    assert_matches_upstream(
        tmp_path, lambda trainer: set_attributes_at_step(trainer, 1, **changes), max_steps=3, **options
    )


def test_zero_variance_groups_get_kl_gradient_after_beta_is_raised(tmp_path):
    options = {"peft_config": make_lora_config(), "batch": 4, "accumulation": 4, "max_steps": 2}
    assert_matches_upstream(
        tmp_path, lambda trainer: set_attributes_at_step(trainer, 1, beta=0.5), HALF_ZERO_VARIANCE_ROLLOUTS, **options
    )


@pytest.mark.parametrize("attribute_path", ["entropy_coef", "args__entropy_coef"])
@pytest.mark.parametrize("initial_coef", [0.0, 0.1])
def test_entropy_coef_set_after_training_takes_effect(attribute_path, initial_coef, tmp_path):
    expected = reference.compute_objective(
        reference.copy_to_float64(make_tiny_model()), HALF_ZERO_VARIANCE_ROLLOUTS, entropy_coef=0.5
    ).gradients
    trainer = make_trainer(
        make_tiny_model(), HALF_ZERO_VARIANCE_ROLLOUTS, tmp_path, entropy_coef=initial_coef, learning_rate=0.0
    )
    trainer.train()
    (trainer.args if attribute_path.startswith("args") else trainer).entropy_coef = 0.5
    assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected) < 1e-4


def test_hyperparameter_search_sets_entropy_coef(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, learning_rate=0.0)
    trainer.hp_search_backend = HPSearchBackend.WANDB  # its trials are plain dicts
    for coef in (0.5, 0.25):
        trainer._hp_search_setup({"entropy_coef": coef})  # runs before each trial, and creates a new accelerator
        trainer.train()
        assert get_logged_values(trainer, "entropy_coef") == [coef]


def test_adaptive_entropy_state_persists_across_train_calls(tmp_path):
    plugin, upstream = assert_matches_upstream(
        tmp_path,
        run=lambda trainer: [*train_and_record_gradients(trainer), *train_and_record_gradients(trainer)],
        **ADAPTIVE_OPTIONS,
    )
    assert plugin.entropy_coef == upstream.entropy_coef == 0.2


@pytest.mark.parametrize("target", [15.0, float("inf"), -1.0])
def test_adaptive_entropy_accepts_every_upstream_target(target, tmp_path):
    options = ADAPTIVE_OPTIONS | {"entropy_target": target, "entropy_coef_max": float("inf"), "entropy_coef": 0.2}
    assert_matches_upstream(tmp_path, max_steps=2, save_strategy="steps", save_steps=2, **options)


@pytest.mark.parametrize("scalar_type", [np.float32, torch.tensor])
def test_entropy_coef_accepts_numpy_and_torch_scalars(scalar_type, tmp_path):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "entropy_coef": scalar_type(0.25)}
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options, **ADAPTIVE_OPTIONS)
    set_attributes_at_step(trainer, 1, entropy_coef=scalar_type(0.5))
    trainer.train()
    assert get_logged_values(trainer, "entropy_coef") == [0, 0.5]


def test_get_high_entropy_mask_needs_no_plugin_state():
    trainer = Mock(spec=EntropyGRPOTrainer, accelerator=Mock(gather=lambda x: x, pad_across_processes=lambda x, **_: x))
    mask = EntropyGRPOTrainer.get_high_entropy_mask(trainer, torch.tensor([[1.0, 2.0, 3.0]]), torch.ones(1, 3), 0.5)
    assert mask.tolist() == [[False, True, True]]


def test_logprobs_use_temperature_of_their_generation_batch(tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts()
    options = {"generation_kwargs": {"temperature": 0.7}, "num_iterations": 2, "max_steps": 3, "learning_rate": 0.0}
    trainer = make_trainer(model, rollouts, tmp_path, **options)
    set_attributes_at_step(
        trainer, 1, generation_config__temperature=1.5
    )  # while the first generation batch is still in use
    for actual, temperature in zip(train_and_record_gradients(trainer), (0.7, 0.7, 1.5), strict=True):
        expected = reference.compute_objective(
            reference.copy_to_float64(make_tiny_model()), rollouts, temperature=temperature
        )
        assert compute_max_relative_error(actual, expected.gradients) < 1e-4


def test_control_and_replay_can_be_toggled_during_training(tmp_path):
    trainer = make_trainer(make_tiny_model(), HALF_ZERO_VARIANCE_ROLLOUTS, tmp_path, max_steps=5, learning_rate=0.0)
    set_attributes_at_step(
        trainer,
        1,
        args__entropy_control="target",
        args__entropy_target=4.2,
        args__replay_buffer_class="SSRReplayBuffer",
    )
    set_attributes_at_step(
        trainer, 4, args__entropy_control=None, args__entropy_target=None, args__replay_buffer_class=None
    )
    trainer.train()
    assert [coef > 0 for coef in get_logged_values(trainer, "entropy_coef")] == [False, False, True, True, False]
    assert get_logged_values(trainer, "replay/size") == [8, 16, 24]


def test_invalid_runtime_value_error_names_option(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, max_steps=2)
    set_attributes_at_step(trainer, 1, args__entropy_control="traget")
    with pytest.raises(ValueError, match=r"`entropy_control` is 'traget'.*'target'"):
        trainer.train()


def test_training_works_with_replaced_callback_list(tmp_path):
    trainer = make_trainer(
        make_tiny_model(), make_rollouts(), tmp_path, entropy_control="target", entropy_target=4.2, max_steps=2
    )
    trainer.callback_handler.callbacks = [DefaultFlowCallback()]
    trainer.train()
    assert len(get_logged_values(trainer, "entropy")) == 2 and get_logged_values(trainer, "entropy_coef")[1] > 0


@pytest.mark.parametrize("action", ["log", "evaluate", "loss"])
def test_callback_can_use_trainer_between_micro_batches(action, tmp_path):
    def add_callback(trainer):
        actions = {
            "log": lambda _: trainer.log({"custom_metric": 1.0}),
            "evaluate": lambda _: trainer.evaluate(),
            "loss": lambda _: trainer.compute_loss(trainer.model, trainer._buffered_inputs[0]),
        }
        trainer.add_callback(EventCallback(substep_end=actions[action]))

    plugin, _ = assert_matches_upstream(
        tmp_path, add_callback, HALF_ZERO_VARIANCE_ROLLOUTS, batch=8, accumulation=2, per_device_eval_batch_size=16
    )
    assert len(get_logged_values(plugin, "entropy/p50")) == 1


def test_training_restarts_after_stop_between_micro_batches(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, batch=8, accumulation=2, num_iterations=1)
    stop_callback = EventCallback(substep_end=lambda _: setattr(trainer.control, "should_training_stop", True))
    trainer.add_callback(stop_callback)
    trainer.train()
    assert trainer.state.global_step == 0
    trainer.remove_callback(stop_callback)
    trainer.train()
    assert len(get_logged_values(trainer, "entropy/p50")) == 1
