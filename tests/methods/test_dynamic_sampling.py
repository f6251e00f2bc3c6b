"""`dynamic_sampling`, through the real trainer."""

import numpy as np
import pytest
import torch
from datasets import Dataset

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.methods.dynamic_sampling import select_groups

from ..support import reference
from ..support.models import make_tiny_model, make_tokenizer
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
from ..update.test_trl_features import add_vllm_outputs, make_vision_model_and_processor, make_vision_trainer

DYNAMIC = {"dynamic_sampling": True}
ZERO_VARIANCE_GROUPS = [0, 2, 5, 6]
ROLLOUTS = make_rollouts(groups=10, completion=(2, 8), zero_variance_groups=ZERO_VARIANCE_GROUPS)


def record_sampled_groups(trainer):
    """Return a list that receives the group indices of each call of the `rollout_func` of `trainer`."""
    rounds, rollout_func = [], trainer.rollout_func

    def record(prompts, trainer):
        rounds.append([int(prompt) for prompt in prompts[::GROUP_SIZE]])
        return rollout_func(prompts, trainer)

    trainer.rollout_func = record
    return rounds


def test_later_groups_fill_zero_variance_positions_in_order():
    rounds = np.array([[0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 1, 1, 1]], bool)
    assert select_groups(rounds[:1]).tolist() == [0, 1, 2, 3]
    assert select_groups(rounds[:3]).tolist() == [6, 1, 8, 3]
    assert select_groups(rounds).tolist() == [6, 1, 8, 13]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "num_iterations": 2,
            "max_steps": 2,
            "learning_rate": 0.1,
            "scale_rewards": "batch",
            "accumulation": 2,
            "batch": 8,
        },
    ],
)
def test_gradient_equals_upstream_on_refilled_batch(options, tmp_path):
    trainer = make_trainer(make_tiny_model(), ROLLOUTS, tmp_path, **DYNAMIC, **options)
    rounds = record_sampled_groups(trainer)
    actual = train_and_record_gradients(trainer)
    kept = [index for indices in rounds for index in indices if index not in ZERO_VARIANCE_GROUPS][:4]
    assert rounds[0] == [0, 1, 2, 3] and len(kept) == 4
    assert sum(index not in ZERO_VARIANCE_GROUPS for indices in rounds[:-1] for index in indices) < 4
    refilled = [rollout for index in kept for rollout in ROLLOUTS[index * GROUP_SIZE :][:GROUP_SIZE]]
    expected = train_and_record_gradients(make_trainer(make_tiny_model(), refilled, tmp_path, upstream=True, **options))
    assert max(map(compute_max_relative_error, actual, expected)) < 1e-4 and len(actual) == len(expected)
    if not options:
        assert (
            compute_max_relative_error(
                actual[0], reference.compute_objective(reference.copy_to_float64(make_tiny_model()), refilled).gradients
            )
            < 1e-4
        )

    sampled = [
        rollout for indices in rounds for index in indices for rollout in ROLLOUTS[index * GROUP_SIZE :][:GROUP_SIZE]
    ]
    assert get_logged_values(trainer, "reward") == pytest.approx([np.mean([rollout.reward for rollout in sampled])])
    assert get_logged_values(trainer, "num_tokens") == [sum(len(x.prompt) + len(x.completion) for x in sampled)]
    assert get_logged_values(trainer, "dynamic_sampling/rounds") == [len(rounds)]
    assert get_logged_values(trainer, "dynamic_sampling/unfilled") == [0]


def test_retries_are_bounded_and_evaluation_is_not_refilled(tmp_path):
    rollouts = make_rollouts(completion=(2, 4), zero_variance_groups=range(4))
    options = DYNAMIC | {"dynamic_sampling_max_retries": 2, "per_device_eval_batch_size": 16}
    trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, **options)
    rounds = record_sampled_groups(trainer)
    trainer.train()
    trainer.evaluate()
    assert len(rounds) == 3 + 1 and get_logged_values(trainer, "dynamic_sampling/unfilled") == [1]


def test_resumed_run_is_bit_identical(tmp_path):
    def train_and_get_weights(**resume):
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "batch": 8, "num_generations": 2}
        trainer = make_sampling_trainer(make_tiny_model(), tmp_path, max_completion_length=2, **DYNAMIC, **options)
        trainer.train(**resume)
        assert max(get_logged_values(trainer, "dynamic_sampling/rounds")[2:]) > 1
        return trainer.model.state_dict()

    expected = train_and_get_weights()
    actual = train_and_get_weights(resume_from_checkpoint=tmp_path / "checkpoint-2")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_stream_is_rejected(tmp_path):
    stream = Dataset.from_dict({"prompt": ["w2"] * 4}).to_iterable_dataset()
    with pytest.raises(ValueError, match="`dynamic_sampling` draws prompts"):
        EntropyGRPOTrainer(
            make_tiny_model(), len, make_config(tmp_path, **DYNAMIC), stream, processing_class=make_tokenizer()
        )


def test_subclass_that_replaces_sampling_is_rejected(tmp_path):
    class CustomGeneration(EntropyGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super(EntropyGRPOTrainer.__base__, self)._generate_and_score_completions(inputs)

    trainer = make_trainer(make_tiny_model(), ROLLOUTS, tmp_path, **DYNAMIC)
    trainer.__class__ = CustomGeneration
    with pytest.raises(RuntimeError, match="`dynamic_sampling` needs"):
        trainer.train()


@pytest.mark.parametrize("retries", [0, 1.5])
def test_config_rejects_invalid_retries(retries, tmp_path):
    with pytest.raises(ValueError, match="dynamic_sampling_max_retries"):
        make_config(tmp_path, dynamic_sampling_max_retries=retries, **DYNAMIC)


def test_batch_without_zero_variance_groups_equals_upstream_with_masks_and_vllm_outputs(tmp_path):
    rollouts = make_rollouts(completion=(4, 8))
    rollouts[0] = rollouts[0]._replace(completion=rollouts[0].completion[:-1])
    rollouts[5] = rollouts[5]._replace(env_mask=[0] + [1] * (len(rollouts[5].completion) - 1))
    options = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.01, "mask_truncated_completions": True}
    options |= {"vllm_importance_sampling_mode": "token_truncate"}
    actual, expected = (
        train_and_record_gradients(add_vllm_outputs(make_trainer(make_tiny_model(), rollouts, tmp_path, **options | x)))
        for x in (DYNAMIC, {"upstream": True})
    )
    assert max(map(compute_max_relative_error, actual, expected)) < 1e-4


def test_batch_without_zero_variance_groups_equals_upstream_with_images(tmp_path):
    model, processor = make_vision_model_and_processor()
    (actual,) = train_and_record_gradients(make_vision_trainer(model, processor, tmp_path, **DYNAMIC))
    (expected,) = train_and_record_gradients(make_vision_trainer(model, processor, tmp_path, is_upstream=True))
    assert compute_max_relative_error(actual, expected) < 1e-4
