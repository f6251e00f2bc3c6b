"""`top_entropy_quantile`, Clip-Cov and KL-Cov select tokens over the entire optimizer step."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trl_entropy.distributed import DataParallelGroup
from trl_entropy.methods import random_keys
from trl_entropy.methods.selection import Candidates, TopEntropy

from ..support import reference
from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)
from ..update.test_gradients import LOSS_TYPES, assert_matches_reference

parametrize_splits = pytest.mark.parametrize(("batch", "accumulation"), [(16, 1), (4, 4), (1, 16)])


@parametrize_splits
@pytest.mark.parametrize("coef", [0.0, 0.3])
def test_top_entropy_quantile_matches_reference(batch, accumulation, coef, tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts(zero_variance_groups=[1, 2], completion=(25, 45))
    options = {"top_entropy_quantile": 0.2, "entropy_coef": coef}
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts, **options)
    trainer = make_trainer(model, rollouts, tmp_path, batch=batch, accumulation=accumulation, **options)
    assert_matches_reference(trainer, train_and_record_gradients(trainer), expected)
    assert get_logged_values(trainer, "top_entropy/tokens") == [expected.kept.sum()]


@parametrize_splits
def test_kl_cov_matches_reference(batch, accumulation, tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts(zero_variance_groups=[0])
    reference_model = reference.copy_to_float64(model)
    first = reference.compute_objective(reference_model, rollouts)
    reference.apply_sgd_step(reference_model, first.gradients, 0.1)
    expected = reference.compute_objective(reference_model, rollouts, old=first.logps, kl_cov_ratio=0.1)
    options = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.1, "kl_cov_ratio": 0.1}
    trainer = make_trainer(model, rollouts, tmp_path, batch=batch, accumulation=accumulation, **options)
    assert_matches_reference(trainer, train_and_record_gradients(trainer), expected, step=1)
    assert get_logged_values(trainer, "kl_cov/tokens") == [len(first.logps) // 10] * 2


@parametrize_splits
def test_clip_cov_with_ratio_one_drops_every_unclipped_candidate(batch, accumulation, tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts()
    reference_model = reference.copy_to_float64(model)
    options = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.1, "clip_cov_ratio": 1.0}
    trainer = make_trainer(model, rollouts, tmp_path, batch=batch, accumulation=accumulation, **options)
    gradients, old = train_and_record_gradients(trainer), reference.compute_objective(reference_model, rollouts).logps
    for step in range(2):
        current = reference.compute_objective(reference_model, rollouts)
        ratio = (current.logps - old).exp()
        clipped = torch.where(current.advantages > 0, ratio > 1.2, ratio < 0.8)
        candidates = (current.cov > 1) & (current.cov < 5)
        assert (candidates & clipped).any() == bool(step)
        expected = reference.compute_objective(reference_model, rollouts, old=old, dropped=candidates & ~clipped)
        assert_matches_reference(trainer, gradients, expected, step)
        assert get_logged_values(trainer, "clip_cov/tokens")[step] == (candidates & ~clipped).sum()
        reference.apply_sgd_step(reference_model, expected.gradients, 0.1)


def test_clip_cov_selection_depends_on_seed_not_on_split(tmp_path):
    def train_with_split(batch, seed):
        options = {"batch": batch, "accumulation": 16 // batch, "clip_cov_ratio": 0.03, "seed": seed}
        trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options)
        return train_and_record_gradients(trainer)[0], get_logged_values(trainer, "clip_cov/tokens")

    (unsplit, count), split, reseeded = train_with_split(16, 0), train_with_split(2, 0)[0], train_with_split(16, 1)[0]
    assert count == [int(0.03 * sum(len(rollout.completion) for rollout in make_rollouts()))]
    assert compute_max_relative_error(split, unsplit) < 1e-4 < 1e-2 < compute_max_relative_error(reseeded, unsplit)


@pytest.mark.parametrize("loss_type", [name for name in LOSS_TYPES if name != "bnpo"])
def test_combined_methods_are_invariant_to_micro_batch_split(loss_type, tmp_path):
    options = {"top_entropy_quantile": 0.5, "clip_cov_ratio": 0.02, "kl_cov_ratio": 0.05, "num_iterations": 2}
    options |= {"replay_buffer_class": "SSRReplayBuffer", "entropy_control": "target", "entropy_target": 4.0}
    options |= {"max_steps": 4, "learning_rate": 1e-3, "loss_type": loss_type}
    rollouts = make_rollouts(groups=2, zero_variance_groups=[1])
    runs = [
        train_and_record_gradients(
            make_trainer(make_tiny_model(), rollouts, tmp_path, batch=n, accumulation=8 // n, **options)
        )
        for n in (8, 2)
    ]
    assert max(map(compute_max_relative_error, *runs)) < 2e-4


def test_single_micro_batch_step_needs_no_extra_forward(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, top_entropy_quantile=0.2, clip_cov_ratio=0.1)
    calls = []
    trainer.model.model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    trainer.train()
    assert calls == [True]


def make_candidates(entropy):
    group = DataParallelGroup(SimpleNamespace(device="cpu", process_index=0, num_processes=1))
    keys = random_keys.hash_to_uniform(0, np.arange(len(entropy)))
    return Candidates(entropy, *[entropy] * 3, np.ones_like(entropy), entropy, keys, len(entropy), group)


def select_top_fraction(entropy, fraction):
    return TopEntropy(SimpleNamespace(top_entropy_quantile=fraction)).choose(make_candidates(entropy))


def test_quantile_supports_more_than_2_to_the_24_tokens():
    entropy = np.arange(2**24 + 9, dtype=np.float64) % 10
    assert select_top_fraction(entropy, 0.15).sum() == (entropy >= 8).sum()


@pytest.mark.parametrize("seed", range(20))
def test_quantile_matches_torch_quantile(seed):
    torch.manual_seed(seed)
    entropy, fraction = torch.randint(50, (1 + 3 * seed,)).double(), torch.rand(()).item()
    assert np.array_equal(select_top_fraction(entropy.numpy(), fraction), entropy >= entropy.quantile(1 - fraction))


@pytest.mark.parametrize("seed", range(10))
def test_radix_selection_is_exact_and_ties_add_no_tokens(seed):
    rng = np.random.default_rng(seed)
    pool = [*rng.normal(size=20) * 10.0 ** rng.integers(-30, 30, 20), 1, np.nextafter(1, 2), 0.0, -0.0, np.inf, -np.inf]
    values = rng.choice(pool, 200)
    tokens, ordered = make_candidates(values), np.sort(values)[::-1]
    for k in (1, *rng.integers(1, 200, 5), 200):
        assert tokens.kth_largest(values, k) == ordered[k - 1]
        assert np.array_equal(np.sort(values[tokens.largest(values, k / 200)])[::-1], ordered[:k])


def test_random_keys_are_uniform_and_uncorrelated():
    keys, next_step = (random_keys.hash_to_uniform(7, step, np.arange(200)[:, None], np.arange(200)) for step in (3, 4))
    assert np.histogram(keys, 10, (0, 1))[0].tolist() == pytest.approx([4000] * 10, rel=0.06)
    for other in (np.roll(keys, 1, 0), np.roll(keys, 1, 1), next_step):
        assert abs(np.corrcoef(keys.ravel(), other.ravel())[0, 1]) < 0.02
