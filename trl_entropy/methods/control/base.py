"""The controller interface, whose default implementation is a fixed or scheduled entropy bonus."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch import Tensor

from ...entropy_trend import EntropyTrend

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig


class Action(NamedTuple):
    """A controller's output for one optimizer step."""

    coef: float = 0.0  # the coefficient of the entropy bonus
    reweight: float = 0.0  # the strength of advantage reweighting
    signal: float | None = None  # the control signal, independent of the reward scale; logged as `entropy/control`
    target: float | None = None  # logged as `entropy/target`
    relative_coef: float = 0.0  # a coefficient in units of the step's advantage scale; the larger magnitude applies
    # A completion whose mean entropy is below `floor` times its prompt's difficulty gets an additional bonus.
    floor: float | None = None  # in nats
    floor_gain: float = 0.0  # the coefficient per nat of the gap

    def resolve_coefficients(self, advantage_scale: float, mean_length: float) -> Self:
        """Return the action with its final `coef` and `floor_gain`.

        A completion's tokens share one reward, and each affects it by about `1 / sqrt(length)`. The bonus acts on each
        token in full, so `floor_gain` is scaled by the same factor.

        Args:
            advantage_scale: The root mean square of the step's token advantages.
            mean_length: The step's mean completion length, in tokens.
        """
        coef = max(self.coef, self.relative_coef * advantage_scale, key=abs)
        return self._replace(coef=coef, floor_gain=self.floor_gain / math.sqrt(max(1.0, mean_length)))


class TruncationPenalty(NamedTuple):
    """Trains on the completions that `mask_truncated_completions` would drop, while a controller lowers entropy.

    They get the negative bonus, which alone would make degenerate completions confident but no less frequent. Those
    above `ceiling` therefore also get a negative advantage, which replaces the one from their reward.
    """

    ceiling: float  # in nats
    gain: float  # per multiple of `ceiling` by which the mean entropy exceeds it
    advantage_scale: float  # the maximum magnitude of the advantage

    def compute_advantages(self, mean_entropy: Tensor) -> Tensor:
        """Return an advantage in [-advantage_scale, 0] for each completion's `mean_entropy`, in the same shape."""
        return -self.advantage_scale * (self.gain * (mean_entropy / self.ceiling - 1)).clamp(0, 1)


class Reading(NamedTuple):
    """A controller's input: one optimizer step's measurements on the newly sampled tokens of all ranks."""

    entropy: float
    kept_entropy: float  # of the tokens that `top_entropy_quantile` keeps
    advantage_scale: float  # the root mean square of the token advantages, in the units of the bonus
    # Fields of the run's `EntropyTrend`. With the defaults, `entropy` is treated as exact.
    start: float | None = None
    level: float | None = None
    level_batches: int = 1
    noise: float = 0.0
    rose: bool = False
    fell: bool = False

    def with_trend(self, trend: EntropyTrend) -> Self:
        """Return a copy with the fields of `trend`, which must already include this step."""
        reading = self._replace(start=trend.start, level=trend.level, level_batches=trend.level_batches)
        return reading._replace(noise=trend.noise, rose=trend.rose, fell=trend.fell)


class Controller:
    """Applies `entropy_coef`, optionally on a schedule. Subclasses implement feedback control.

    `args` is replaced with the current option values before every step. In all methods, `progress` runs from 0 on the
    first step to 1 on the last.
    """

    name = "fixed"

    def __init__(self, args: "EntropyGRPOConfig") -> None:
        self.args = args

    def action(self, progress: float) -> Action:
        """Return the action for the step at `progress`. It may be called repeatedly, and must not change state."""
        return Action(self._apply_schedule(self.args.entropy_coef, self.args.entropy_coef_final, progress))

    def get_truncation_penalty(self, progress: float) -> TruncationPenalty | None:
        """Return the penalty for the step at `progress`, or None unless feedback control makes its bonus negative."""
        return None

    def observe(self, reading: Reading, progress: float) -> None:
        """Update the state after a training step that had tokens and finite results.

        Args:
            reading: The step's measurements, which are equal on all ranks.
            progress: The position of that step in the run.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable copy of everything that `observe` changes."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state` from `state_dict`. The fixed bonus has none: a resumed run reads it from the config."""

    def start_afresh(self, start_entropy: float | None) -> str:
        """Initialize the controller in the middle of a run that has no saved state for it.

        Args:
            start_entropy: The run's starting entropy in nats, if known.

        Returns:
            A sentence that describes the initial state, for the warning to the user.
        """
        return f"It starts from `entropy_coef={self.args.entropy_coef}`."

    def _apply_schedule(self, initial: float, final: float | None, progress: float) -> float:
        """Interpolate from `initial` to `final` along `entropy_schedule`. Return `initial` if `final` is None."""
        fraction = progress if self.args.entropy_schedule == "linear" else (1 - math.cos(math.pi * progress)) / 2
        return initial if final is None else initial + (final - initial) * fraction
