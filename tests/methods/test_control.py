"""Schedules, TRL's adaptive rule and the target controller."""

import json
import math
import random

import numpy as np
import pytest

from trl_entropy.methods.control import AdaptiveFloor, Reading
from trl_entropy.methods.control.feedback import SIGNAL_LIMITS
from trl_entropy.methods.control.target import TargetController

from ..support import reference
from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_config,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)

TARGET = {"entropy_control": "target"}


@pytest.mark.parametrize(
    ("shape", "fractions"), [("linear", [0, 0.25, 0.5, 0.75, 1]), ("cosine", [0, 0.146447, 0.5, 0.853553, 1])]
)
def test_bonus_and_target_follow_schedule(shape, fractions, tmp_path):
    options = {"max_steps": 5, "learning_rate": 0.0, "entropy_schedule": shape}
    bonus = make_trainer(
        make_tiny_model(), make_rollouts(), tmp_path, entropy_coef=0.2, entropy_coef_final=0.1, **options
    )
    bonus.train()
    expected = [0.2 - 0.1 * fraction for fraction in fractions]
    assert get_logged_values(bonus, "entropy_coef") == pytest.approx(expected, rel=1e-5)
    assert get_logged_values(bonus, "entropy_loss") == pytest.approx(
        [-c * get_logged_values(bonus, "entropy")[0] for c in expected], rel=1e-5
    )
    options |= TARGET | {"entropy_target": 3.0, "entropy_target_final": 1.0}
    controlled = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options)
    controlled.train()
    assert get_logged_values(controlled, "entropy/target") == pytest.approx(
        [3 - 2 * fraction for fraction in fractions], rel=1e-5
    )


@pytest.mark.parametrize("quantile", [1.0, 0.5])
def test_adaptive_controller_matches_upstream_with_one_micro_batch(quantile, tmp_path):
    options = {
        "use_adaptive_entropy": True,
        "entropy_target": 3.78 if quantile == 1 else 3.9,
        "entropy_coef_delta": 0.2,
    }
    options |= {"entropy_coef_max": 0.5, "max_steps": 10, "learning_rate": 0.2, "top_entropy_quantile": quantile}
    rollouts = make_rollouts(zero_variance_groups=range(4))
    trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, batch=4, accumulation=4, **options)
    upstream = make_trainer(make_tiny_model(), rollouts, tmp_path, upstream=True, **options)
    pairs = [
        (a, b)
        for a, b in zip(train_and_record_gradients(trainer), train_and_record_gradients(upstream), strict=True)
        if any(x.any() for x in b.values())
    ]
    applied = get_logged_values(trainer, "entropy_coef")
    assert applied[:4] == pytest.approx([0, 0.2, 0.4, 0.5]) and applied[-1] == 0
    assert len(pairs) == np.count_nonzero(applied) and max(compute_max_relative_error(*pair) for pair in pairs) < 1e-4
    assert trainer.entropy_coef == pytest.approx(upstream.entropy_coef)


def test_adaptive_coefficient_stays_within_bounds(tmp_path):
    config = make_config(tmp_path, use_adaptive_entropy=True, entropy_coef_min=0.01, entropy_coef_max=0.02)
    controller, rng, coefs = AdaptiveFloor(config), random.Random(0), set()
    for _ in range(100):
        controller.observe(Reading(1, 0.4 * rng.random(), 1), 0)
        coefs.add(round(controller.coef, 6))
    assert coefs - {0.005} == {0.01, 0.015, 0.02}


