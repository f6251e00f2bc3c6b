"""Confidence interval for a difference in held-out score, treating both the seeds and the prompts as samples.

A score is modeled as the sum of a group mean, a seed effect, a prompt effect within the group, and noise. All seeds are
evaluated on the same prompts, so prompt difficulty cancels. Each variance component gets the t quantile of its own
degrees of freedom (Banerjee's interval). Welch's pooled degrees of freedom undercover with two or three seeds.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
# Scores are means of rewards, so a smaller difference is rounding error.
_ROUNDING_TOLERANCE = 1e-9


class Difference(NamedTuple):
    """A difference of means with its confidence interval. The bounds are None if each side has a single score."""

    value: float
    low: float | None
    high: float | None
    covers_seeds: bool
    covers_prompts: bool

    @property
    def sign(self) -> int:
        """1 if the interval is above zero, -1 if it is below zero, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > _ROUNDING_TOLERANCE) - (self.high < -_ROUNDING_TOLERANCE)


@cache
def compute_t_quantile(dof: int) -> float:
    """Return the two-sided `CONFIDENCE` quantile of Student's t distribution with `dof` degrees of freedom."""
    # With t = sqrt(dof) * tan(angle), the density of the angle is proportional to cos(angle) ** (dof - 1).
    angles = np.linspace(0, np.pi / 2, 20_001)
    density = np.cos(angles) ** (dof - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return float(np.sqrt(dof) * np.tan(np.interp(CONFIDENCE * mass[-1], mass, angles)))


def _estimate_residual_variance(scores: np.ndarray) -> float:
    """Return the part of the variance of `scores.mean()` that neither seed effects nor prompt effects explain."""
    seed_count, prompt_count = scores.shape
    if seed_count < 2:
        return 0.0
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    return (residuals**2).sum() / ((seed_count - 1) * (prompt_count - 1)) / scores.size


def estimate_difference(scores: np.ndarray, baseline: np.ndarray) -> Difference:
    """Estimate the mean of `scores` minus the mean of `baseline`.

    Args:
        scores: Shape (seeds, prompts).
        baseline: Shape (baseline seeds, prompts), with the same prompts in the same order.

    Returns:
        The difference and its `CONFIDENCE` interval.
    """
    by_prompt = scores.mean(axis=0) - baseline.mean(axis=0)
    value, prompt_count = float(by_prompt.mean()), len(by_prompt)
    sides = (scores, baseline)
    # Each component is a variance of the difference and its degrees of freedom.
    components = [(side.mean(axis=1).var(ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
    covers_seeds = len(components) == 2
    if prompt_count > 1:
        # The variances over seeds and over prompts both include the residual variance, which must count once.
        residual_variance = sum(map(_estimate_residual_variance, sides))
        components.append((max(0.0, by_prompt.var(ddof=1) / prompt_count - residual_variance), prompt_count - 1))
    if not components:
        return Difference(value, None, None, False, False)
    margin = float(np.sqrt(sum(compute_t_quantile(dof) ** 2 * variance for variance, dof in components)))
    return Difference(value, value - margin, value + margin, covers_seeds, prompt_count > 1)
