"""Prompt difficulty from rewards of any scale and offset, and advantage weights derived from it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

# The reward range spans this many generation batches: correct completions may be rare, and outliers must not set it.
RANGE_BATCHES = 64


class RewardScale(NamedTuple):
    """The lowest and the highest reward of each recent generation batch whose rewards were not all equal."""

    lowest: Sequence[float] = ()
    highest: Sequence[float] = ()
    zero_variance_batches: int = 0  # since the last of those

    def with_batch(self, rewards: np.ndarray) -> Self:
        """Return a copy that includes the finite `rewards` of one more batch."""
        if not len(finite := rewards[np.isfinite(rewards)]):
            return self
        if finite.min() == finite.max():
            return self._replace(zero_variance_batches=self.zero_variance_batches + 1)
        lowest, highest = [*self.lowest, float(finite.min())], [*self.highest, float(finite.max())]
        return type(self)(lowest[-RANGE_BATCHES:], highest[-RANGE_BATCHES:])

    def compute_difficulty(self, rewards: np.ndarray) -> np.ndarray:
        """Compute the distance of each group's mean reward from the best reward, as a fraction of the range.

        Args:
            rewards: Shape (groups, group size). Values that are not finite are ignored.

        Returns:
            Shape (groups,). For binary rewards, the fraction of incorrect completions. It is 0 for a group without
            rewards, and for all groups until two rewards have differed.
        """
        if not self.lowest:
            return np.zeros(len(rewards))
        # Medians would fail: most batches of an easy task have no incorrect completion, and most batches of a hard
        # task have only a format reward.
        outlier_count = int(len(self.lowest) > 2)
        worst = sorted(self.lowest)[max(outlier_count, len(self.lowest) // 4)]
        best = sorted(self.highest)[-1 - outlier_count]
        is_finite = np.isfinite(rewards)
        # A group's own rewards extend its range, so that the first correct completion counts fully.
        low = rewards.min(1, keepdims=True, initial=worst, where=is_finite)
        high = rewards.max(1, keepdims=True, initial=best, where=is_finite)
        return np.where(is_finite, (high - rewards) / (high - low), 0.0).sum(1) / np.maximum(1, is_finite.sum(1))


def compute_difficulty_weights(difficulty: np.ndarray, group_size: int, strength: float) -> np.ndarray:
    """Compute factors for the advantages that favor difficult prompts.

    For a success rate `p`, GRPO divides `r - p` by `sqrt(p (1 - p))`, and MaxRL (arXiv 2602.02710) divides it by `p`.

    Args:
        difficulty: Values in [0, 1], of any shape.
        group_size: Bounds the factors by those of groups with exactly one correct or one incorrect completion.
        strength: With binary rewards, 0 gives GRPO's advantages and 1 gives MaxRL's.

    Returns:
        The factors, in the shape of `difficulty`.
    """
    failure_rate = difficulty.clip(1 / group_size, 1 - 1 / group_size)
    return (failure_rate / (1 - failure_rate)) ** (strength / 2)
