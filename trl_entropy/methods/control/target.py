"""`entropy_control="target"`: lets entropy fall to the target, stops it there, then corrects in both directions."""

import math

from .base import Action, Reading
from .feedback import HIGH_NOISE, FeedbackController, compute_level_confidence, compute_log_error, compute_signal
from .kalman import Forecast

# Entropy is near the target if its log exceeds the target's by at most this margin.
NEAR_MARGIN = 0.1
# The controller may start to slow the decrease this many steps before entropy is near the target.
LOOKAHEAD_STEPS = 3
# The target counts as reached after this many consecutive steps near it, which measurement noise rarely produces.
CONFIRMATION_STEPS = 3
# A target below this fraction of the starting entropy cannot be near until entropy has fallen significantly.
DISTANT_TARGET_FRACTION = 0.7


class TargetController(FeedbackController):
    """Holds the mean entropy at a target, by default half the starting entropy."""

    name = "target"

    def get_target(self, progress: float) -> float | None:
        """Return the target at `progress` in nats, or None if it depends on a starting entropy that is unknown."""
        initial = self._get_initial_target(lambda start: start / 2)
        return None if initial is None else self._apply_schedule(initial, self.args.entropy_target_final, progress)

    def get_ceiling(self, progress: float) -> float:
        # The policy has been at its starting entropy, so that level is safe to enforce even if the target is not.
        return max(self.loop.start or 0.0, self.get_target(progress) or 0.0)

    def action(self, progress: float) -> Action:
        if self.args.entropy_actuator == "advantage":
            return Action(reweight=self.loop.signal, signal=self.loop.signal, target=self.get_target(progress))
        return self.loop.get_bonus_action()._replace(target=self.get_target(progress))

    def observe(self, reading: Reading, progress: float) -> None:
        forecast = self.loop.update_estimates(reading)
        target = self.get_target(progress) or max(reading.entropy, 1e-6)
        signal = compute_signal(target, forecast, reading)
        if self.loop.steps_near < CONFIRMATION_STEPS:
            signal = self._limit_approach_signal(signal, target, forecast, reading)
        self.loop.set_signal(signal, self.get_ceiling(progress), forecast, reading)

    def _limit_approach_signal(self, signal: float, target: float, forecast: Forecast, reading: Reading) -> float:
        """Limit `signal` until `target` is reached: positive only near it, and negative only to undo earlier signal."""
        loop = self.loop
        error = math.log(target) - forecast.weights @ forecast.level
        is_near = error >= -NEAR_MARGIN
        if reading.noise > HIGH_NOISE:
            if target < DISTANT_TARGET_FRACTION * (loop.start or 0.0) and not reading.fell:
                signal = min(signal, 0.0)  # a few low measurements are not a significant decrease
            is_near = compute_log_error(target, reading) >= -NEAR_MARGIN and compute_level_confidence(reading) == 1
        loop.steps_near = loop.steps_near + 1 if is_near else 0
        if error - LOOKAHEAD_STEPS * min(forecast.weights @ forecast.slope, 0.0) < -NEAR_MARGIN:
            signal = min(signal, 0.0)
        signal = max(signal, 0.0 - loop.signal_sum)
        loop.signal_sum += signal
        return signal
