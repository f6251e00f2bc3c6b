"""`entropy_control="auto"` and the difficulty weights, through the real trainer."""

import math

import numpy as np
import pytest
import torch
from trl import GRPOTrainer

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.logprobs.computer import LogProbComputer
from trl_entropy.methods.control import Reading
from trl_entropy.methods.control.auto import AutoController
from trl_entropy.methods.difficulty import SATURATION_BATCHES, compute_group_difficulty, split_rewards_by_function
from trl_entropy.methods.weighting import RewardScale, compute_difficulty_weights

from ..support import reference
from ..support.models import make_tiny_model
from ..support.training import (
    GROUP_SIZE,
    compute_max_relative_error,
    get_logged_values,
    make_config,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)

AUTO = {"entropy_control": "auto"}
# The tiny model has about 3.7 nats, so the groups with at most one correct completion are below their floors.
FLOOR = 4.55
FROZEN = AUTO | {"entropy_target": FLOOR, "learning_rate": 0.0, "max_steps": 2}
REWARDS = [0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1]


def make_rewarded_rollouts(rewards=REWARDS, **options):
    return [rollout._replace(reward=reward) for rollout, reward in zip(make_rollouts(**options), rewards, strict=True)]


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(("batch", "accumulation"), [(16, 1), (2, 8)])
def test_gradient_matches_float64_reference(batch, accumulation, device, tmp_path):
    rollouts = make_rewarded_rollouts()
    model = make_tiny_model(initializer_range=0.3)
    reference_model = reference.copy_to_float64(model)
    options = FROZEN | {"batch": batch, "accumulation": accumulation, "use_cpu": device.type == "cpu"}
    trainer = make_trainer(model, rollouts, tmp_path, **options)
    actual = train_and_record_gradients(trainer)[1]

    logps, entropy = reference.compute_logprobs_and_entropy(reference_model, rollouts)
    difficulty = torch.tensor([1, 0.75, 0.25, 0], dtype=torch.float64).repeat_interleave(GROUP_SIZE)
    weights = torch.tensor([1, 3**0.375, 3**-0.375, 1]).repeat_interleave(GROUP_SIZE)
    advantages = reference.expand_to_tokens(reference.compute_advantages(rollouts) * weights, rollouts)
    completion_entropy = torch.stack(
        [part.mean() for part in entropy.detach().split([len(r.completion) for r in rollouts])]
    )
    gaps = (difficulty - completion_entropy / FLOOR).clamp(min=0)
    gain = 1.5 * advantages.square().mean().sqrt() / math.sqrt(len(logps) / len(rollouts))
    coefs = reference.expand_to_tokens(gain * gaps, rollouts)
    (-advantages * logps - coefs * entropy).mean().backward()

    assert gaps[:4].all() and gaps[4:8].any() and not gaps[8:].any()
    assert compute_max_relative_error(actual, get_gradients(reference_model)) < 1e-4
    assert get_logged_values(trainer, "entropy_coef") == pytest.approx([0, coefs.mean().item()], rel=1e-4)
    assert get_logged_values(trainer, "entropy_loss")[1] == pytest.approx(-(coefs * entropy).mean().item(), rel=1e-4)
    floor = FLOOR * reference.expand_to_tokens(difficulty, rollouts).mean().item()
    assert get_logged_values(trainer, "entropy/target")[1] == pytest.approx(floor, rel=1e-5)
    assert get_logged_values(trainer, "entropy/difficulty")[1] == pytest.approx(floor / FLOOR, rel=1e-5)


@pytest.mark.parametrize(("scale", "offset", "options"), [(300, -1000, {}), (0.01, 5, {"scale_rewards": "none"})])
def test_gradient_is_invariant_to_reward_scale_and_offset(scale, offset, options, tmp_path):
    def compute_normalized_gradients(scale, offset):
        rewards = [None if index in (1, 9) else scale * reward + offset for index, reward in enumerate(REWARDS)]
        gradients = train_and_record_gradients(
            make_trainer(make_tiny_model(), make_rewarded_rollouts(rewards), tmp_path, **FROZEN, **options)
        )
        assert compute_max_relative_error(*gradients) > 0.01
        return {name: value / gradients[0]["lm_head.weight"].norm() for name, value in gradients[1].items()}

    assert (
        compute_max_relative_error(compute_normalized_gradients(scale, offset), compute_normalized_gradients(1, 0))
        < 1e-3
    )


