"""The report's fit of reward on entropy."""

import math
import statistics

import numpy as np
import pytest

from trl_entropy.report.reward_fit import collect_fit_points, fit_reward

from .logs import COLLAPSE, PROGRESS, TARGET, make_run

IDEAL_REWARD = 1.1 - 0.06 * np.exp(COLLAPSE)


@pytest.mark.parametrize("seed", range(10))
def test_fit_matches_reference_regression(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(10, 200))
    entropy = np.linspace(rng.uniform(1, 4), 0.05, n)
    reward = rng.uniform(-1, 2) - rng.uniform(0.1, 1) * np.exp(entropy) + rng.normal(0, 0.02, n)
    x = [math.exp(value) for value in entropy]
    slope, b = statistics.linear_regression(x, reward.tolist())
    squared_error = sum((r - b - slope * v) ** 2 for v, r in zip(x, reward, strict=True))
    leverage = 1 / n + (1 - statistics.mean(x)) ** 2 / (n * statistics.pvariance(x))
    r_squared = statistics.correlation(x, reward.tolist()) ** 2

    fit = fit_reward(make_run(entropy, reward))
    assert fit == pytest.approx(
        (-slope, b, math.sqrt(squared_error / n), r_squared, math.sqrt(squared_error / (n - 2) * leverage))
    )
    assert fit.ceiling == pytest.approx(b + slope)


def test_fit_skips_steps_without_reward():
    run = make_run(COLLAPSE, np.where(np.arange(30) % 2, IDEAL_REWARD, np.nan))
    assert fit_reward(run)[:2] == pytest.approx((0.06, 1.1))


@pytest.mark.parametrize("has_entropy", [True, False])
def test_fit_prefers_evaluation_reward(has_entropy):
    extra = []
    for step in (1, 5, 10, 20, 30):
        entropy = COLLAPSE[step - 1] * (0.9 if has_entropy else 1)
        metrics = {"reward": 0.7 - 0.03 * math.exp(entropy)} | ({"entropy": entropy} if has_entropy else {})
        extra.append({"kind": "eval", "step": step, "name": "eval", "metrics": metrics})
    run = make_run(COLLAPSE, IDEAL_REWARD, extra=extra)
    assert collect_fit_points(run).source == "evaluation reward"
    assert fit_reward(run)[:2] == pytest.approx((0.03, 0.7))


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (make_run(COLLAPSE, IDEAL_REWARD, settings=TARGET), "controls entropy"),
        (make_run(COLLAPSE, IDEAL_REWARD, settings={"kl_cov_ratio": 2e-3}), "controls entropy"),
        (make_run(COLLAPSE, IDEAL_REWARD, metrics={"entropy_coef": 0.01}), "controls entropy"),
        (make_run(COLLAPSE[:3], IDEAL_REWARD[:3]), "the run has 3"),
        (make_run(COLLAPSE), "the run has 0"),
        (make_run(2 - 0.1 * PROGRESS, PROGRESS), "barely changed"),
        (make_run(COLLAPSE[::-1], IDEAL_REWARD[::-1]), "entropy rose"),
        (make_run(COLLAPSE, 0.3), "never changed"),
        (make_run(COLLAPSE, -IDEAL_REWARD), "did not clearly rise"),
        (make_run(COLLAPSE, np.resize([0.2, 0.8], 30)), "did not clearly rise"),
    ],
)
def test_invalid_fit_returns_reason(run, reason):
    assert reason in fit_reward(run)
