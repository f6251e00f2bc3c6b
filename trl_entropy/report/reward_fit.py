"""Fit R = -a exp(H) + b to reward R and entropy H (arXiv 2505.22617), and detect runs where it does not apply."""

from typing import NamedTuple

import numpy as np

from ..entropy_trend import CHANGE_FACTOR
from .formatting import format_number
from .runs import Run

MIN_POINTS = 4
# Every other entropy option acts on entropy.
NEUTRAL_OPTIONS = {"top_entropy_quantile", "replay_buffer_class", "ssr_capacity_scalar", "ssr_alpha"}


class FitPoints(NamedTuple):
    entropy: np.ndarray
    reward: np.ndarray
    source: str


class RewardFit(NamedTuple):
    a: float
    b: float
    rmse: float
    r_squared: float
    ceiling_error: float

    @property
    def ceiling(self) -> float:
        """The reward predicted at zero entropy."""
        return self.b - self.a


def collect_fit_points(run: Run) -> FitPoints:
    """Return entropy and reward in step order, from the first evaluation dataset with rewards or else from training."""
    train_entropy = run.get_series("entropy")
    for name, evaluations in run.evaluations.items():
        rows = [(evaluation.step, evaluation.metrics) for evaluation in evaluations if "reward" in evaluation.metrics]
        if rows and len(train_entropy.steps):
            entropies = [metrics.get("entropy", np.interp(step, *train_entropy)) for step, metrics in rows]
            source = "evaluation reward" if name == "eval" else f"evaluation reward ({name})"
            return FitPoints(np.array(entropies), np.array([metrics["reward"] for _, metrics in rows]), source)
    entropy, reward = run.align_series("entropy", "reward")
    return FitPoints(entropy.values, reward.values, "training reward")


def fit_reward(run: Run) -> RewardFit | str:
    """Return the least-squares fit for `run`, or the reason why it would be invalid."""
    entropy, reward, source = collect_fit_points(run)
    # A trainer state stores no options, so the logged control signals are checked too.
    has_control_signal = any(run.get_series(name).values.any() for name in ("entropy_coef", "entropy/control"))
    if has_control_signal or any(value for name, value in run.settings.items() if name not in NEUTRAL_OPTIONS):
        return "the run controls entropy, and the law describes runs that do not"
    if len(reward) < MIN_POINTS:
        return f"it needs {MIN_POINTS} points with both entropy and {source}, and the run has {len(reward)}"
    trend = run.trend
    if trend.rose:
        return "entropy rose, and the law describes runs in which it falls"
    if not (trend.fell or trend.collapsed):
        start, end = format_number(trend.start or 0), format_number(trend.level or 0)
        return f"entropy barely changed (from {start} to {end} nats)"
    if entropy.max() <= CHANGE_FACTOR * entropy.min():
        return "entropy barely changed between the evaluations"
    if np.ptp(reward) == 0:
        return "reward never changed"

    # With exp(H) - 1 as the regressor, the intercept is the ceiling b - a, so the fit yields its standard error.
    regressor = np.expm1(entropy)
    (slope, ceiling), covariance = np.polyfit(regressor, reward, 1, cov=True)
    slope_error, ceiling_error = np.sqrt(np.diag(covariance))
    if -slope <= 2 * slope_error:
        return "reward did not clearly rise as entropy fell"
    mean_squared_error = np.mean((reward - (ceiling + slope * regressor)) ** 2)
    r_squared = 1 - mean_squared_error / reward.var()
    return RewardFit(*map(float, (-slope, ceiling - slope, np.sqrt(mean_squared_error), r_squared, ceiling_error)))
