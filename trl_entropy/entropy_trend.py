"""Estimates a run's starting entropy, its current level and their noise, and detects collapse and explosion.

The controllers, the alarms and the report all use this estimate. The module imports neither them nor torch.

A step's entropy is a noisy measurement of the policy's: with one prompt per step and a confident policy, it ranges
from 0 to ten times the mean. Most of it comes from a few uncertain tokens, so its variance is roughly proportional to
its mean, as for a count. That ratio, the dispersion, is estimated from the run. It determines how many batches are
averaged, and a quasi-Poisson likelihood-ratio test determines whether a change is significant.
"""

import math
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

COLLAPSE_FRACTION = 0.4
# The default target is this fraction of the starting entropy, so noise around it must not count as a collapse.
HEALTHY_FRACTION = 0.5
CHANGE_FACTOR = 1.35
_MASKED_FRACTION_THRESHOLD = 0.5
_MASKED_WINDOW_SIZE = 4

# The constants below were tuned on recorded runs. `benchmarks/alarms.py` evaluates them on other runs.
# Standard errors of the start and the level, relative to the start, that determine their averaging windows.
_START_ERROR = 0.05
_LEVEL_ERROR = 0.15
_MAX_WINDOW_SIZE = 96
_SIGMAS = 3.3
# A longer run performs more tests, so the squared bound grows by these multiples of the log of its length.
_CHANGE_BOUND_GROWTH = 2.5
_HEALTHY_BOUND_GROWTH = 2.0
_PRIOR_DISPERSION_NATS = 0.14  # of a batch with one prompt
_PRIOR_DEGREES_OF_FREEDOM = 6

# The checkpoint key of each field of `EntropyTrendEstimator`, in field order.
_STATE_KEYS = "first latest batches start_is_final prompts variance_sum entropy_sum freedom masked non_finite"


class StepMeasurement(NamedTuple):
    """One optimizer step's input to the estimator. The `step` record in `runlog.py` documents the optional fields."""

    entropy: float | None  # None if the step has no tokens or its entropy is not finite
    standard_error: float | None = None
    prompt_count: int = 0
    reused: bool = False
    masked_fraction: float = 0.0
    non_finite: bool = False

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Parse a `step` record of any version of the run log."""
        metrics = record["metrics"]
        # Version 1 omits the loss only if it is not finite, and the entropy alone only if every token was masked.
        has_coef = "entropy_coef" in metrics
        non_finite = bool(record.get("non_finite")) or (has_coef and "policy_loss" not in metrics)
        all_masked = has_coef and "entropy" not in metrics and not non_finite
        entropy = metrics.get("entropy")
        if entropy is not None and not math.isfinite(entropy):  # only `trainer_state.json` stores such values
            entropy, non_finite = None, True
        masked = record.get("masked", float(all_masked and "completions/clipped_ratio" not in metrics))
        return cls(entropy, record.get("error"), record.get("prompts", 0), "reused" in record, masked, non_finite)


class EntropyTrend(NamedTuple):
    """The estimate after a run's latest step. The entropy flags are set only by statistically significant changes."""

    start: float | None  # mean entropy of the first batches; None if no step has an entropy
    level: float | None  # mean entropy of the latest batches
    fell: bool = False  # by `CHANGE_FACTOR`
    rose: bool = False
    collapsed: bool = False  # `level` is below `COLLAPSE_FRACTION * start`, regardless of any target
    exploded: bool = False  # `level` is above `get_explosion_threshold(start)`, regardless of any target
    truncated: bool = False  # at least half of the latest tokens are masked, and `level` may exclude them
    non_finite: bool = False  # the latest step's loss or entropy is NaN or infinite
    level_batches: int = 1  # the number of batches that `level` averages
    noise: float = 0.0  # the standard error of one batch at the starting entropy, relative to that entropy


def get_explosion_threshold(entropy: float) -> float:
    """Return twice `entropy`, but at least 0.5 nats more, so that a rise from 0.05 to 0.1 nats is no explosion."""
    return max(2.0 * entropy, entropy + 0.5)


