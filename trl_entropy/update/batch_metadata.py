"""The metadata added to a generation batch before TRL shuffles and splits it, while its groups are still complete."""

import numpy as np
import torch
from torch import Tensor

from ..config import EntropyGRPOConfig
from ..data.generation import GenerationBatch
from ..data.rollout import DIFFICULTY
from ..distributed import DataParallelGroup
from ..logprobs import to_device
from ..methods.difficulty import (
    compute_group_difficulty,
    find_partial_reward_functions,
    split_rewards_by_function,
    split_rewards_by_task,
)
from ..methods.weighting import RewardScale, compute_difficulty_weights
from ..trl_adapter.batch_format import TEMPERATURE, RolloutBatch, merge_into_batch

# In a zero-variance group, a smaller advantage is rounding error. A larger one comes from a subclass, and is kept.
_MAX_ROUNDING_ERROR = 1e-3


class BatchAnnotator:
    """Adds metadata to generation batches. Its state is identical on every rank."""

    def __init__(self, group: DataParallelGroup) -> None:
        self._group = group
        self.sequence_count = 0  # sampled for training so far, on all ranks
        # Both are replaced and never mutated, so a snapshot can share them.
        self.reward_scales: dict[str, RewardScale] = {}
        self.partial_rewards: list[int] = []

    def add_sampling_metadata(
        self, batch: RolloutBatch, global_step: int, config: EntropyGRPOConfig, training: bool
    ) -> RolloutBatch:
        """Return `batch` with the `row_id`, `sampled_at` and `sampler_temperature` of each sequence."""
        if training and config.replay_buffer_class and any(batch.get("images") or ()):
            raise ValueError("`replay_buffer_class` cannot store rollouts with images. Remove that option.")
        count, device = len(batch["completion_ids"]), batch["completion_ids"].device
        first_id = self.sequence_count + self._group.rank * count
        if training:
            self.sequence_count += count * self._group.size
        metadata = {
            "row_id": torch.arange(first_id, first_id + count, device=device),
            "sampled_at": torch.full((count,), global_step, device=device),
            TEMPERATURE: torch.full((count,), config.temperature, dtype=torch.float32, device=device),
        }
        return merge_into_batch(batch, metadata)

    def add_group_metadata(
        self, batch: RolloutBatch, generation: GenerationBatch, config: EntropyGRPOConfig
    ) -> RolloutBatch:
        """Return `batch` with the difficulty of each sequence's prompt, and its advantages weighted by it."""
        normalizes_first = config.multi_objective_aggregation == "normalize_then_sum"
        if normalizes_first and batch["advantages"].ndim == 1:
            batch["advantages"] = self._zero_rounding_error(batch["advantages"], generation)
        if not (generation.training and config.needs_difficulty):
            return batch
        size, function_weights = generation.group_size, generation.reward_weights
        if normalizes_first:
            rewards = split_rewards_by_function(generation.rewards, function_weights)
        else:
            self.partial_rewards = sorted(
                {*self.partial_rewards, *find_partial_reward_functions(generation.rewards, size)}
            )
            rewards = split_rewards_by_task(
                generation.rewards, function_weights, generation.total_rewards, self.partial_rewards
            )
        difficulty, self.reward_scales = compute_group_difficulty(
            rewards, self.reward_scales, len(generation.rewards) // size
        )
        difficulty = self._expand_to_local_sequences(difficulty, size)
        weights = compute_difficulty_weights(difficulty, size, config.difficulty_strength)
        advantages = batch["advantages"]
        on_device = to_device(np.array([difficulty, weights], np.float32), advantages.device)
        advantages = advantages * on_device[1].view(-1, *[1] * (advantages.ndim - 1))
        return merge_into_batch(batch, {"advantages": advantages, DIFFICULTY: on_device[0]})

    def _expand_to_local_sequences(self, group_values: np.ndarray, group_size: int) -> np.ndarray:
        """Expand one value for each group of all ranks to one for each sequence of this rank."""
        return group_values.repeat(group_size).reshape(self._group.size, -1)[self._group.rank]

    def _zero_rounding_error(self, advantages: Tensor, generation: GenerationBatch) -> Tensor:
        """Set the advantages of zero-variance groups to exactly 0, so that they can be skipped or replaced.

        `normalize_then_sum` subtracts the batch mean, which is 0 up to rounding, from every advantage.
        """
        has_variance = generation.find_groups_with_variance(normalizes_by_function=True)
        is_constant = self._expand_to_local_sequences(~has_variance, generation.group_size)
        is_rounding_error = to_device(is_constant, advantages.device) & (advantages.abs() < _MAX_ROUNDING_ERROR)
        return advantages.masked_fill(is_rounding_error, 0)


def require_difficulty(batch: RolloutBatch, config: EntropyGRPOConfig) -> None:
    """Raise `RuntimeError` if `config` needs `compute_group_difficulty` and `batch` lacks it."""
    if config.needs_difficulty and DIFFICULTY not in batch:
        raise RuntimeError(
            "`entropy_control='auto'` and `difficulty_weighting` need the rewards of complete groups, but a subclass "
            "replaces `_generate_and_score_completions` or changes its sequences. Use `entropy_control='target'`."
        )
