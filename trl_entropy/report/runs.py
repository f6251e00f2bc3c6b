"""The report's representation of a run, independent of the file that it was loaded from."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..entropy_trend import EntropyTrend, StepMeasurement, estimate_trend

# The reward function name that denotes the weighted total.
TOTAL_REWARD = ""


class Series(NamedTuple):
    steps: np.ndarray  # (steps,), ascending
    values: np.ndarray  # (steps,) or (steps, bins)


class Sample(NamedTuple):
    """A logged completion."""

    step: int
    prompt: str
    advantage: float | None
    tokens: list[tuple[str, float | None]]  # text and entropy


class TokenTotals(NamedTuple):
    """Entropy summed over the steps from `first_step` to `step`."""

    first_step: int
    step: int
    entropy: float  # over all tokens
    top_tokens: list[tuple[str, int, float]]  # text, count and summed entropy
    by_position: list[float]  # one sum for each position bin


class Evaluation(NamedTuple):
    """One evaluation on one held-out dataset. Version 1 logs and trainer states have only `metrics`."""

    step: int
    metrics: dict[str, float]
    prompts: list[str]
    rewards: dict[str, np.ndarray]  # reward function or `TOTAL_REWARD` -> (prompts, samples), NaN if missing

    def get_pass_at_k(self, reward_function: str = TOTAL_REWARD) -> dict[int, float]:
        """Map each logged k, in ascending order, to pass@k of `reward_function`. The mean reward is pass@1."""
        prefix = f"rewards/{reward_function}/pass@" if reward_function else "pass@"
        by_k = {int(name[len(prefix) :]): value for name, value in self.metrics.items() if name.startswith(prefix)}
        if not by_k and not reward_function and "reward" in self.metrics:
            return {1: self.metrics["reward"]}
        return dict(sorted(by_k.items()))


@dataclass(eq=False)
class Run:
    name: str
    source: str = ""
    from_trainer_state: bool = False
    model: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # the entropy options
    config: dict[str, Any] | None = None  # all options that affect the model, except the seed; None if not logged
    seed: int | None = None
    status: str = "finished"  # or "running", "interrupted", "stopped" or "failed"
    last_step: int = 0
    max_steps: int | None = None
    best_reward: float | None = None  # of any training completion
    train_metrics: dict[str, Series] = field(default_factory=dict)  # a metric that was never logged has no key
    readings: dict[int, StepMeasurement] = field(default_factory=dict)  # by step
    evaluations: dict[str, list[Evaluation]] = field(default_factory=dict)  # by dataset, in step order
    histograms: Series | None = None  # token counts, (steps, entropy bins)
    position_entropy: Series | None = None  # mean entropy, (steps, position bins), NaN if the bin is empty
    token_totals: list[TokenTotals] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    alarms: list[tuple[int, str]] = field(default_factory=list)
    corrupt_record_count: int = 0

    @cached_property
    def trend(self) -> EntropyTrend:
        return estimate_trend(list(self.readings.values()))

    @property
    def is_in_progress(self) -> bool:
        """Whether the run is still training. A run with non-finite weights counts as ended, regardless of `status`."""
        return self.status == "running" and not self.trend.non_finite

    @property
    def is_unfinished(self) -> bool:
        """Whether the run is in progress or was interrupted. A run that a callback stopped counts as finished."""
        return self.status in ("running", "interrupted") and not self.trend.non_finite

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults. For a trainer state, they are inferred from its metrics."""
        if not self.from_trainer_state:
            return self.settings | (self.config or {})
        if "entropy/control" in self.train_metrics:
            return {"entropy_control": "auto" if "entropy/difficulty" in self.train_metrics else "target"}
        coefficients = self.get_series("entropy_coef").values
        if "entropy/target" in self.train_metrics or len(set(coefficients)) > 1:
            return {"use_adaptive_entropy": True}
        return {"entropy_coef": float(coefficients[-1])} if coefficients.any() else {}

    @property
    def uses_auto(self) -> bool:
        return self.options.get("entropy_control") == "auto"

    def list_reward_functions(self) -> list[str]:
        """List the reward functions whose training mean is logged."""
        return [match[1] for name in self.train_metrics if (match := re.fullmatch("rewards/(.+)/mean", name))]

    def get_series(self, metric_name: str) -> Series:
        """Return the training metric `metric_name`, or an empty series if it was never logged."""
        return self.train_metrics.get(metric_name, Series(np.empty(0, dtype=int), np.empty(0)))

    def align_series(self, left_name: str, right_name: str) -> tuple[Series, Series]:
        """Return two training metrics, restricted to the steps that have both."""
        left, right = self.get_series(left_name), self.get_series(right_name)
        steps, left_index, right_index = np.intersect1d(left.steps, right.steps, True, return_indices=True)
        return Series(steps, left.values[left_index]), Series(steps, right.values[right_index])


def get_tail_length(values: np.ndarray) -> int:
    """Return a tenth of the length of `values`, but at least 2."""
    return max(2, len(values) // 10)
