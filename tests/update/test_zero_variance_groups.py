"""Zero-variance groups cost one forward pass; the other sequences use as few model calls as possible."""

import pytest

from ..logprobs.test_packing import count_tokens, count_unique_tokens
from ..support import reference
from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("batch", [4, 16])
def test_zero_variance_groups_skip_backward(batch, pack, tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts(completion=(30, 45), zero_variance_groups=[0, 2])
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts)
    trainer = make_trainer(model, rollouts, tmp_path, batch=batch, accumulation=16 // batch, pack_sequences=pack)
    token_counts = count_tokens(model)
    assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected.gradients) < 1e-4
    assert get_logged_values(trainer, "entropy") == pytest.approx([expected.metrics["entropy"]], rel=1e-5)
    assert token_counts[False] > 0
    assert not pack or token_counts[True] == count_unique_tokens(rollouts[4:8] + rollouts[12:])


def test_step_of_only_zero_variance_groups_updates_adam_like_upstream(tmp_path):
    rollouts, weights = make_rollouts(zero_variance_groups=[2, 3]), []
    for is_upstream in (False, True):
        options = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.01, "max_steps": 2}
        trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, is_upstream, batch=4, accumulation=2, **options)
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert compute_max_relative_error(*weights) < 1e-5


def test_longest_group_runs_first(tmp_path):
    model, rollouts, lengths = make_tiny_model(), make_rollouts(), []
    trainer = make_trainer(model, rollouts, tmp_path, batch=4, accumulation=4)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1)))
    trainer.train()
    lengths_in_sampling_order = [count_unique_tokens(rollouts[start : start + 4]) for start in range(0, 16, 4)]
    assert lengths == sorted(lengths_in_sampling_order, reverse=True) != lengths_in_sampling_order
