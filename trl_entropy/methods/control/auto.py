"""`entropy_control="auto"`: a prompt may lose entropy only to the extent that the policy has solved it.

Each completion has an entropy floor: the target times its prompt's difficulty, which is 1 while all completions are
incorrect and 0 once all are correct. A completion below its floor gets a bonus proportional to the gap, so the policy
exploits solved prompts and explores unsolved ones. There is no integral term, and by default a completion at the
starting entropy gets no bonus.
"""

from ..auto_defaults import get_default_floor
from .base import Action, Reading
from .feedback import FeedbackController

# The bonus coefficient of a one-token completion whose gap equals the full floor, in units of the advantage scale.
FLOOR_GAIN = 1.5
# Entropy often rises somewhat in healthy runs, so the ceiling exceeds the floor by this factor and this margin.
CEILING_FACTOR = 1.35
CEILING_MARGIN_NATS = 0.25


class AutoController(FeedbackController):
    """Applies per-completion floors. It uses its feedback loop only to enforce the ceiling, not to track a mean."""

    name = "auto"

    def get_ceiling(self, progress: float) -> float:
        baseline = max(self.loop.start or 0.0, self._get_initial_target(get_default_floor) or 0.0)
        return max(CEILING_FACTOR * baseline, baseline + CEILING_MARGIN_NATS)

    def action(self, progress: float) -> Action:
        action = self.loop.get_bonus_action()
        floor = self._get_initial_target(get_default_floor)
        if floor is None or self.loop.signal:  # floors are disabled while an entropy explosion is being countered
            return action
        return action._replace(floor=floor, floor_gain=FLOOR_GAIN * self.loop.advantage_scale / floor)

    def observe(self, reading: Reading, progress: float) -> None:
        forecast = self.loop.update_estimates(reading)
        self.loop.set_signal(0.0, self.get_ceiling(progress), forecast, reading)
