"""TRL's `use_adaptive_entropy` (Skywork-OR1, arXiv 2505.22312), applied to the step's exact mean entropy."""

import math
from typing import TYPE_CHECKING, Any

from .base import Action, Controller, Reading

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig


class AdaptiveFloor(Controller):
    """Raises the bonus while entropy is at or below `entropy_target`, and disables it otherwise.

    As in upstream TRL, the trainer holds `coef` and `last_entropy` between steps, for users and checkpoints.
    """

    name = "adaptive"

    def __init__(self, args: "EntropyGRPOConfig") -> None:
        super().__init__(args)
        self.coef: float = args.entropy_coef
        self.last_entropy = math.inf

    def _get_target(self, progress: float) -> float:
        assert self.args.entropy_target is not None  # the config fills in TRL's default
        return self._apply_schedule(self.args.entropy_target, self.args.entropy_target_final, progress)

    def action(self, progress: float) -> Action:
        target = self._get_target(progress)
        return Action(self.coef if self.last_entropy <= target else 0.0, target=target)

    def observe(self, reading: Reading, progress: float) -> None:
        self.last_entropy = reading.kept_entropy
        if self.last_entropy <= self._get_target(progress):
            self.coef = min(self.coef + self.args.entropy_coef_delta, self.args.entropy_coef_max)
        else:
            self.coef = max(self.coef - self.args.entropy_coef_delta, self.args.entropy_coef_min)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "last_entropy": self.last_entropy}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coef, self.last_entropy = state["coef"], state["last_entropy"]
