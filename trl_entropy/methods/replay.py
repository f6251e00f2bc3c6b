"""Selective Sample Replay (VL-Rethinker, arXiv 2504.08837).

A rollout with zero advantage has no policy gradient, so it is replaced by a stored one, sampled in proportion to
`abs(advantage) ** alpha`. Stored rollouts keep the sampling policy's log-probs, so ratios and clipping apply.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from . import random_keys


class Replayable(Protocol):
    @property
    def row_id(self) -> int: ...

    @property
    def advantage(self) -> float: ...


@dataclass(frozen=True)
class SSRReplayBuffer[Item: Replayable]:
    """An immutable FIFO buffer, replicated on every rank's host, so that sampling is independent of the world size."""

    capacity: int
    alpha: float
    seed: int
    stored_rollouts: tuple[Item, ...] = ()

    def sample_rollouts(self, replaced_ids: Sequence[int], step: int) -> list[Item]:
        """Return one stored rollout per id in `replaced_ids`, sampled with replacement and keyed on `step` and id."""
        magnitudes = np.abs([rollout.advantage for rollout in self.stored_rollouts])
        cumulative = np.cumsum((magnitudes / magnitudes.max()) ** self.alpha)
        draws = random_keys.hash_to_uniform(self.seed, step, np.array(replaced_ids, dtype=np.int64))
        return [self.stored_rollouts[index] for index in np.searchsorted(cumulative, draws * cumulative[-1])]

    def with_rollouts(self, rollouts: Iterable[Item]) -> Self:
        """Return a copy with `rollouts` appended in sampling order, and the oldest evicted beyond `capacity`."""
        ordered = sorted(rollouts, key=lambda rollout: rollout.row_id)
        return replace(self, stored_rollouts=(*self.stored_rollouts, *ordered)[-self.capacity :])
