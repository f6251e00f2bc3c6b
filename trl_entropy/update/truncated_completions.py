"""The completions that `mask_truncated_completions` drops. An entropy explosion shows first, or only, in those."""

import numpy as np
import torch

from ..data.generation import GenerationBatch
from ..data.rollout import MASKED_ENTROPY, MASKED_TOKENS
from ..logprobs import to_device
from ..methods.control import TruncationPenalty
from ..trl_adapter.batch_format import RolloutBatch, merge_into_batch
from .context import StepContext


def measure_or_penalize_truncated(
    batch: RolloutBatch, generation: GenerationBatch, context: StepContext, penalty: TruncationPenalty | None
) -> RolloutBatch:
    """Measure the entropy of the truncated completions of `generation`, with one no-grad pass over them.

    Returns `batch` with `MASKED_TOKENS` and `MASKED_ENTROPY`. With a `penalty`, the truncated completions are not
    masked in `batch`, and get the advantages of `penalty` instead.
    """
    truncated = [generation.rollouts[i] for i in generation.is_truncated.nonzero()[0]]
    size = context.config.per_device_train_batch_size
    max_count = max(context.group.gather(len(truncated)))  # every rank runs equally many forwards
    partitions = [truncated[start : start + size] for start in range(0, max_count, size)]
    sums = np.zeros((2, len(generation.rollouts)), np.float32)
    measured = context.compute_token_stats(partitions, generation.rollouts[0])
    for i, rollout in zip(generation.is_truncated.nonzero()[0], measured, strict=True):
        sums[:, i] = len(rollout.loss_positions), rollout.token_stats_or_zeros[1].sum(dtype=np.float64)
    token_counts, entropy_sums = (to_device(values, context.group.device) for values in sums)
    if penalty is None:
        return merge_into_batch(batch, {MASKED_TOKENS: token_counts, MASKED_ENTROPY: entropy_sums})
    shape = (-1, *[1] * (batch["advantages"].ndim - 1))
    penalized = penalty.compute_advantages((entropy_sums / token_counts.clamp(min=1)).view(shape))
    advantages = torch.where(token_counts.view(shape) > 0, penalized, batch["advantages"])
    return merge_into_batch(batch, {"advantages": advantages})
