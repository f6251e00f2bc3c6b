"""`GenerationBatch`: the completions and rewards of one call of TRL's sampling."""

from typing import Any, NamedTuple

import numpy as np

from .rollout import Rollout


class GenerationBatch(NamedTuple):
    """A generation batch on the host. All ranks have equally many sequences, and a group may span ranks."""

    training: bool
    group_size: int
    rewards: np.ndarray  # (sequences of all ranks, functions); NaN where a function returned None
    reward_names: list[str]
    reward_weights: np.ndarray  # (functions,)
    masks_truncated: bool  # the value of `mask_truncated_completions`
    has_secret: bool  # whether TRL redacted a completion of any rank
    # One entry for each sequence of this rank:
    examples: list[dict[str, Any]]  # the dataset rows, without the fields that a `rollout_func` adds
    rollouts: list[Rollout]  # before any masking of truncated completions, and without advantages
    is_truncated: np.ndarray

    @property
    def total_rewards(self) -> np.ndarray:
        """The `(sequences of all ranks,)` weighted sums of `rewards`; NaN where every function returned None."""
        totals = np.nansum(self.rewards * self.reward_weights, axis=1, dtype=np.float64)
        return np.where(np.isnan(self.rewards).all(1), np.nan, totals)

    def find_groups_with_variance(self, normalizes_by_function: bool) -> np.ndarray:
        """Return a `(groups,)` mask: whether the total reward varies or, if `normalizes_by_function`, any does."""
        columns = self.rewards[:, self.reward_weights != 0] if normalizes_by_function else self.total_rewards[:, None]
        rewards = columns.astype(np.float32).reshape(len(columns) // self.group_size, self.group_size, -1)
        return (np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)).any(1)
