"""The defaults of `entropy_control="auto"`. Imports no torch, because the report uses them too."""

# About a uniform choice among three tokens. Higher floors made a pretrained model overshoot.
MAX_FLOOR_NATS = 1.1
DIFFICULTY_WEIGHTING = 0.75


def get_default_floor(start: float) -> float:
    """Return the entropy floor of a prompt that always fails, given the run's starting entropy `start`, in nats."""
    return min(start, MAX_FLOOR_NATS)
