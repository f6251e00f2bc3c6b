"""`FlatTokenBatch`: the loss tokens of several rollouts as one-dimensional arrays."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from ..methods.selection import TopEntropy
from .rollout import OLD_LOGPS, Rollout


def _concatenate_arrays(arrays: Iterable[np.ndarray], dtype: type = np.float64) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)


class FlatTokenBatch:
    """Each property is a `(tokens,)` array on the host, in rollout order, and is built on first access.

    The tokens of `rollouts[i]` are at `offsets[i]:offsets[i + 1]`.
    """

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        self.rollouts = rollouts
        self.counts = np.array([len(rollout.loss_positions) for rollout in rollouts], dtype=np.int64)
        self.offsets = np.concatenate([[0], self.counts.cumsum()])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def repeat_per_token(self, values: Sequence[float] | np.ndarray, dtype: type = np.float64) -> np.ndarray:
        """Expand `values`, one for each rollout, to `(tokens,)`."""
        return np.asarray(values, dtype).repeat(self.counts)

    def split_by_rollout(self, values: np.ndarray) -> list[np.ndarray]:
        """Split the `(tokens,)` array `values` into one array for each rollout."""
        return np.split(values, self.offsets[1:-1])

    @cached_property
    def ids(self) -> np.ndarray:
        return _concatenate_arrays((r.completion[r.loss_positions] for r in self.rollouts), np.int64)

    @cached_property
    def positions(self) -> np.ndarray:
        """The index of each token in its completion."""
        return _concatenate_arrays((r.loss_positions for r in self.rollouts), np.int64)

    @cached_property
    def row_ids(self) -> np.ndarray:
        return self.repeat_per_token([r.row_id for r in self.rollouts], np.int64)

    @cached_property
    def logps(self) -> np.ndarray:
        return _concatenate_arrays(r.token_stats_or_zeros[0] for r in self.rollouts)

    @cached_property
    def entropy(self) -> np.ndarray:
        return _concatenate_arrays(r.token_stats_or_zeros[1] for r in self.rollouts)

    @cached_property
    def rollout_logps(self) -> np.ndarray:
        """The log-probs under the policy that sampled each rollout. On-policy they equal `logps`."""
        return _concatenate_arrays(r.fill_old_logprobs().per_token[OLD_LOGPS][r.loss_positions] for r in self.rollouts)

    @cached_property
    def advantages(self) -> np.ndarray:
        if all(len(r.advantages) == 1 for r in self.rollouts):
            return self.repeat_per_token([r.advantages[0] for r in self.rollouts])
        return _concatenate_arrays(np.resize(r.advantages, len(r.completion))[r.loss_positions] for r in self.rollouts)

    @cached_property
    def weights(self) -> np.ndarray:
        """The loss weights, which are 1 unless an `env_mask` has fractional values."""
        return _concatenate_arrays(
            np.ones(len(r.loss_positions)) if r.weights is None else r.weights[r.loss_positions] for r in self.rollouts
        )

    @cached_property
    def is_fresh(self) -> np.ndarray:
        """Whether each token was sampled for this step, and not replayed."""
        return self.repeat_per_token([not r.is_replayed for r in self.rollouts], bool)

    @cached_property
    def is_trained(self) -> np.ndarray:
        """Whether each token is in the loss, and not displaced by replay."""
        return self.repeat_per_token([not r.is_displaced for r in self.rollouts], bool)

    @cached_property
    def in_bonus(self) -> np.ndarray:
        """Whether each token is trained and kept by `top_entropy_quantile`."""
        mask = self.is_trained.copy()
        for rollout, rollout_mask in zip(self.rollouts, self.split_by_rollout(mask), strict=False):
            if TopEntropy.name in rollout.selection_masks:
                rollout_mask &= rollout.selection_masks[TopEntropy.name][rollout.loss_positions]
        return mask
