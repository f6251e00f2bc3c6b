"""Controller safety under entropy explosion, noise, masked completions, uninformative rewards and sampler bias."""

import random

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from trl_entropy.entropy_trend import EntropyTrendEstimator, StepMeasurement
from trl_entropy.methods.control import CONTROLLERS, Reading
from trl_entropy.methods.control.target import TargetController

from ..monitoring.support import make_low_entropy_model
from ..support import reference
from ..support.models import EOS_TOKEN_ID, make_tiny_model
from ..support.training import (
    FixedRollout,
    compute_max_relative_error,
    get_logged_values,
    make_config,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)

TARGET = {"entropy_control": "target"}


def train_and_get_entropy(output_dir, reward, **options):
    defaults = {"batch": 32, "max_steps": 50, "max_completion_length": 2, "learning_rate": 0.003, "entropy_log": False}
    options = defaults | {"gradient_checkpointing": False} | options
    trainer = make_sampling_trainer(make_low_entropy_model(num_hidden_layers=1), output_dir, reward, **options)
    trainer.train()
    return np.array(get_logged_values(trainer, "entropy"))


def reward_unlikely_first_token(completion_ids, **_):
    return [float(ids[0] > 4) for ids in completion_ids]


def test_rewarding_unlikely_completions_causes_no_entropy_explosion(tmp_path):
    baseline = train_and_get_entropy(tmp_path, reward_unlikely_first_token, max_steps=40)
    assert baseline[-1] > 2.5 * baseline[0]
    for control, max_ratio in (("target", 1.2), ("auto", 1.6)):
        entropy = train_and_get_entropy(tmp_path, reward_unlikely_first_token, entropy_control=control, max_steps=80)
        assert entropy[-20:].mean() < max_ratio * entropy[0], control


@pytest.mark.parametrize("control", CONTROLLERS)
@pytest.mark.parametrize("success_rate", [0, 0.3], ids=["never solved", "pure noise"])
def test_uninformative_reward_does_not_raise_entropy(success_rate, control, tmp_path):
    rng = random.Random(0)

    def reward_randomly(completions, **_):
        return [float(rng.random() < success_rate) for _ in completions]

    entropy = train_and_get_entropy(tmp_path, reward_randomly, entropy_control=control, max_steps=40)
    assert entropy[-10:].mean() < 1.35 * entropy[0]


def simulate_frozen_policy(mean, seed, output_dir, steps=300):
    """Return the target and the signals for a frozen policy with one prompt per step, whose entropy is skewed."""
    rng = np.random.default_rng(seed)
    controller = TargetController(make_config(output_dir, **TARGET))
    estimator = EntropyTrendEstimator()
    signals = []
    for entropy in rng.gamma(mean / 0.1, 0.1, steps):
        estimator.add_measurement(StepMeasurement(entropy, prompt_count=1))
        controller.observe(Reading(entropy, entropy, 1).with_trend(estimator.get_trend()), 0)
        signals.append(controller.action(0).signal)
    return controller.get_target(0), np.array(signals)


def test_default_target_averages_several_batches(tmp_path):
    targets = [simulate_frozen_policy(0.5, seed, tmp_path)[0] for seed in range(5)]
    assert max(targets) < 1.25 * min(targets) and np.mean(targets) == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("seed", range(15))
def test_noisy_low_entropy_policy_above_target_gets_no_signal(seed, tmp_path):
    target, signals = simulate_frozen_policy(0.03, seed, tmp_path)
    assert target == pytest.approx(0.015, rel=0.5)
    assert np.abs(signals).mean() < 0.01 and np.abs(signals[100:]).max() < 0.05


@pytest.mark.parametrize("control", CONTROLLERS)
def test_masked_completions_are_measured_but_not_trained(control, tmp_path):
    rollouts = make_rollouts()
    for index in (0, 1, 2, 5, 6, 15):
        completion = rollouts[index].completion[:-1]
        env_mask = [int(position != 1) for position in range(len(completion))]
        rollouts[index] = rollouts[index]._replace(completion=completion, env_mask=env_mask)
    expected = (
        reference.compute_logprobs_and_entropy(reference.copy_to_float64(make_tiny_model()), rollouts)[1].mean().item()
    )
    options = {"batch": 4, "accumulation": 4, "mask_truncated_completions": True}
    controlled = make_trainer(
        make_tiny_model(), rollouts, tmp_path, entropy_control=control, difficulty_weighting=0, **options
    )
    upstream = make_trainer(make_tiny_model(), rollouts, tmp_path, upstream=True, **options)
    assert (
        compute_max_relative_error(train_and_record_gradients(controlled)[0], train_and_record_gradients(upstream)[0])
        < 1e-4
    )
    assert get_logged_values(controlled, "entropy") == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("control", CONTROLLERS)
