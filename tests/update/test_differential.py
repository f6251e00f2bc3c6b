"""Random configs with runtime changes, compared with upstream TRL and with the float64 reference."""

import random

import pytest
import torch

from ..support import reference
from ..support.models import make_short_completion_model, make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)
from ..support.upstream import make_lora_config, set_attributes_at_step
from .test_gradients import LOSS_TYPES

STEP_COUNT = 3
OPTION_CHOICES = {
    "loss_type": LOSS_TYPES,
    "importance_sampling_level": ["token", "token", "sequence"],
    "scale_rewards": ["group", "batch", "none"],
    "multi_objective_aggregation": ["sum_then_normalize", "normalize_then_sum"],
    "temperature": [1.0, 0.7],
    "epsilon": [0.2, 0.02],
    "delta": [None, 1.3],
    "off_policy_mask_threshold": [None, 0.001],
    "mask_truncated_completions": [False, True],
    "pad_to_multiple_of": [None, 8],
    "use_bias_correction_kl": [False, True],
    "gradient_checkpointing": [False, True],
}
RUNTIME_CHANGES = {
    "loss_type": LOSS_TYPES,
    "importance_sampling_level": ["token", "sequence"],
    "scale_rewards": ["group", "none"],
    "epsilon_high": [0.01, 0.5],
    "mask_truncated_completions": [False, True],
    "max_completion_length": [5, 50],
    "reward_weights": [torch.tensor([-2.0])],
    "temperature": [0.3],
    "args__delta": [1.01],
    "args__sapo_temperature_neg": [3.0],
}
# Upstream computes these per micro-batch, so the trainers agree only without gradient accumulation.
STEP_LEVEL_CHANGES = {"entropy_coef": [0.0, 0.5, -0.2], "top_entropy_quantile": [0.37, 1.0]}


def sample_run_config(rng, is_sampled):
    """Return random trainer options, whether to use LoRA, and the attribute changes for each step after the first."""
    options = {name: rng.choice(values) for name, values in OPTION_CHOICES.items()}
    batch, accumulation = rng.choice([(8, 1), (4, 2), (2, 4), (4, 3)])
    options |= {
        "batch": batch,
        "accumulation": accumulation,
        "max_steps": STEP_COUNT,
        "num_iterations": rng.choice([1, 1, 2]),
    }
    options["steps_per_generation"] = rng.choice([accumulation, accumulation, 2])
    options |= {"optim": "sgd", "learning_rate": 0.03, "max_grad_norm": 1.0}
    changes = dict(RUNTIME_CHANGES)
    has_lora = rng.random() < 0.4
    if has_lora:
        options["beta"] = rng.choice([0.0, 0.1])
        # Upstream cannot raise `beta` from 0 while rollouts without reference log-probs are still in use.
        is_on_policy = accumulation % (options["steps_per_generation"] * options["num_iterations"]) == 0
        changes["beta"] = [0.3, 0.0] if is_on_policy else [0.3 * bool(options["beta"])]
    if accumulation == 1:
        options["entropy_coef"] = 0.1
        # Sampled completions share first tokens, and upstream breaks their entropy ties by rounding error.
        changes |= {"entropy_coef": STEP_LEVEL_CHANGES["entropy_coef"]} if is_sampled else STEP_LEVEL_CHANGES
    changes_per_step = [
        {name: rng.choice(changes[name]) for name in rng.sample(sorted(changes), 3)} for _ in range(1, STEP_COUNT)
    ]
    return options, has_lora, changes_per_step


def make_irregular_rollouts(rng):
    """Return rollouts with zero-variance groups, truncated completions, missing rewards and sometimes tool output."""
    rollouts = make_rollouts(12, rng.random(), completion=(2, 90), zero_variance_groups=rng.sample(range(12), 4))
    has_tools = rng.random() < 0.3
    for index, rollout in enumerate(rollouts):
        completion = rollout.completion[:-1] if rng.random() < 0.15 else rollout.completion
        env_mask = rng.choices([1.0, 0.5, 0.0], [4, 1, 1], k=len(completion)) if has_tools else None
        reward = None if rng.random() < 0.05 else rollout.reward
        rollouts[index] = rollout._replace(completion=completion, env_mask=env_mask, reward=reward)
    return rollouts


@pytest.mark.parametrize("seed", range(24))
def test_random_config_matches_upstream_gradients(seed, tmp_path):
    rng = random.Random(seed)
    is_sampled = seed % 3 == 0
    options, has_lora, changes = sample_run_config(rng, is_sampled)
    rollouts, pack, stacked_gradients, lengths = make_irregular_rollouts(rng), rng.random() < 0.8, [], []
    for is_upstream in (False, True):
        trainer_options = options | {"upstream": is_upstream, "peft_config": make_lora_config() if has_lora else None}
        trainer_options |= {} if is_upstream else {"pack_sequences": pack}
        if is_sampled:
            trainer = make_sampling_trainer(
                make_short_completion_model(seed), tmp_path, max_completion_length=10, **trainer_options
            )
        else:
            trainer = make_trainer(make_tiny_model(num_hidden_layers=1), rollouts, tmp_path, **trainer_options)
        for step, values in enumerate(changes, 1):
            set_attributes_at_step(trainer, step, **values)
        steps = train_and_record_gradients(trainer)
        stacked_gradients.append({name: torch.stack([gradients[name] for gradients in steps]) for name in steps[0]})
        lengths.append(get_logged_values(trainer, "completions/mean_length"))
    assert lengths[0] == lengths[1]
    assert compute_max_relative_error(*stacked_gradients) < 2e-4, (options, changes)


@pytest.mark.parametrize("seed", range(6))
def test_step_level_options_match_float64_reference(seed, tmp_path):
    """The entropy bonus and quantile cover the optimizer step, and follow runtime changes that upstream ignores."""
    rng = random.Random(seed)
    model = make_tiny_model(num_hidden_layers=1)
    reference_model = reference.copy_to_float64(model)
    rollouts = make_rollouts(seed=seed, completion=(2, 90), zero_variance_groups=rng.sample(range(4), rng.randrange(3)))
    batch = rng.choice([1, 2, 4, 8])
    trainer = make_trainer(
        model, rollouts, tmp_path, batch=batch, accumulation=16 // batch, max_steps=STEP_COUNT, learning_rate=0.03
    )
    changes = [{name: rng.choice(values) for name, values in STEP_LEVEL_CHANGES.items()} for _ in range(STEP_COUNT)]
    for step, values in enumerate(changes):
        set_attributes_at_step(trainer, step, **values)
    for actual, values in zip(train_and_record_gradients(trainer), changes, strict=True):
        expected = reference.compute_objective(reference_model, rollouts, **values).gradients
        assert compute_max_relative_error(actual, expected) < 1e-4, changes
        reference.apply_sgd_step(reference_model, expected, 0.03)
