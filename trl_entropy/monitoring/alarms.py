"""Turns the entropy trend into warnings, each with a diagnosis and a remedy."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

from ..entropy_trend import (
    COLLAPSE_FRACTION,
    EntropyTrend,
    EntropyTrendEstimator,
    StepMeasurement,
    get_explosion_threshold,
)
from .advice import get_advice
from .floors import CONTROLLER_GRACE_STEPS, FLOOR_WINDOW_STEPS, is_below_floors
from .runlog import Alarm

# An alarm can be raised again after this many consecutive steps without its symptom.
RECOVERY_STEPS = 50
_VERSION_1_MAX_ENTROPIES = 9
_STATE_FIELDS = ("steps_collapsed", "raised", "entropies", "floors")


@dataclass
class Alarms:
    """Tracks which alarms are raised, so that each is reported once per occurrence."""

    trend_estimator: EntropyTrendEstimator = field(default_factory=EntropyTrendEstimator)
    steps_collapsed: int = 0
    raised: dict[str, int] = field(default_factory=dict)  # alarm -> consecutive steps without its symptom
    # Under "auto", the mean entropy and the mean floor of the latest steps of a collapse.
    entropies: list[float] = field(default_factory=list)
    floors: list[float] = field(default_factory=list)

    def check_step(self, step: StepMeasurement, target: float | None, options: Mapping[str, Any]) -> dict[Alarm, str]:
        """Add a step to the trend estimator, and test the alarm conditions.

        Args:
            step: The step's measurement.
            target: The step's entropy target in nats, or under "auto" its mean floor.
            options: Option values by name.

        Returns:
            The message of each newly raised alarm.
        """
        self.trend_estimator.add_measurement(step)
        trend = self.trend_estimator.get_trend()
        self.steps_collapsed = self.steps_collapsed + 1 if trend.collapsed else 0
        control = options.get("entropy_control")
        collapsed = self.steps_collapsed >= (CONTROLLER_GRACE_STEPS if control else 1)
        exploded = trend.exploded
        if control == "auto":
            if not trend.collapsed:
                self.entropies, self.floors = [], []
            elif step.entropy is not None and target is not None:
                self.entropies = [*self.entropies[1 - FLOOR_WINDOW_STEPS :], step.entropy]
                self.floors = [*self.floors[1 - FLOOR_WINDOW_STEPS :], target]
            collapsed = collapsed and is_below_floors(self.entropies, self.floors, trend.start or 0.0)
        elif target is not None and trend.level is not None and options.get("entropy_target_final") is not None:
            # A scheduled target leaves the starting entropy by design, so entropy must also be far from the target.
            collapsed = collapsed and trend.level < COLLAPSE_FRACTION * target
            exploded = exploded and trend.level > get_explosion_threshold(target)

        messages = {}
        for alarm, is_triggered, has_symptom in (
            (Alarm.COLLAPSE, collapsed, trend.fell),
            (Alarm.EXPLOSION, exploded, trend.rose),
            (Alarm.TRUNCATION, trend.truncated, step.masked_fraction > 0),
            (Alarm.NON_FINITE, trend.non_finite, trend.non_finite),
        ):
            if alarm in self.raised:
                self.raised[alarm] = 0 if has_symptom else self.raised[alarm] + 1
                if self.raised[alarm] >= RECOVERY_STEPS:
                    del self.raised[alarm]
            elif is_triggered:
                self.raised[alarm] = 0
                messages[alarm] = f"{self._format_diagnosis(alarm, trend)} {get_advice(alarm, options, trend.start)}"
        return messages

    def check_weights(self, are_finite: bool) -> dict[Alarm, str]:
        """Return the non-finite alarm unless the final weights `are_finite`. No step measures the last update."""
        if are_finite or Alarm.NON_FINITE in self.raised:
            return {}
        self.raised[Alarm.NON_FINITE] = 0
        return {Alarm.NON_FINITE: f"The weights are NaN or infinite. {get_advice(Alarm.NON_FINITE, {})}"}

    def _format_diagnosis(self, alarm: Alarm, trend: EntropyTrend) -> str:
        if alarm is Alarm.NON_FINITE:
            return "The loss or the entropy is NaN or infinite, which is likely to corrupt the weights."
        if alarm is Alarm.TRUNCATION:
            fractions = self.trend_estimator.masked_history
            return (
                f"{sum(fractions) / len(fractions):.0%} of the latest tokens were masked as truncated. They give no "
                "gradient, and without `entropy_control`, `entropy` excludes them and can miss an entropy explosion."
            )
        levels = f"{trend.level:.3g} nats, from {trend.start:.3g} at the start"
        if alarm is Alarm.COLLAPSE:
            return f"Entropy is collapsing: {levels}. The policy is ceasing to explore."
        return f"Entropy is exploding: {levels}. Completions may be degenerating into noise."

    def state_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable copy of the state, including the trend estimator's."""
        return {"history": self.trend_estimator.state_dict()} | {key: copy(getattr(self, key)) for key in _STATE_FIELDS}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore from `state_dict` or from version 1's `start`, `recent` and `raised`. `state` may be empty."""
        if "history" in state:
            values = {key: copy(state[key]) for key in _STATE_FIELDS if key in state}
            return cls(EntropyTrendEstimator.from_state_dict(state["history"]), **values)
        estimator, recent = EntropyTrendEstimator(), state.get("recent", [])
        if len(recent) == _VERSION_1_MAX_ENTROPIES:  # the steps between the start and `recent` were not stored
            estimator = EntropyTrendEstimator([state["start"]], [state["start"]], batch_count=1, start_is_final=True)
        for entropy in recent:
            estimator.add_measurement(StepMeasurement(entropy))
        return cls(estimator, raised=dict.fromkeys(state.get("raised", []), 0))