def test_explosion_is_stopped_when_all_completions_are_truncated(control, tmp_path):
    """Masked completions have no gradient, so without a controller this policy would stay uniform."""
    model = make_low_entropy_model(num_hidden_layers=1)
    model.lm_head.bias.data[EOS_TOKEN_ID] = 6

    class InjectExplosion(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            if state.global_step == 8:
                model.lm_head.bias.data[:] = 0
                model.lm_head.bias.data[[0, EOS_TOKEN_ID]] = -30
                optimizer.state.clear()

    options = {"batch": 16, "max_steps": 56, "max_completion_length": 4, "gradient_checkpointing": False}
    options |= {"entropy_control": control, "mask_truncated_completions": True, "learning_rate": 0.005}
    trainer = make_sampling_trainer(model, tmp_path, **options)
    trainer.add_callback(InjectExplosion())
    trainer.train()
    entropy = np.array(get_logged_values(trainer, "entropy"))
    assert min(get_logged_values(trainer, "completions/clipped_ratio")[8:]) == 1
    assert entropy[8] > 4 and entropy[-5:].mean() < 3


def test_truncated_completions_are_penalized_while_signal_is_negative(tmp_path):
    rollouts = make_rollouts()
    rollouts[:6] = [rollout._replace(completion=rollout.completion[:-1]) for rollout in rollouts[:6]]
    model = make_tiny_model()
    reference_model = reference.copy_to_float64(model)
    options = {"max_steps": 2, "learning_rate": 0.0, "mask_truncated_completions": True}
    trainer = make_trainer(model, rollouts, tmp_path, batch=4, accumulation=4, **TARGET, **options)

    class ForceNegativeSignal(TrainerCallback):
        def on_step_end(self, *_, **__):
            loop = trainer._entropy_state.controller.loop
            loop.signal, loop.start, loop.advantage_scale = -0.4, 3.0, 0.7

    trainer.add_callback(ForceNegativeSignal())
    actual = train_and_record_gradients(trainer)[1]
    logps, entropy = reference.compute_logprobs_and_entropy(reference_model, rollouts)
    means = torch.stack(
        [part.mean() for part in entropy.detach().split([len(rollout.completion) for rollout in rollouts])]
    )
    penalties = -0.7 * 4 * 0.4 * (means / 3.0 - 1)
    assert ((penalties > -0.7) & (penalties < 0)).all()
    advantages = reference.expand_to_tokens(
        torch.cat([penalties[:6], reference.compute_advantages(rollouts)[6:]]), rollouts
    )
    (-advantages * logps + 0.4 * advantages.square().mean().sqrt() * entropy).mean().backward()
    assert (
        compute_max_relative_error(actual, {name: weight.grad for name, weight in reference_model.named_parameters()})
        < 1e-4
    )


def test_explosion_in_truncated_completions_is_detected(tmp_path):
    """The terminated completions stay below the target, while the truncated ones have near-uniform entropy."""
    model = make_tiny_model(num_hidden_layers=1, initializer_range=0.02)
    embeddings = model.get_input_embeddings().weight.data
    embeddings[:, 0] = 0
    embeddings[:10, 0] = 1
    model.lm_head.weight.data[EOS_TOKEN_ID:5, 0] = 1.5
    rollouts = [FixedRollout([2, 3], [2, 3, 4, EOS_TOKEN_ID], float(index % 2)) for index in range(8)]

    class InjectExplosion(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step >= 6:
                rollouts[1::4] = [FixedRollout([2, 3], list(range(50, 80)), 0.0)] * 2

    options = {"mask_truncated_completions": True, "max_steps": 14, "learning_rate": 0.0, "entropy_target": 1.8}
    trainer = make_trainer(model, rollouts, tmp_path, batch=8, **TARGET, **options)
    trainer.add_callback(InjectExplosion())
    trainer.train()
    entropy = get_logged_values(trainer, "entropy")
    signal = get_logged_values(trainer, "entropy/control")
    assert entropy[0] < 1.8 and entropy[-1] > 3
    assert signal[1] > 0 and max(signal[-4:]) < 0


@pytest.mark.parametrize("control", CONTROLLERS)
@pytest.mark.parametrize("mode", ["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"])
def test_vllm_importance_weights_scale_bonus_and_policy_loss_equally(mode, control, tmp_path):
    """A sampler whose log-probs are offset equally for every sequence or token may only rescale the gradient."""
    rollouts = [
        rollout._replace(reward=float(n % 8 == 0)) for n, rollout in enumerate(make_rollouts(completion=(5, 5)))
    ]
    with torch.no_grad():
        logps = reference.compute_logprobs_and_entropy(reference.copy_to_float64(make_tiny_model()), rollouts)[0].view(
            -1, 5
        )

    def compute_second_step(offset):
        options = {"max_steps": 2, "learning_rate": 0.0, "entropy_target": 4.5}
        options |= {"entropy_control": control, "vllm_importance_sampling_mode": mode}
        trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, **options)
        generate = trainer._generate

        def generate_as_vllm(prompts):
            trainer.use_vllm = False
            outputs = generate(prompts)
            trainer.use_vllm = True
            return *outputs[:4], (logps + offset).tolist(), *outputs[5:]

        trainer._generate = generate_as_vllm
        return train_and_record_gradients(trainer)[1], get_logged_values(trainer, "entropy_coef")[1]

    exact, coef = compute_second_step(0.0)
    assert coef > 0.01
    token_count = 5 if mode.startswith("sequence") else 1
    out_of_range_weight = 0.0 if mode.endswith("mask") else 3.0
    for offset, ratio in ((0.5, np.exp(-0.5 * token_count)), (-2.0, out_of_range_weight)):
        actual, _ = compute_second_step(offset)
        if ratio:
            assert compute_max_relative_error(actual, {name: ratio * value for name, value in exact.items()}) < 1e-3
        else:
            assert not any(value.any() for value in actual.values())
