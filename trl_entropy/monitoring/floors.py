"""Decides whether a collapse under `entropy_control="auto"` is a failure of that controller. Imports no torch.

"auto" lets entropy fall on solved prompts. A lower mean is therefore a failure only if it is far below the floors while
those are still significant.
"""

from collections.abc import Sequence

from ..entropy_trend import COLLAPSE_FRACTION
from ..methods.auto_defaults import get_default_floor

# A controller needs several steps to counter a sudden drop, so with one a collapse must last this many steps.
CONTROLLER_GRACE_STEPS = 8
# A step's floor depends on its few prompts, so entropy and floor are compared over up to this many steps.
FLOOR_WINDOW_STEPS = 64
_MIN_FLOOR_FRACTION = 0.2


def is_significant_floor(floor: float, start: float) -> bool:
    """Return whether `floor` is at least a fifth of an unsolved prompt's default floor at starting entropy `start`."""
    return floor >= _MIN_FLOOR_FRACTION * get_default_floor(start)


def is_below_floors(entropies: Sequence[float], floors: Sequence[float], start: float) -> bool:
    """Return whether the per-step mean `entropies` have collapsed relative to significant per-step mean `floors`."""
    return sum(entropies) < COLLAPSE_FRACTION * sum(floors) and is_significant_floor(sum(floors) / len(floors), start)
