"""Selective Sample Replay."""

from types import SimpleNamespace

import pytest
import torch

from trl_entropy.methods.replay import SSRReplayBuffer

from ..support import reference
from ..support.models import make_short_completion_model, make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    get_replay_buffer_ids,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)
from ..support.upstream import make_lora_config, override_in_subclass, set_attributes_at_step

REPLAY = {"replay_buffer_class": "SSRReplayBuffer", "learning_rate": 0.05}


@pytest.mark.parametrize("batch", [8, 2])
def test_zero_variance_groups_are_replaced_with_ratios_and_still_measured(batch, tmp_path, monkeypatch):
    model, rollouts, sampled = make_tiny_model(), make_rollouts(zero_variance_groups=[2]), []
    reference_model, original = reference.copy_to_float64(model), SSRReplayBuffer.sample_rollouts
    monkeypatch.setattr(
        SSRReplayBuffer, "sample_rollouts", lambda *args: sampled.append(original(*args)) or sampled[-1]
    )
    trainer = make_trainer(model, rollouts, tmp_path, batch=batch, accumulation=8 // batch, max_steps=2, **REPLAY)
    gradients, advantages = train_and_record_gradients(trainer), reference.compute_advantages(rollouts)
    indices = [int((advantages[:8] - rollout.advantage).abs().argmin()) for draw in sampled for rollout in draw]
    replayed = [rollouts[index] for index in indices]
    old_logps = reference.compute_logprobs_and_entropy(reference_model, replayed)[0].detach()
    reference.apply_sgd_step(
        reference_model, reference.compute_objective(reference_model, rollouts[:8]).gradients, 0.05
    )
    old_logps = torch.cat(
        [old_logps, reference.compute_logprobs_and_entropy(reference_model, rollouts[12:])[0].detach()]
    )
    advantages = torch.cat([advantages[indices], advantages[12:]])
    expected = reference.compute_objective(
        reference_model, replayed + rollouts[12:], advantages=advantages, old=old_logps
    )
    assert len(indices) == 4
    assert compute_max_relative_error(gradients[1], expected.gradients) < 1e-4
    assert get_logged_values(trainer, "clip_ratio/region_mean")[1] > 0
    assert get_logged_values(trainer, "entropy")[1] == pytest.approx(
        reference.compute_logprobs_and_entropy(reference_model, rollouts[8:])[1].mean().item(), rel=1e-5
    )
    assert get_logged_values(trainer, "replay/size") == [8, 12]


def test_buffer_evicts_oldest_and_stores_reused_rollout_once(tmp_path):
    options = {"batch": 4, "max_steps": 8, "num_iterations": 2, "ssr_capacity_scalar": 2.5}
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options, **REPLAY)
    trainer.train()
    assert get_logged_values(trainer, "replay/size") == [4, 4, 8, 8, 10, 10, 10, 10]
    assert get_replay_buffer_ids(trainer) == list(range(6, 16))


@pytest.mark.parametrize(
    ("alpha", "probabilities"), [(0, [1 / 3] * 3), (1, [1 / 6, 2 / 6, 3 / 6]), (2, [1 / 14, 4 / 14, 9 / 14])]
)
def test_sampling_probability_follows_advantage_magnitude(alpha, probabilities):
    buffer = SSRReplayBuffer(3, alpha, seed=0).with_rollouts(SimpleNamespace(row_id=0, advantage=x) for x in (1, -2, 3))
    magnitudes = torch.tensor([abs(rollout.advantage) for rollout in buffer.sample_rollouts(range(20_000), step=5)])
    assert (magnitudes.bincount()[1:] / 20_000).tolist() == pytest.approx(probabilities, abs=0.01)


def test_replaced_group_may_be_longer_than_all_stored_rollouts(tmp_path):
    rollouts = make_rollouts(1, completion=(5, 5)) + make_rollouts(
        1, seed=1, completion=(6, 6), zero_variance_groups=[0]
    )
    trainer = make_trainer(
        make_tiny_model(), rollouts, tmp_path, batch=4, max_steps=2, **REPLAY | {"learning_rate": 1e-4}
    )
    assert any(value.any() for value in train_and_record_gradients(trainer)[1].values())
    assert get_logged_values(trainer, "replay/token_share") == [0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_replay_handles_sampled_completions_of_varying_length(seed, tmp_path):
    def reward_multiples_of_7(completion_ids, **_):
        return [float(ids[0] % 7 == 0) for ids in completion_ids]

    options = {"batch": 4, "accumulation": 2, "max_steps": 5, "max_completion_length": 12, "seed": seed}
    trainer = make_sampling_trainer(make_short_completion_model(), tmp_path, reward_multiples_of_7, **options, **REPLAY)
    trainer.train()
    assert (
        any(get_logged_values(trainer, "replay/token_share"))
        and len(set(get_logged_values(trainer, "completions/max_length"))) > 1
    )
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


@pytest.mark.parametrize("offset", [0, 1000])
def test_zero_variance_groups_are_detected_despite_normalize_then_sum_rounding(offset, tmp_path):
    rollouts = [
        rollout._replace(reward=rollout.reward + offset) for rollout in make_rollouts(8, zero_variance_groups=[1, 5])
    ]
    options = {"multi_objective_aggregation": "normalize_then_sum", "max_steps": 2}
    trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, **options, **REPLAY)
    trainer.train()
    assert (
        get_logged_values(trainer, "replay/size") == [12, 24]
        and get_logged_values(trainer, "replay/token_share")[1] > 0
    )


def test_enabling_beta_evicts_rollouts_without_reference_logprobs(tmp_path, caplog):
    trainer = make_trainer(
        make_tiny_model(),
        make_rollouts(zero_variance_groups=[1]),
        tmp_path,
        peft_config=make_lora_config(),
        max_steps=3,
        **REPLAY,
    )
    set_attributes_at_step(trainer, 1, beta=0.1)
    trainer.train()
    assert [fraction > 0 for fraction in get_logged_values(trainer, "replay/token_share")] == [False, False, True]
    assert get_logged_values(trainer, "replay/size") == [12, 12, 24] and "replay starts empty" in caplog.text


def test_stored_rollouts_keep_sampling_masks_of_any_width(tmp_path):
    trainer = make_trainer(
        make_tiny_model(), make_rollouts(zero_variance_groups=[1, 3]), tmp_path, batch=8, max_steps=2, **REPLAY
    )

    def add_sampling_mask(sample, inputs):
        batch = sample(inputs)
        others = torch.arange(2, 4 + 3 * trainer.state.global_step).expand(*batch["completion_ids"].shape, -1)
        sampled_ids = batch["completion_ids"][..., None]
        return batch | {"sampling_mask": torch.cat([sampled_ids, others.masked_fill(others == sampled_ids, -1)], dim=2)}

    trainer.args.learning_rate = 0.0
    override_in_subclass(trainer, _generate_and_score_completions=add_sampling_mask).train()
    assert get_logged_values(trainer, "replay/token_share")[1] > 0 and get_logged_values(
        trainer, "clip_ratio/region_mean"
    ) == [0, 0]
