"""The controllers, which set each step's entropy bonus. Each has its own module and is registered in `CONTROLLERS`."""

from typing import TYPE_CHECKING

from .adaptive import AdaptiveFloor
from .auto import AutoController
from .base import Action, Controller, Reading, TruncationPenalty
from .target import TargetController

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig

__all__ = ["CONTROLLERS", "Action", "AdaptiveFloor", "Controller", "Reading", "TruncationPenalty"]

# Keyed by the values of `entropy_control`.
CONTROLLERS: dict[str, type[Controller]] = {cls.name: cls for cls in (AutoController, TargetController)}


def get_controller_class(args: "EntropyGRPOConfig") -> type[Controller]:
    """Return the controller class that `args.entropy_control` and `args.use_adaptive_entropy` select."""
    if args.entropy_control:
        return CONTROLLERS[args.entropy_control]
    return AdaptiveFloor if args.use_adaptive_entropy else Controller