def compute_second_step_gradients(output_dir, functions, **options):
    """Return the second step's gradients. `functions` lists the 16 rewards of each reward function."""
    trainer = make_trainer(make_tiny_model(), make_rewarded_rollouts(), output_dir, **FROZEN, **options)
    trainer.reward_funcs = [lambda values=values, **_: values for values in functions]
    trainer.reward_func_names = ["first", "second"]
    trainer.reward_processing_classes = [None, None]
    trainer.reward_weights = torch.ones(2)
    return train_and_record_gradients(trainer)[1]


def test_each_task_of_a_mixture_has_its_own_reward_scale(tmp_path):
    def train_on_mixture(scale, offset):
        first = [reward if index in (*range(4), *range(8, 12)) else None for index, reward in enumerate(REWARDS)]
        second = [
            scale * reward + offset if other is None else None for reward, other in zip(REWARDS, first, strict=True)
        ]
        return compute_second_step_gradients(tmp_path, [first, second])

    assert compute_max_relative_error(train_on_mixture(10, -50), train_on_mixture(1, 0)) < 1e-3


def test_none_for_incorrect_completions_counts_as_zero(tmp_path):
    """TRL's sum counts that None as 0."""

    def train_with_length_reward(missing):
        length_rewards = [index / 100 if reward else missing for index, reward in enumerate(REWARDS)]
        return compute_second_step_gradients(tmp_path, [REWARDS, length_rewards])

    assert compute_max_relative_error(train_with_length_reward(None), train_with_length_reward(0.0)) < 1e-5


def test_saturated_format_reward_does_not_lower_difficulty():
    scales = {}
    for formats in [[0, 1, 1, 1] * 2] + [[1] * 8] * SATURATION_BATCHES:
        rewards = np.array([REWARDS[:8], formats], float).T
        difficulty, scales = compute_group_difficulty(split_rewards_by_function(rewards, np.ones(2)), scales, 2)
    assert difficulty.tolist() == [1, 0.75]


def test_normalize_then_sum_is_invariant_to_function_scale(tmp_path):
    def train_with_scale(scale):
        functions = [REWARDS, [scale * (index % 3 == 0) for index in range(16)]]
        return compute_second_step_gradients(tmp_path, functions, multi_objective_aggregation="normalize_then_sum")

    assert compute_max_relative_error(train_with_scale(100), train_with_scale(1)) < 1e-3


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "luspo"])
def test_masked_groups_do_not_increase_floor_gain(loss_type, tmp_path):
    def compute_normalized_gradients(rollouts):
        options = {"batch": len(rollouts), "loss_type": loss_type, "mask_truncated_completions": True}
        gradients = train_and_record_gradients(make_trainer(make_tiny_model(), rollouts, tmp_path, **FROZEN, **options))
        assert compute_max_relative_error(*gradients) > 0.01
        return {name: value / gradients[0]["lm_head.weight"].norm() for name, value in gradients[1].items()}

    truncated = [rollout._replace(completion=rollout.completion[:-1]) for rollout in make_rewarded_rollouts()]
    assert (
        compute_max_relative_error(
            compute_normalized_gradients(make_rewarded_rollouts() + truncated),
            compute_normalized_gradients(make_rewarded_rollouts()),
        )
        < 1e-4
    )


def test_solved_groups_skip_backward_and_unsolved_groups_do_not(tmp_path, monkeypatch):
    trained_counts = []
    compute_logprobs = LogProbComputer.compute_logprobs

    def count_trained_sequences(self, model, rows, *args, **kwargs):
        trained_counts.append(len(rows) * torch.is_grad_enabled())
        return compute_logprobs(self, model, rows, *args, **kwargs)

    monkeypatch.setattr(LogProbComputer, "compute_logprobs", count_trained_sequences)
    make_trainer(make_tiny_model(), make_rewarded_rollouts(), tmp_path, batch=4, accumulation=4, **FROZEN).train()
    assert sum(trained_counts) == 8 + 12  # the first step has no floor yet


def test_floor_is_constant_fraction_of_start_entropy(tmp_path):
    options = AUTO | {"max_steps": 5, "learning_rate": 0.0, "entropy_target_ratio": 0.8}
    trainer = make_trainer(make_tiny_model(), make_rewarded_rollouts(completion=(6, 6)), tmp_path, **options)
    trainer.train()
    expected = 0.8 * get_logged_values(trainer, "entropy")[0] * 0.5
    assert get_logged_values(trainer, "entropy/target") == pytest.approx([expected] * 4, rel=1e-5)


@pytest.mark.parametrize(("start", "floor"), [(0.1, 0.1), (0.8, 0.8), (3.0, 1.1)])
def test_default_floor_is_capped_start_entropy(start, floor, tmp_path):
    controller = AutoController(make_config(tmp_path, **AUTO))
    controller.observe(Reading(start, start, advantage_scale=1.0), progress=0)
    assert controller.action(0).floor == pytest.approx(floor)


