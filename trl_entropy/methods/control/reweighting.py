"""`entropy_actuator="advantage"`: REPO-R (arXiv 2603.11682)."""

from torch import Tensor


def reweight_advantages(advantages: Tensor, logps: Tensor, signal: float) -> Tensor:
    """Rescale each token's advantage by its log-prob, without changing its sign.

    Args:
        advantages: Shape (sequences, 1) or (sequences, length).
        logps: Shape (sequences, length).
        signal: If positive, unlikely tokens get larger positive and smaller negative advantages.

    Returns:
        Shape (sequences, length).
    """
    return advantages * (1 - signal * advantages.sign() * logps).clamp(min=0)
