"""A prompt's difficulty under several reward functions, whose scales and offsets may differ."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .weighting import RewardScale

# Rewards on one scale: a name that is stable across batches, (completions,) values with NaN if missing, and a weight.
RewardColumn = tuple[str, np.ndarray, float]
# A reward counts as saturated, as a format reward soon is, after this many batches entirely at its best value.
SATURATION_BATCHES = 15


def find_partial_reward_functions(rewards: np.ndarray, group_size: int) -> set[int]:
    """Find the functions that return None for only part of a group. Their None means a reward of 0, not another task.

    Args:
        rewards: Shape (completions, functions), with NaN for None.
        group_size: The number of consecutive completions per prompt.

    Returns:
        The indices of those functions.
    """
    is_missing = np.isnan(rewards).reshape(-1, group_size, rewards.shape[1])
    has_reward = ~is_missing.all(2, keepdims=True)
    return set(((is_missing & has_reward).any(1) & ~is_missing.all(1)).any(0).nonzero()[0].tolist())


def split_rewards_by_task(
    rewards: np.ndarray, weights: np.ndarray, totals: np.ndarray, partial: Sequence[int]
) -> Iterator[RewardColumn]:
    """Yield one column of `totals` per task. A task is identified by the set of functions that returned a reward.

    Args:
        rewards: Shape (completions, functions), with NaN for None.
        weights: Shape (functions,).
        totals: Shape (completions,), the weighted sums.
        partial: Indices from `find_partial_reward_functions`, which do not identify a task.
    """
    applies = ~np.isnan(rewards) & (weights != 0)
    applies[:, partial] = False
    for task in np.unique(applies, axis=0):
        yield "+".join(map(str, task.nonzero()[0])), np.where((applies == task).all(1), totals, np.nan), 1.0


def split_rewards_by_function(rewards: np.ndarray, weights: np.ndarray) -> Iterator[RewardColumn]:
    """Yield one column per function, for `normalize_then_sum`, where only the weight sets a function's influence.

    Args:
        rewards: Shape (completions, functions), with NaN for None.
        weights: Shape (functions,). A negative weight negates the column, and a zero weight omits it.
    """
    for index in weights.nonzero()[0]:
        yield str(index), rewards[:, index].astype(np.float64) * np.sign(weights[index]), abs(weights[index])


def compute_group_difficulty(
    columns: Iterator[RewardColumn], scales: Mapping[str, RewardScale], group_count: int
) -> tuple[np.ndarray, dict[str, RewardScale]]:
    """Compute each group's weighted mean difficulty over the unsaturated reward columns whose scale is known.

    Args:
        columns: The rewards of one generation batch.
        scales: The scale of each column before this batch. It is not modified.
        group_count: The number of groups in the batch.

    Returns:
        The difficulties, of shape (groups,) and 0 where no column counts, and the scales including this batch.
    """
    scales = dict(scales)
    weighted_sum, weight_sum = np.zeros((2, group_count))
    for name, values, weight in columns:
        groups = values.reshape(group_count, -1)
        scale = scales.get(name, RewardScale()).with_batch(groups)
        if scale.lowest:
            scales[name] = scale
            difficulty = scale.compute_difficulty(groups)
            is_saturated = (scale.zero_variance_batches >= SATURATION_BATCHES) & (difficulty == 0)
            group_weights = weight * np.isfinite(groups).sum(1) * ~is_saturated
            weighted_sum += group_weights * difficulty
            weight_sum += group_weights
    return weighted_sum / np.where(weight_sum, weight_sum, 1), scales
