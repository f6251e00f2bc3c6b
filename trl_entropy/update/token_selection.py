"""Running the token selection rules on rollouts that have their `token_stats`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.flat_tokens import FlatTokenBatch
from ..data.rollout import Rollout
from ..methods import random_keys
from ..methods.selection import Candidates, TopEntropy
from .context import StepContext


class TokenSelection(NamedTuple):
    rollouts: list[Rollout]  # with their `selection_masks`
    token_counts: dict[str, int]  # selected by each rule, on all ranks
    bonus_weight: float  # `sum_bonus_weights` over all ranks


def sum_bonus_weights(rollouts: Sequence[Rollout]) -> float:
    """Sum the loss weights of the tokens of the trained `rollouts` that the entropy bonus covers."""
    if TopEntropy.name not in rollouts[0].selection_masks:
        return sum(rollout.total_weight for rollout in rollouts)
    tokens = FlatTokenBatch(rollouts)
    return float(tokens.weights[tokens.in_bonus].sum())


def select_tokens(rollouts: list[Rollout], context: StepContext) -> TokenSelection:
    """Run each rule of `context` on the tokens of the `rollouts` of all ranks. This is a collective."""
    tokens = FlatTokenBatch(rollouts)
    candidates = Candidates(
        entropy=tokens.entropy,
        logps=tokens.logps,
        rollout_logps=tokens.rollout_logps,
        advantages=tokens.advantages,
        weights=tokens.weights,
        positions=tokens.positions,
        random_keys=random_keys.hash_to_uniform(context.config.seed, context.index, tokens.row_ids, tokens.positions),
        count=int(context.group.sum(len(tokens))),
        group=context.group,
    )
    with np.errstate(over="ignore", invalid="ignore"):  # non-finite log-probs raise their own alarm
        masks = {x.name: x.choose(candidates) if candidates.count else np.zeros(0, bool) for x in context.rules}
    split_masks = {name: tokens.split_by_rollout(mask) for name, mask in masks.items()}
    rollouts = [
        r._replace(selection_masks={name: r.scatter_to_completion(split_masks[name][i]) for name in masks})
        for i, r in enumerate(rollouts)
    ]
    local_sums = [*(mask.sum() for mask in masks.values()), sum_bonus_weights(rollouts)]
    *counts, bonus_weight = context.group.sum(local_sums).tolist()
    return TokenSelection(rollouts, dict(zip(masks, map(int, counts), strict=True)), bonus_weight)
