"""Fractional loss masks, and importance ratios that overflow."""

import random

import pytest
import torch

from trl_entropy.data.rollout import OLD_LOGPS, REFERENCE_LOGPS

from ..support.models import make_tiny_model
from ..support.training import get_logged_values, make_rollouts, make_trainer, train_and_record_gradients
from ..support.upstream import assert_matches_upstream, make_lora_config, override_in_subclass


def add_fractional_env_masks(rollouts):
    rng = random.Random(0)
    return [
        rollout._replace(env_mask=rng.choices([1.0, 0.25, 0.0], [3, 3, 1], k=len(rollout.completion)))
        for rollout in rollouts
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "bnpo", "batch": 4, "accumulation": 4},
        {"loss_type": "grpo", "batch": 4, "accumulation": 4},
        {"entropy_coef": 0.5},
        {"entropy_coef": 0.5, "top_entropy_quantile": 0.5},
    ],
)
def test_fractional_env_mask_weights_tokens_like_upstream(options, tmp_path):
    plugin, upstream = assert_matches_upstream(
        tmp_path, rollouts=add_fractional_env_masks(make_rollouts(zero_variance_groups=[1])), **options
    )
    assert "batch" in options or get_logged_values(plugin, "entropy") == pytest.approx(
        get_logged_values(upstream, "entropy"), rel=1e-5
    )


def make_logprob_shifter(key, offset):
    """Return a function that makes a trainer add `offset` to `batch[key]` at the second token of each sequence."""

    def generate_shifted_batch(generate_batch, inputs):
        batch = generate_batch(inputs)
        batch[key][:, 1] += offset
        return batch

    return lambda trainer: override_in_subclass(trainer, _generate_and_score_completions=generate_shifted_batch)


@pytest.mark.parametrize(
    ("key", "offset", "options"),
    [
        (OLD_LOGPS, -100, {}),
        (OLD_LOGPS, -100, {"loss_type": "sapo"}),
        (OLD_LOGPS, -100, {"importance_sampling_level": "sequence", "beta": 0.1}),
        (OLD_LOGPS, -5000, {"importance_sampling_level": "sequence"}),
        (REFERENCE_LOGPS, 100, {"beta": 0.1}),
    ],
)
def test_overflowing_ratio_leaves_weights_finite(key, offset, options, tmp_path):
    has_finite_weights = []
    for is_upstream in (False, True):
        trainer_options = options | {"num_iterations": 2, "max_grad_norm": 1.0, "peft_config": make_lora_config()}
        trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, is_upstream, **trainer_options)
        (gradients,) = train_and_record_gradients(make_logprob_shifter(key, offset)(trainer))
        has_finite_weights.append(all(weight.isfinite().all() for weight in trainer.model.parameters()))
        assert is_upstream or torch.cat(
            [gradient.flatten() for gradient in gradients.values()]
        ).norm() == pytest.approx(1, rel=1e-3)
    assert has_finite_weights == [True, False]


@pytest.mark.parametrize(("offset", "level"), [(-15, "token"), (-100, "sequence")])
def test_ratio_clamp_does_not_change_ordinary_ratios(offset, level, tmp_path):
    options = {"num_iterations": 2, "importance_sampling_level": level}
    assert_matches_upstream(
        tmp_path, make_logprob_shifter(OLD_LOGPS, offset), make_rollouts(completion=(30, 40)), **options
    )
