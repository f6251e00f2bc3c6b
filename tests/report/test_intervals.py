"""The interval of a difference: against textbook cases, and by simulation."""

import statistics

import numpy as np
import pytest

from benchmarks.report import SCENARIOS, simulate_coverage
from trl_entropy.report.intervals import compute_t_quantile, estimate_difference

RARE_FAILURE = "One seed in five fails, in one group"


@pytest.mark.parametrize(("dof", "expected"), [(1, 12.7062), (2, 4.3027), (4, 2.7764), (30, 2.0423), (10**5, 1.96)])
def test_t_quantile_matches_reference_table(dof, expected):
    assert compute_t_quantile(dof) == pytest.approx(expected, abs=2e-4)


def test_single_seed_per_side_gives_paired_t_interval():
    scores, baseline = np.random.default_rng(0).random((2, 1, 31))
    differences = (scores - baseline)[0].tolist()
    mean, margin = statistics.mean(differences), 2.0423 * statistics.stdev(differences) / 31**0.5
    assert estimate_difference(scores, baseline) == pytest.approx(
        (mean, mean - margin, mean + margin, False, True), abs=1e-5
    )


def test_means_without_prompts_give_interval_over_seeds():
    actual = estimate_difference(np.array([[0.81], [0.87], [0.78]]), np.array([[0.5], [0.5]]))
    margin = 4.3027 * statistics.stdev([0.81, 0.87, 0.78]) / 3**0.5
    assert actual == pytest.approx((0.32, 0.32 - margin, 0.32 + margin, True, False), abs=1e-5)
    assert estimate_difference(np.array([[0.9]]), np.array([[0.1]]))[1:3] == (None, None)


@pytest.mark.parametrize("seed", range(5))
def test_interval_scales_with_rewards_and_ignores_prompt_difficulty(seed):
    rng = np.random.default_rng(seed)
    scores, baseline, difficulty = rng.random((3, 20)), rng.random((4, 20)), rng.normal(0, 5, 20)
    value, low, high, *_ = estimate_difference(scores, baseline)
    assert estimate_difference(7 * scores + difficulty, 7 * baseline + difficulty)[:3] == pytest.approx(
        (7 * value, 7 * low, 7 * high)
    )
    assert estimate_difference(baseline, scores)[:3] == pytest.approx((-value, -high, -low))


def test_rounding_error_is_not_significant():
    assert estimate_difference(np.full((3, 9), 0.1 + 0.2), np.full((3, 9), 0.3)).sign == 0


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != RARE_FAILURE])
def test_coverage_holds_with_few_seeds_and_skewed_outcomes(name):
    # With a true coverage of 95%, 500 trials give less than 92% with a probability of about 0.001.
    assert min(simulate_coverage(SCENARIOS[name], seeds, 500) for seeds in ((2, 2), (3, 3), (5, 2), (5, 5))) >= 0.92


def test_coverage_is_nominal_with_many_seeds():
    assert 0.93 < simulate_coverage(SCENARIOS["Seeds vary alike"], (20, 20), 1000) < 0.97


def test_coverage_drops_with_unobserved_rare_failure():
    assert 0.75 < simulate_coverage(SCENARIOS[RARE_FAILURE], (5, 5), 500) < 0.9
