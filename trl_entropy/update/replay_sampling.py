"""Which rollouts enter the replay buffer, and how stored rollouts replace fresh ones."""

from collections.abc import Iterable

import numpy as np

from ..data.rollout import OLD_LOGPS, REFERENCE_LOGPS, SAMPLER_LOGPS, Rollout
from ..methods.replay import SSRReplayBuffer


def get_compatibility_key(rollout: Rollout) -> tuple[float, bool, bool]:
    """Return the temperature and the kinds of log-probs of `rollout`, which must match within a micro-batch."""
    return rollout.sampler_temperature, REFERENCE_LOGPS in rollout.per_token, SAMPLER_LOGPS in rollout.per_token


def substitute_replayed_rollouts(
    rollouts: list[Rollout], replay: SSRReplayBuffer[Rollout], global_step: int
) -> list[Rollout]:
    """Replace each rollout without an advantage by a stored one, under its `row_id`, and append the displaced ones."""
    stored = replay.stored_rollouts
    if not stored or get_compatibility_key(rollouts[0]) != get_compatibility_key(stored[0]):
        return rollouts
    displaced = [r._replace(is_displaced=True) for r in rollouts if not r.has_advantage]
    drawn = iter(replay.sample_rollouts([r.row_id for r in displaced], global_step))
    trained = [r if r.has_advantage else next(drawn)._replace(row_id=r.row_id, is_replayed=True) for r in rollouts]
    return trained + displaced


def filter_replay_candidates(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """Return the fresh `rollouts` that have an advantage and finite log-probs, without their per-step fields."""
    candidates = (r.fill_old_logprobs() for r in rollouts if r.has_advantage and not r.is_replayed)
    return [
        r._replace(selection_masks={}, loss_scale=1.0, token_stats=None)
        for r in candidates
        if np.isfinite(r.per_token[OLD_LOGPS][r.loss_positions]).all()
    ]
