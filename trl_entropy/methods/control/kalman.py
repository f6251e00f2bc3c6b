"""Estimates the entropy level, its slope and its response to the control signal from noisy measurements.

With `level` the log of the mean entropy and `signal` the controller's output, one optimizer step is modeled as

    slope <- MOMENTUM * slope + plant_gain * (signal - equilibrium + noise)
    level <- level + slope + plant_gain * noise

`equilibrium` is the signal that exactly offsets the policy gradient. `plant_gain` grows with the learning rate and
varies a hundredfold between runs, and the measurement noise depends on the batch. One Kalman filter therefore runs for
each pair on a grid, weighted by its recent predictive likelihood. The grid is part of the checkpoint format.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

MOMENTUM = 0.9  # Adam's default beta1
_GRID = np.meshgrid(np.geomspace(1e-3, 0.5, 10), [0.005, 0.015, 0.04, 0.1, 0.2])
PLANT_GAINS, MEASUREMENT_NOISE_STDS = (axis.ravel() for axis in _GRID)
# Standard deviations per step, in units of the signal.
SLOPE_NOISE_STD = 0.25
LEVEL_NOISE_STD = 0.5
EQUILIBRIUM_DRIFT_STD = 0.02
EQUILIBRIUM_PRIOR_STD = 0.06

LIKELIHOOD_DECAY = 0.98
OUTLIER_SIGMAS = 3.0

_TRANSITION = np.array([[[1, MOMENTUM, -gain], [0, MOMENTUM, -gain], [0, 0, 1]] for gain in PLANT_GAINS])
_CONTROL_INPUT = PLANT_GAINS[:, None] * [1.0, 1.0, 0.0]
_PROCESS_NOISE = SLOPE_NOISE_STD**2 * _CONTROL_INPUT[:, :, None] * _CONTROL_INPUT[:, None]
_PROCESS_NOISE += [np.diag([LEVEL_NOISE_STD * gain, 0, EQUILIBRIUM_DRIFT_STD]) ** 2 for gain in PLANT_GAINS]


class Forecast(NamedTuple):
    """Each filter's predicted state for the next step, and its normalized weight. All have shape (filters,)."""

    level: np.ndarray
    slope: np.ndarray
    equilibrium: np.ndarray
    weights: np.ndarray


@dataclass
class KalmanFilterBank:
    """One filter per grid point, each with the state (level, slope, equilibrium). Field names are checkpoint keys."""

    means: np.ndarray  # (filters, 3)
    covariances: np.ndarray  # (filters, 3, 3)
    scores: np.ndarray  # (filters,) exponentially decayed log-likelihoods

    @classmethod
    def from_level(cls, level: float) -> Self:
        """Initialize every filter at `level`, the first measured log-entropy."""
        count = len(PLANT_GAINS)
        stds = np.stack([MEASUREMENT_NOISE_STDS, 0.1 * PLANT_GAINS, np.full(count, EQUILIBRIUM_PRIOR_STD)], axis=1)
        return cls(np.tile([level, 0.0, 0.0], (count, 1)), stds[:, None] ** 2 * np.eye(3), np.zeros(count))

    def _predict_means(self, signal: float) -> np.ndarray:
        return (_TRANSITION @ self.means[..., None])[..., 0] + _CONTROL_INPUT * signal

    def predict_step(self, signal: float) -> Forecast:
        """Return the forecast after one more step under `signal`."""
        likelihoods = np.exp(self.scores - self.scores.max())
        level, slope, equilibrium = self._predict_means(signal).T
        return Forecast(level, slope, equilibrium, likelihoods / likelihoods.sum())

    def update_filters(self, signal: float, level: float, signal_limits: tuple[float, float]) -> None:
        """Advance by a step that applied `signal`, and correct with the log-entropy `level` measured after it."""
        means = self._predict_means(signal)
        covariances = _TRANSITION @ self.covariances @ _TRANSITION.mT + _PROCESS_NOISE
        innovation = level - means[:, 0]
        variance = covariances[:, 0, 0] + MEASUREMENT_NOISE_STDS**2
        # For robustness to outliers, use a Student's t likelihood (4 degrees of freedom) and inflate the variance.
        negative_log_likelihood = (np.log(variance) + 5 * np.log1p(innovation**2 / variance / 4)) / 2
        self.scores = LIKELIHOOD_DECAY * self.scores - negative_log_likelihood
        variance = np.maximum(variance, (innovation / OUTLIER_SIGMAS) ** 2)
        gain = covariances[:, 0] / variance[:, None]
        self.means = means + gain * innovation[:, None]
        self.means[:, 2] = self.means[:, 2].clip(*signal_limits)  # anti-windup
        self.covariances = covariances - gain[:, :, None] * gain[:, None] * variance[:, None, None]