def test_format_reward_is_not_the_maximum_when_correct_completions_are_rare():
    scale = RewardScale()
    for best in [0.1, 1.1, 0.1, 0.1, 0.1, 1.1, 0.1, 0.1]:
        scale = scale.with_batch(np.array([0, best]))
    assert scale.compute_difficulty(np.full((1, 4), 0.1)) == pytest.approx([1 / 1.1])


@pytest.mark.parametrize(
    ("typical_rewards", "group", "expected"), [([0, 0.1], [1.1, 0, 0, 0], 0.75), ([0.99, 1], [0, 1, 1, 1], 0.25)]
)
def test_first_correct_or_incorrect_completion_counts_fully(typical_rewards, group, expected):
    scale = RewardScale()
    for batch in [typical_rewards] * 20 + [group]:
        scale = scale.with_batch(np.array(batch, float))
    assert scale.compute_difficulty(np.array([group], float)) == pytest.approx([expected])


def test_difficulty_weighting_of_one_gives_maxrl_gradient(tmp_path):
    rollouts = make_rewarded_rollouts()
    model = make_tiny_model()
    reference_model = reference.copy_to_float64(model)
    (actual,) = train_and_record_gradients(
        make_trainer(model, rollouts, tmp_path, batch=4, accumulation=4, difficulty_weighting=1)
    )
    rewards = torch.tensor(REWARDS, dtype=torch.float64).view(-1, GROUP_SIZE)
    success_rate = rewards.mean(1, keepdim=True)
    advantages = ((rewards - success_rate) / success_rate).nan_to_num(0).flatten() * math.sqrt(
        1 - 1 / GROUP_SIZE
    )  # TRL's sample std
    (
        -reference.expand_to_tokens(advantages, rollouts)
        * reference.compute_logprobs_and_entropy(reference_model, rollouts)[0]
    ).mean().backward()
    assert (
        compute_max_relative_error(actual, get_gradients(reference_model)) < 1e-3
    )  # TRL adds 1e-4 to the standard deviation


def test_difficulty_handles_constant_non_finite_and_outlier_rewards():
    scale = RewardScale().with_batch(np.array([3.0, 3.0, math.nan]))
    assert not scale.compute_difficulty(np.full((2, 2), 3.0)).any()  # the reward range is still unknown
    for batch in ([-2, 2], [-2, 0, 2, math.inf], [-1e9, 1e9]):
        scale = scale.with_batch(np.array(batch))
    groups = np.array([[-2, -1e9], [1e9, 2], [0, math.nan], [math.nan, math.nan], [-2, 0]])
    assert scale.compute_difficulty(groups).tolist() == pytest.approx([0.5, 0.5, 0.5, 0, 0.75])
    assert compute_difficulty_weights(np.array([0, 0.5, 1]), 5, 1).tolist() == pytest.approx([0.5, 1, 2])


def test_resumed_run_is_bit_identical(tmp_path):
    def reward_squared_residue(completion_ids, **_):
        return [float(ids[0] % 7) ** 2 for ids in completion_ids]

    def train_and_get_weights(**resume):
        options = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3, "num_iterations": 2, "batch": 8}
        options |= {"replay_buffer_class": "SSRReplayBuffer", "entropy_target": FLOOR}
        trainer = make_sampling_trainer(make_tiny_model(), tmp_path, reward_squared_residue, **AUTO, **options)
        trainer.train(**resume)
        assert max(get_logged_values(trainer, "entropy_coef")[3:]) > 0
        return trainer.model.state_dict()

    uninterrupted = train_and_get_weights()
    torch.testing.assert_close(
        train_and_get_weights(resume_from_checkpoint=tmp_path / "checkpoint-3"), uninterrupted, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        (AUTO | {"entropy_target_final": 0.1}, "entropy_target_final"),
        (AUTO | {"entropy_actuator": "advantage"}, "entropy_actuator"),
        ({"difficulty_weighting": -1}, "difficulty_weighting"),
    ],
)
def test_config_rejects_invalid_options(options, option_name, tmp_path):
    with pytest.raises(ValueError, match=option_name):
        make_config(tmp_path, **options)


def test_subclass_that_bypasses_reward_capture_is_rejected(tmp_path):
    class CustomGeneration(EntropyGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return GRPOTrainer._generate_and_score_completions(self, inputs)

    trainer = make_trainer(make_tiny_model(), make_rewarded_rollouts(), tmp_path, **AUTO)
    trainer.__class__ = CustomGeneration
    with pytest.raises(RuntimeError, match="rewards of complete groups"):
        trainer.train()
