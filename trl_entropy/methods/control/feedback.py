"""The feedback loop on mean entropy that the "target" and "auto" controllers each own.

The control signal is in units of the step's advantage scale, so neither the reward scale nor the loss type affects it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .base import Action, Controller, Reading, TruncationPenalty
from .kalman import MOMENTUM, PLANT_GAINS, Forecast, KalmanFilterBank

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig

# Asymmetric, because lowering entropy destroys a policy sooner than raising it.
SIGNAL_LIMITS = (-0.5, 1.0)
MIN_ENTROPY = 1e-6
# In a step without advantages the bonus is the entire gradient, which clipping does not shrink, so it is scaled down.
ZERO_ADVANTAGE_SCALE = 0.15
# Above this relative noise, measurements are so skewed that the filters, which take logarithms, underestimate the
# mean. The arithmetic mean of the latest batches then bounds the signal.
HIGH_NOISE = 0.3
# That mean is fully trusted at this relative standard error.
TRUSTED_ERROR = 0.15
MAX_PROPORTIONAL_GAIN = 2.5
# At the minimum signal, a truncated completion at 1.5 times the ceiling gets an advantage of typical magnitude.
TRUNCATION_PENALTY_GAIN = 4.0

# PD gains for each filter: they close at most a fifth of the error per step, and are slightly overdamped.
_PROPORTIONAL_GAINS = np.minimum(MAX_PROPORTIONAL_GAIN, 0.2 / PLANT_GAINS)
_DERIVATIVE_GAINS = np.maximum(0, MOMENTUM - (1 - 1.2 * np.sqrt(_PROPORTIONAL_GAINS * PLANT_GAINS)) ** 2) / PLANT_GAINS


def compute_signal(target: float, forecast: Forecast, reading: Reading) -> float:
    """Return the PD control signal that drives entropy to `target` nats, within `SIGNAL_LIMITS`."""
    errors = math.log(target) - forecast.level
    signals = forecast.equilibrium + _PROPORTIONAL_GAINS * errors - _DERIVATIVE_GAINS * forecast.slope
    # Overshooting costs more than undershooting, so filters with a high plant gain get more weight.
    signal = np.average(signals, weights=forecast.weights * PLANT_GAINS**2)
    if reading.noise > HIGH_NOISE:
        confidence = compute_level_confidence(reading)
        error = compute_log_error(target, reading)
        margin = (1 - confidence) * 2 * reading.noise / math.sqrt(reading.level_batches)  # up to two standard errors
        lower, upper = np.clip([error + margin, error - margin], [-1, 0], [0, 1])
        signal = np.clip(signal, MAX_PROPORTIONAL_GAIN * confidence * lower, MAX_PROPORTIONAL_GAIN * confidence * upper)
    return float(np.clip(signal, *SIGNAL_LIMITS))


def compute_log_error(target: float, reading: Reading) -> float:
    """Return the log of `target` over the recent mean entropy of `reading`."""
    return math.log(target / max(reading.level or reading.entropy, MIN_ENTROPY))


def compute_level_confidence(reading: Reading) -> float:
    """Return the number of batches in `reading.level` over the number that `TRUSTED_ERROR` requires, at most 1."""
    return min(1.0, reading.level_batches * (TRUSTED_ERROR / reading.noise) ** 2)


@dataclass
class FeedbackLoop:
    """Holds the state estimate and the control signal, and enforces a ceiling. Field names are checkpoint keys."""

    start: float | None = None  # the run's starting entropy, refined over its first batches
    signal: float = 0.0  # for the next step
    last_signal: float = 0.0
    advantage_scale: float = 0.0  # an exponential moving average over the steps that had advantages
    signal_sum: float = 0.0  # over the steps before entropy reached the target
    steps_near: int = 0  # consecutive steps near the target, until it counts as reached
    has_risen: bool = False  # whether entropy has ever exceeded the ceiling
    observer: KalmanFilterBank | None = None

    def update_estimates(self, reading: Reading) -> Forecast:
        """Add `reading`, and forecast one step ahead, because a step measures entropy before its own update."""
        entropy = max(reading.entropy, MIN_ENTROPY)
        self.start = reading.start or self.start or entropy
        if reading.advantage_scale > 0:
            rate = 0.1 if self.advantage_scale else 1.0
            self.advantage_scale += rate * (reading.advantage_scale - self.advantage_scale)
        if self.observer is None:
            self.observer = KalmanFilterBank.from_level(math.log(entropy))
        else:
            self.observer.update_filters(self.last_signal, math.log(entropy), SIGNAL_LIMITS)
        return self.observer.predict_step(self.signal)

    def set_signal(self, signal: float, ceiling: float, forecast: Forecast, reading: Reading) -> None:
        """Set the next step's signal to `signal`, or lower if that is needed to keep entropy below `ceiling` nats."""
        self.has_risen |= reading.rose and (reading.level or max(reading.entropy, MIN_ENTROPY)) > ceiling
        if self.has_risen and (ceiling_signal := compute_signal(ceiling, forecast, reading)) < 0:
            signal = min(signal, ceiling_signal)
        self.last_signal, self.signal = self.signal, signal

    def get_bonus_action(self) -> Action:
        """Return the action that applies the signal as an entropy bonus."""
        scale = self.advantage_scale or 1.0  # assume normalized advantages until a step has had some
        return Action(self.signal * scale * ZERO_ADVANTAGE_SCALE, signal=self.signal, relative_coef=self.signal)


class FeedbackController(Controller, ABC):
    """Connects a `FeedbackLoop` to the checkpoint and truncation methods of the `Controller` interface."""

    def __init__(self, args: "EntropyGRPOConfig") -> None:
        super().__init__(args)
        self.loop = FeedbackLoop()

    @abstractmethod
    def get_ceiling(self, progress: float) -> float:
        """Return the entropy, in nats, at which an entropy explosion is stopped."""

    def _get_initial_target(self, get_default: Callable[[float], float]) -> float | None:
        """Return the unscheduled target in nats, by default `get_default(start)`. None while the start is unknown."""
        start, ratio = self.loop.start, self.args.entropy_target_ratio
        if self.args.entropy_target is not None or start is None:
            return self.args.entropy_target
        return start * ratio if ratio else get_default(start)

    def get_truncation_penalty(self, progress: float) -> TruncationPenalty | None:
        if self.loop.signal >= 0 or self.args.entropy_actuator != "bonus":
            return None
        gain = -TRUNCATION_PENALTY_GAIN * self.loop.signal
        return TruncationPenalty(self.get_ceiling(progress), gain, self.loop.advantage_scale or 1.0)

    def state_dict(self) -> dict[str, Any]:
        arrays = self.loop.observer and {name: array.tolist() for name, array in vars(self.loop.observer).items()}
        return vars(self.loop) | {"observer": arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        filters = state["observer"] and KalmanFilterBank(**{name: np.array(x) for name, x in state["observer"].items()})
        self.loop = replace(FeedbackLoop(**state), observer=filters)

    def start_afresh(self, start_entropy: float | None) -> str:
        self.loop = FeedbackLoop(start_entropy)
        start = f"{start_entropy:.3g} nats, as the run began" if start_entropy else "that of the next step"
        return f"It starts with no bonus, and takes the starting entropy to be {start}."
