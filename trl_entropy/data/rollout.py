"""`Rollout`: one prompt and its completion, on the host and without padding."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

# Keys of `Rollout.per_token`, as in TRL's batch.
OLD_LOGPS: Final = "old_per_token_logps"
REFERENCE_LOGPS: Final = "ref_per_token_logps"
SAMPLER_LOGPS = "sampling_per_token_logps"
SAMPLER_CANDIDATES = "sampling_mask"
# Keys of `Rollout.per_sequence`.
DIFFICULTY = "group_difficulty"  # from 0 to 1; see `methods/difficulty.py`
MASKED_TOKENS = "masked_tokens"  # the token count that `mask_truncated_completions` hides, under `entropy_control`
MASKED_ENTROPY = "masked_entropy"  # the summed entropy of those tokens


class Rollout(NamedTuple):
    """One sequence. Its *loss tokens* are the completion tokens with a nonzero weight in the loss."""

    prompt: np.ndarray  # (prompt length,) token ids
    completion: np.ndarray  # (length,) token ids
    loss_positions: np.ndarray  # (loss tokens,) indices into `completion`
    weights: np.ndarray | None = None  # (length,) loss weights; None if all are 1
    advantages: np.ndarray = np.zeros(1)  # (1,), or (length,) for per-token advantages
    attention_mask: np.ndarray | None = None  # (prompt length + length,); None unless it is noncontiguous
    per_token: Mapping[str, np.ndarray] = {}  # the other batch keys of shape (length, ...), such as `OLD_LOGPS`
    per_sequence: Mapping[str, Any] = {}  # the remaining batch keys, such as "images"
    selection_masks: Mapping[str, np.ndarray] = {}  # a (length,) mask for each token selection rule that has run

    row_id: int = -1  # the index in the run, as a single process would sample it; the key of its random draws
    sampled_at: int = 0  # the number of optimizer steps before it was sampled
    sampler_temperature: float = 1.0
    is_replayed: bool = False

    is_displaced: bool = False  # a replayed rollout replaced it in the loss, so it only counts in the metrics
    needs_gradient: bool = True
    loss_scale: float = 1.0  # compensates for its move to another micro-batch
    token_stats: np.ndarray | None = None  # (2, loss tokens) log-probs and entropy, once computed

    @property
    def advantage(self) -> float:
        """The advantage of the largest magnitude."""
        return float(self.advantages[np.abs(self.advantages).argmax()])

    @property
    def has_advantage(self) -> bool:
        """Whether the policy loss gives this rollout a gradient."""
        return bool(len(self.loss_positions) and self.advantage)

    @property
    def difficulty(self) -> float:
        return float(self.per_sequence.get(DIFFICULTY, 0.0))

    @property
    def total_weight(self) -> float:
        """The sum of the loss weights."""
        return len(self.loss_positions) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    @property
    def token_stats_or_zeros(self) -> np.ndarray:
        return np.zeros((2, len(self.loss_positions)), np.float32) if self.token_stats is None else self.token_stats

    def scatter_to_completion(self, values: np.ndarray) -> np.ndarray:
        """Expand the `(loss tokens,)` array `values` to `(length,)`, with 0 for the other tokens."""
        result = np.zeros(len(self.completion), values.dtype)
        result[self.loss_positions] = values
        return result

    def fill_old_logprobs(self) -> "Rollout":
        """Return a rollout that has `OLD_LOGPS`. TRL omits them on-policy, where they equal the current log-probs."""
        if OLD_LOGPS in self.per_token:
            return self
        old_logprobs = self.scatter_to_completion(self.token_stats_or_zeros[0])
        return self._replace(per_token={**self.per_token, OLD_LOGPS: old_logprobs})

    def make_placeholder(self) -> "Rollout":
        """Return a minimal rollout, for a rank that must call the model only because the other ranks do."""
        empty = np.empty(0, np.int64)
        if images := self.per_sequence.get("images"):  # a sharded vision tower must also run on every rank
            return Rollout(self.prompt, empty, empty, per_sequence={"images": images})
        return Rollout(self.prompt[-2:], empty, empty)


def attach_token_stats(rollouts: Sequence[Rollout], token_stats: np.ndarray) -> list[Rollout]:
    """Return `rollouts`, each with its slice of the `(2, loss tokens of all rollouts)` array `token_stats`."""
    slices = np.split(token_stats, np.cumsum([len(rollout.loss_positions) for rollout in rollouts], dtype=int), axis=1)
    return [rollout._replace(token_stats=stats) for rollout, stats in zip(rollouts, slices, strict=False)]