def simulate_plant(controller, plant_gain, steps, equilibrium=lambda step: 0.15, noise_std=0.03, momentum=0.85, seed=0):
    """Simulate entropy that decays from 3 nats with optimizer momentum. Return the true entropies and the signals."""
    rng, level, slope, trajectory = random.Random(seed), math.log(3), 0.0, []
    for step in range(steps):
        signal = controller.action(0).signal
        trajectory.append((math.exp(level), signal))
        entropy = math.exp(level + rng.gauss(0, noise_std))
        controller.observe(Reading(entropy, entropy, 1), 0)
        slope = momentum * slope + plant_gain * (signal - equilibrium(step) + rng.gauss(0, 0.1))
        level = min(max(level + slope, -3), 3)
    return np.array(trajectory).T


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("plant_gain", "steps"), [(0.001, 2000), (0.01, 300), (0.1, 100), (0.3, 60)])
def test_target_is_held_across_plant_gains(plant_gain, steps, seed, tmp_path):
    controller = TargetController(make_config(tmp_path, entropy_target=1.5, **TARGET))
    entropy, signal = simulate_plant(controller, plant_gain, steps, seed=seed)
    assert np.sqrt(np.mean((entropy[steps // 2 :] / 1.5 - 1) ** 2)) < (
        0.08 if plant_gain < 0.1 else 0.2
    )  # the stated limits
    assert entropy.min() > 1.5 * (0.85 - plant_gain)
    assert (signal[: np.argmax(entropy < 2)] >= 0).all() and not signal[:2].any()


def test_signal_turns_negative_after_target_is_reached(tmp_path):
    controller = TargetController(make_config(tmp_path, **TARGET))
    entropy, signal = simulate_plant(controller, 0.02, 400, equilibrium=lambda step: 0.15 if step < 150 else -0.2)
    assert entropy[300:].mean() == pytest.approx(controller.loop.start / 2, rel=0.03)
    assert signal[300:].mean() == pytest.approx(-0.2, abs=0.03)


def test_signal_that_stalls_approach_is_undone(tmp_path):
    controller = TargetController(make_config(tmp_path, entropy_target=1.5, **TARGET))
    entropy, signal = simulate_plant(controller, 0.1, 40, lambda step: 0.3 * (step < 8), noise_std=0.01, momentum=0.5)
    assert entropy.min() > 1.5 * 1.1 and signal.max() > 0.1
    assert signal.sum() == pytest.approx(0) and signal.cumsum().min() > -1e-9


@pytest.mark.parametrize("noise_std", [0.03, 0.3])
def test_transient_dip_to_target_causes_no_net_negative_signal(noise_std, tmp_path):
    config = make_config(tmp_path, entropy_target=1.5, **TARGET)
    signals = np.array(
        [simulate_plant(TargetController(config), 0, 100, noise_std=noise_std, seed=seed)[1] for seed in range(60)]
    )
    assert signals.cumsum(1).min() > -1e-9 and signals.any() == (noise_std > 0.1)


def test_long_saturation_causes_no_windup(tmp_path):
    controller = TargetController(make_config(tmp_path, entropy_target=1.5, **TARGET))
    entropy, signal = simulate_plant(controller, 0.02, 700, equilibrium=lambda step: 1.2 if step < 500 else 0.5)
    assert signal[400] == SIGNAL_LIMITS[1] == signal.max() and signal.min() >= SIGNAL_LIMITS[0]
    assert entropy[500:].max() < 1.5 * 1.3 and entropy[650:].mean() == pytest.approx(1.5, rel=0.05)


def test_state_round_trips_through_json(tmp_path):
    first, second = (TargetController(make_config(tmp_path, **TARGET)) for _ in range(2))
    simulate_plant(first, 0.05, 30)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (simulate_plant(first, 0.05, 30) == simulate_plant(second, 0.05, 30)).all()


@pytest.mark.parametrize("loss_type", ["dapo", "dr_grpo", "luspo"])
def test_bonus_is_invariant_to_reward_scale_and_loss_type(loss_type, tmp_path):
    def compute_third_step_gradients(scale, loss_type):
        rollouts = [rollout._replace(reward=scale * rollout.reward) for rollout in make_rollouts(completion=(12, 12))]
        options = {"entropy_target": 4.2, "max_steps": 3, "learning_rate": 0.0, "scale_rewards": "none"}
        trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, loss_type=loss_type, **options, **TARGET)
        gradients = train_and_record_gradients(trainer)
        assert compute_max_relative_error(gradients[2], gradients[0]) > 0.01
        return {name: value / gradients[0]["lm_head.weight"].norm() for name, value in gradients[2].items()}

    assert (
        compute_max_relative_error(
            compute_third_step_gradients(100, loss_type), compute_third_step_gradients(1, "dapo")
        )
        < 1e-4
    )


def test_advantage_actuator_matches_float64_reference(tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts()
    reference_model = reference.copy_to_float64(model)
    options = {"entropy_target": 4.2, "max_steps": 2, "learning_rate": 0.0, "entropy_actuator": "advantage"}
    trainer = make_trainer(model, rollouts, tmp_path, batch=4, accumulation=4, **options, **TARGET)
    gradients, signal = train_and_record_gradients(trainer)[1], get_logged_values(trainer, "entropy/control")[1]
    logps = reference.compute_logprobs_and_entropy(reference_model, rollouts)[0]
    advantages = reference.expand_to_tokens(reference.compute_advantages(rollouts), rollouts)
    factor = (1 - signal * logps.detach()).where(advantages > 0, 1 + signal * logps.detach()).clamp(min=0)
    (-advantages * factor * logps).mean().backward()
    assert signal > 0 and get_logged_values(trainer, "entropy_coef") == [0, 0]
    assert (
        compute_max_relative_error(gradients, {name: p.grad for name, p in reference_model.named_parameters()}) < 1e-4
    )


@pytest.mark.endurance
def test_real_run_holds_target_while_reward_increases(tmp_path, caplog):
    def reward_low_token_ids(completion_ids, **_):
        return [sum(2 <= token < 40 for token in ids) / 6 for ids in completion_ids]

    def train_and_average(**options):
        trainer = make_sampling_trainer(
            make_tiny_model(), tmp_path, reward_low_token_ids, batch=32, max_steps=120, learning_rate=0.01, **options
        )
        trainer.train()
        return np.mean(get_logged_values(trainer, "entropy")[80:]), np.mean(get_logged_values(trainer, "reward")[80:])

    def train_with_control(seed):
        caplog.clear()
        return *train_and_average(entropy_target=2.5, seed=seed, **TARGET), "Entropy is" in caplog.text

    # At this learning rate about one run in four settles below the target, so take the median over seeds.
    entropy, reward, has_alarm = np.median([train_with_control(seed) for seed in range(5)], axis=0)
    assert entropy == pytest.approx(2.5, rel=0.05) and reward > 0.9 and not has_alarm
    assert train_and_average()[0] < 1.8


def test_controller_acts_when_all_advantages_are_zero(tmp_path):
    options = {"entropy_target": 4.4, "max_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    trainer = make_trainer(
        make_tiny_model(), make_rollouts(zero_variance_groups=range(4)), tmp_path, **options, **TARGET
    )
    trainer.train()
    assert get_logged_values(trainer, "entropy")[2] > get_logged_values(trainer, "entropy")[1]
    assert get_logged_values(trainer, "eval_entropy_coef") == get_logged_values(trainer, "entropy_coef")[2:]
