"""Accumulates the rewards and token statistics of one evaluation dataset, over all batches and ranks."""

from ..data.flat_tokens import FlatTokenBatch
from ..data.generation import GenerationBatch
from ..data.rollout import Rollout
from ..distributed import DataParallelGroup
from .held_out import HeldOutResults, HeldOutRewards
from .metrics import TokenStatistics
from .rewards import get_reward_columns


class Evaluation:
    """Receives `add_generation` and then `add_rollouts` for each batch. A trainer subclass may bypass either."""

    def __init__(self, prefix: str, prompt_count: int | None, group: DataParallelGroup) -> None:
        self.prefix = prefix
        self._prompt_count = prompt_count  # None for an iterable dataset
        self._group = group
        self._rewards: HeldOutRewards | None = None
        self._sampled_count = 0  # completions of all ranks, including padding
        self._statistics: TokenStatistics | None = None  # of this rank
        # accelerate pads the last batch with repeated examples, so a batch is counted only when the next one arrives.
        self._pending_rollouts: list[Rollout] = []

    def add_generation(self, generation: GenerationBatch) -> None:
        """Record the prompts and rewards of `generation`."""
        self._rewards = self._rewards or HeldOutRewards(self._prompt_count, generation.group_size)
        self._rewards.add_batch(generation.examples, get_reward_columns(generation))
        self._sampled_count += len(generation.rewards)

    def add_rollouts(self, rollouts: list[Rollout]) -> None:
        """Record this rank's `rollouts` of one batch, with their log-probs and entropy."""
        if self._pending_rollouts:
            self._accumulate_tokens(self._pending_rollouts)
        self._pending_rollouts = rollouts

    def _accumulate_tokens(self, rollouts: list[Rollout]) -> None:
        statistics = TokenStatistics.from_tokens(FlatTokenBatch(rollouts))
        self._statistics = statistics if self._statistics is None else self._statistics + statistics

    def gather_results(self) -> tuple[HeldOutResults, TokenStatistics | None]:
        """Return the reward results and the token statistics of all ranks, without padding, in two collectives."""
        results = self._rewards.compute_results(self._group.gather) if self._rewards else HeldOutResults({}, {}, 0)
        if self._pending_rollouts:
            padding_count = self._sampled_count - results.completion_count
            count_from_this_rank = len(self._pending_rollouts) * (self._group.size - self._group.rank)
            self._accumulate_tokens(self._pending_rollouts[: max(0, count_from_this_rank - padding_count)])
        return results, self._statistics and self._statistics.all_reduce(self._group)