@dataclass
class EntropyTrendEstimator:
    """Accumulates step measurements in bounded memory, with one entropy per generation batch."""

    initial_entropies: list[float] = field(default_factory=list)
    recent_entropies: list[float] = field(default_factory=list)
    batch_count: int = 0
    start_is_final: bool = False  # if set, `initial_entropies` holds exactly the batches that the start averages
    prompt_count: int = 1  # of the latest batch
    # Sums of variance estimates and of the entropies at which they were taken, weighted by degrees of freedom.
    variance_sum: float = 0.0
    entropy_sum: float = 0.0
    degrees_of_freedom: float = 0.0
    masked_history: list[float] = field(default_factory=list)  # the masked fraction of each of the latest batches
    non_finite: bool = False

    def add_measurement(self, measurement: StepMeasurement) -> None:
        """Update the estimate with the next step's `measurement`."""
        self.non_finite = measurement.non_finite
        if not measurement.reused:
            self.masked_history = [*self.masked_history[1 - _MASKED_WINDOW_SIZE :], measurement.masked_fraction]
        if measurement.entropy is None:
            return
        entropy = max(measurement.entropy, 0.0)
        if measurement.reused and self.batch_count:  # a newer value for the same prompts is no independent sample
            self.recent_entropies[-1] = entropy
            return
        self._update_dispersion(entropy, measurement)
        self.batch_count += 1
        self.recent_entropies = [*self.recent_entropies[1 - _MAX_WINDOW_SIZE :], entropy]
        if not self.start_is_final:
            self._update_start_window(entropy)

    def get_start_entropy(self) -> float | None:
        """Return `get_trend().start` without running the significance tests."""
        return _compute_mean(self._get_start_window()) if self.batch_count else None

    def get_trend(self) -> EntropyTrend:
        """Return the estimate from all measurements so far."""
        truncated = sum(value >= _MASKED_FRACTION_THRESHOLD for value in self.masked_history) == _MASKED_WINDOW_SIZE
        if (start := self.get_start_entropy()) is None:
            return EntropyTrend(None, None, truncated=truncated, non_finite=self.non_finite)
        baseline = self._get_start_window()
        size = self._get_window_size(_LEVEL_ERROR)
        level = _compute_mean(self.recent_entropies[-size:])
        noise = math.sqrt(self._get_dispersion() / self._get_early_entropy())
        fell = level * CHANGE_FACTOR < start and self._differs_from_baseline(baseline, downward=True)
        rose = level > start * CHANGE_FACTOR and self._differs_from_baseline(baseline, downward=False)
        collapsed = fell and level < COLLAPSE_FRACTION * start and self._is_below_healthy_level(baseline)
        exploded = rose and level > get_explosion_threshold(start)
        return EntropyTrend(start, level, fell, rose, collapsed, exploded, truncated, self.non_finite, size, noise)

    def state_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable copy of the fields. `asdict` is too slow to call at every step."""
        return dict(zip(_STATE_KEYS.split(), map(copy, vars(self).values()), strict=True))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore an estimator from the result of `state_dict`."""
        return cls(*(copy(state[key]) for key in _STATE_KEYS.split()))

    def _update_dispersion(self, entropy: float, measurement: StepMeasurement) -> None:
        estimates = []
        if self.batch_count >= 3:
            # The second difference is invariant to a linear trend. Exclude the newest batch, so that a sudden drop
            # does not inflate the variance it is tested against. Successive triples overlap, so each has weight 0.5.
            before, middle, after = self.recent_entropies[-3:]
            estimates.append(((before - 2 * middle + after) ** 2 / 6, (before + middle + after) / 3, 0.5))
        if measurement.standard_error is not None:
            estimates.append((measurement.standard_error**2, entropy, measurement.prompt_count - 1))
        for variance, level, weight in estimates:
            self.variance_sum += variance * weight
            self.entropy_sum += level * weight
            self.degrees_of_freedom += weight
        self.prompt_count = max(1, measurement.prompt_count)

    def _update_start_window(self, entropy: float) -> None:
        """Append `entropy` to the initial batches, and freeze the window once entropy has changed significantly."""
        if len(self.initial_entropies) < _MAX_WINDOW_SIZE:
            self.initial_entropies.append(entropy)
        window = self._get_start_window()
        downward = entropy < _compute_mean(window)
        if self.batch_count >= 3 * _MAX_WINDOW_SIZE or self._differs_from_baseline(window, downward):
            self.initial_entropies = window
            self.start_is_final = True

    def _get_start_window(self) -> list[float]:
        return self.initial_entropies[: None if self.start_is_final else self._get_window_size(_START_ERROR)]

    def _get_early_entropy(self) -> float:
        return max(_compute_mean(self.initial_entropies[: max(1, self.batch_count // 3)]), 1e-9)

    def _get_dispersion(self) -> float:
        prior_weight = _PRIOR_DEGREES_OF_FREEDOM * self._get_early_entropy()
        prior = _PRIOR_DISPERSION_NATS / self.prompt_count
        return (self.variance_sum + prior * prior_weight) / (self.entropy_sum + prior_weight)

    def _get_window_size(self, relative_error: float) -> int:
        """Return the number of batches whose mean has a standard error of `relative_error`, up to 1/3 of the run."""
        required = math.ceil(self._get_dispersion() / self._get_early_entropy() / relative_error**2)
        return max(1, min(required, self.batch_count // 3, _MAX_WINDOW_SIZE))

    def _is_below_healthy_level(self, baseline: list[float]) -> bool:
        healthy = [HEALTHY_FRACTION * entropy for entropy in baseline]
        return self._differs_from_baseline(healthy, downward=True, sigmas=0.0, growth=_HEALTHY_BOUND_GROWTH)

    def _differs_from_baseline(
        self, baseline: list[float], downward: bool, sigmas: float = _SIGMAS, growth: float = _CHANGE_BOUND_GROWTH
    ) -> bool:
        """Return whether any window of recent batches is significantly below (if `downward`) or above `baseline`."""
        squared_sigmas = sigmas**2 + growth * math.log(max(1, self.batch_count / 8))
        degrees = self.degrees_of_freedom + _PRIOR_DEGREES_OF_FREEDOM
        # Approximates the squared Student's t quantile of equal tail probability, as the dispersion is an estimate.
        bound = self._get_dispersion() * degrees * math.expm1(squared_sigmas / degrees)
        start = _compute_mean(baseline)
        for size in (1, 2, 3, 6, 12, 24, 48, _MAX_WINDOW_SIZE):
            if len(baseline) + size > self.batch_count:
                break
            window = self.recent_entropies[-size:]
            total = sum(window)
            if self.prompt_count == 1:  # winsorize the most extreme batch, so that one outlier prompt is not a change
                if size == 1:
                    continue
                extreme, second_extreme = sorted(window, reverse=not downward)[:2]
                total += second_extreme - extreme
            level = total / size
            if (level < start) == downward and _compute_deviance(start, len(baseline), level, size) > bound:
                return True
        return False


def _compute_mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _compute_deviance(mean_a: float, count_a: int, mean_b: float, count_b: int) -> float:
    """Return twice the Poisson log-likelihood ratio of two separate means against their pooled mean."""
    pooled = (mean_a * count_a + mean_b * count_b) / (count_a + count_b)
    samples = ((mean_a, count_a), (mean_b, count_b))
    return 2 * sum(count * mean * math.log(mean / pooled) for mean, count in samples if mean > 0)


def estimate_trend(measurements: Iterable[StepMeasurement]) -> EntropyTrend:
    """Estimate the trend of a run.

    Args:
        measurements: One per step, in order.

    Returns:
        The trend that the trainer had after the last of those steps.
    """
    estimator = EntropyTrendEstimator()
    for measurement in measurements:
        estimator.add_measurement(measurement)
    return estimator.get_trend()
