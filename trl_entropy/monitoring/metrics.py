"""Entropy statistics from fixed-size sums and histograms, so that memory and communication per rank are constant."""

import math
from dataclasses import dataclass
from itertools import batched, chain, compress
from typing import NamedTuple, Self

import numpy as np

from ..data.flat_tokens import FlatTokenBatch
from ..data.generation import GenerationBatch
from ..distributed import DataParallelGroup
from ..methods.control import Action
from .runlog import ENTROPY_EDGES, POSITION_EDGES

NEAR_DETERMINISTIC_NATS = 0.01
PERCENTILES = (10, 50, 90, 99)
# Percentiles come from log-spaced bins. A bin's center is within 0.1% of its values, except in the first bin, which
# also holds all smaller values.
_MIN_NATS = 1e-9
_LOG_BIN_WIDTH = 0.002
_LOG_BIN_COUNT = math.ceil(math.log(20 / _MIN_NATS) / _LOG_BIN_WIDTH)
# A step's prompts are assigned round-robin to buckets, whose variance gives the standard error of its entropy.
_PROMPT_BUCKET_COUNT = 64


@dataclass(frozen=True)
class TokenStatistics:
    """Sums over newly sampled (not replayed) tokens, which are additive over batches and ranks."""

    # Each of these is [token count, entropy sum]. The first two weight each token by its loss weight.
    weighted: np.ndarray
    in_bonus: np.ndarray  # includes replayed tokens
    positive_advantage: np.ndarray
    negative_advantage: np.ndarray
    moments: np.ndarray  # [token count, near-deterministic count, sums of advantage, log-prob and their product]
    # These exclude tokens whose entropy is not finite.
    log_histogram: np.ndarray
    histogram: np.ndarray  # by `ENTROPY_EDGES`
    position_counts: np.ndarray  # by `POSITION_EDGES`
    position_entropy: np.ndarray
    prompt_counts: np.ndarray  # by prompt bucket
    prompt_entropy: np.ndarray

    @classmethod
    def from_tokens(cls, tokens: FlatTokenBatch, group_size: int = 1) -> Self:
        """Sum this rank's `tokens`. Each `group_size` consecutive rollout ids share a prompt."""
        is_new = slice(None) if tokens.is_fresh.all() else tokens.is_fresh
        entropy, logps, advantages = tokens.entropy[is_new], tokens.logps[is_new], tokens.advantages[is_new]
        is_finite = np.isfinite(entropy)
        finite = entropy[is_finite]
        log_bins = (np.log(np.maximum(finite, _MIN_NATS) / _MIN_NATS) / _LOG_BIN_WIDTH).astype(np.int64)
        entropy_bins = np.searchsorted(ENTROPY_EDGES[1:], finite, side="right")
        position_bins = np.searchsorted(POSITION_EDGES[1:], tokens.positions[is_new][is_finite], side="right")
        prompt_buckets = (tokens.row_ids[is_new] // group_size % _PROMPT_BUCKET_COUNT)[is_finite]
        counts = [len(entropy), np.count_nonzero(entropy < NEAR_DETERMINISTIC_NATS)]

        def count_and_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.array([weights.sum(), (values * weights).sum()])

        with np.errstate(invalid="ignore"):
            return cls(
                weighted=count_and_sum(entropy, tokens.weights[is_new]),
                in_bonus=count_and_sum(tokens.entropy, tokens.weights * tokens.in_bonus),
                positive_advantage=count_and_sum(entropy, advantages > 0),
                negative_advantage=count_and_sum(entropy, advantages < 0),
                moments=np.array([*counts, advantages.sum(), logps.sum(), (advantages * logps).sum()]),
                log_histogram=np.bincount(np.minimum(log_bins, _LOG_BIN_COUNT - 1), minlength=_LOG_BIN_COUNT),
                histogram=np.bincount(entropy_bins, minlength=len(ENTROPY_EDGES)),
                position_counts=np.bincount(position_bins, minlength=len(POSITION_EDGES)),
                position_entropy=np.bincount(position_bins, finite, minlength=len(POSITION_EDGES)),
                prompt_counts=np.bincount(prompt_buckets, minlength=_PROMPT_BUCKET_COUNT),
                prompt_entropy=np.bincount(prompt_buckets, finite, minlength=_PROMPT_BUCKET_COUNT),
            )

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.add, vars(self).values(), vars(other).values()))

    def all_reduce(self, group: DataParallelGroup) -> Self:
        """Return the sum over the ranks of `group`, in one collective."""
        if group.size == 1:
            return self
        arrays = list(vars(self).values())
        ends = np.cumsum([len(array) for array in arrays])
        return type(self)(*np.split(group.sum(np.concatenate(arrays)), ends[:-1]))

    def _compute_percentiles(self) -> list[float]:
        """Return the entropy at each of `PERCENTILES`, interpolated linearly as in `np.percentile`."""
        cumulative_counts = self.log_histogram.cumsum()
        if cumulative_counts[-1] < self.moments[0]:  # some token's entropy is not finite
            return [math.nan] * len(PERCENTILES)
        indices = np.array(PERCENTILES) / 100 * (cumulative_counts[-1] - 1)
        bins = np.searchsorted(cumulative_counts, [np.floor(indices), np.ceil(indices)], side="right")
        lower, upper = _MIN_NATS * np.exp((bins + 0.5) * _LOG_BIN_WIDTH)
        return (lower + (upper - lower) * (indices % 1)).tolist()

    def compute_entropy_metrics(self) -> dict[str, float]:
        """Return `entropy` and its distribution metrics, omitting any that has no tokens."""
        count, near_deterministic_count, advantage_sum, logp_sum, product_sum = self.moments.tolist()
        if not count:
            return {}
        means = {
            "entropy": self.weighted,
            "entropy/positive_advantage": self.positive_advantage,
            "entropy/negative_advantage": self.negative_advantage,
        }
        return {
            **{name: float(total / size) for name, (size, total) in means.items() if size},
            **{f"entropy/p{p}": value for p, value in zip(PERCENTILES, self._compute_percentiles(), strict=True)},
            "entropy/near_deterministic": near_deterministic_count / count,
            "entropy/covariance": product_sum / count - advantage_sum * logp_sum / count**2,
        }

    def compute_loss_metrics(self, action: Action, policy_loss: float) -> dict[str, float]:
        """Return `policy_loss` and the metrics of the entropy bonus that `action` applied."""
        count, total = self.in_bonus.tolist()
        values = {
            "entropy_coef": action.coef,
            "entropy_loss": -action.coef * total / count if action.coef and count else 0.0,
            "entropy/target": action.target,
            "entropy/control": action.signal,
            "policy_loss": policy_loss,
        }
        return {name: value for name, value in values.items() if value is not None}

    def compute_standard_error(self) -> tuple[float | None, int]:
        """Return the standard error of the mean entropy, clustered by prompt, and the number of clusters."""
        prompt_count = int(np.count_nonzero(self.prompt_counts))
        if prompt_count < 2:
            return None, 0
        token_count = self.prompt_counts.sum()
        residuals = self.prompt_entropy - self.prompt_counts * (self.prompt_entropy.sum() / token_count)
        return float(math.sqrt(residuals @ residuals * prompt_count / (prompt_count - 1)) / token_count), prompt_count

    def get_distributions(self) -> dict[str, list]:
        """Return the `histogram` and `by_position` fields of the run log's `step` record."""
        if not (counts := np.trim_zeros(self.position_counts, "b").tolist()):
            return {}
        totals = zip(self.position_entropy.tolist(), counts, strict=False)
        means = [round(total / count, 4) if count else None for total, count in totals]
        return {"histogram": self.histogram.astype(np.int64).tolist(), "by_position": means}


class CompletionFractions(NamedTuple):
    """Statistics of one generation batch, whose groups may span ranks."""

    distinct: float  # of the completions in a group
    truncated: float  # of all completions
    truncated_tokens: float  # of all tokens; truncated completions are the longest, so a few can hold most tokens

    @classmethod
    def from_generation(cls, generation: GenerationBatch, group: DataParallelGroup) -> Self:
        """Compute the fractions of `generation` over the ranks of `group`, in one collective."""
        # Unlike those of bytes, integer hashes are equal across processes.
        local_hashes = [hash(tuple(rollout.completion.tolist())) for rollout in generation.rollouts]
        lengths = [len(rollout.completion) for rollout in generation.rollouts]
        truncated = list(compress(lengths, generation.is_truncated.tolist()))
        by_rank, *counts = zip(*group.gather((local_hashes, len(truncated), sum(truncated), sum(lengths))), strict=True)
        truncated_count, truncated_tokens, token_count = map(sum, counts)
        hashes = list(chain(*by_rank))
        distinct_count = sum(len(set(members)) for members in batched(hashes, generation.group_size))
        return cls(distinct_count / len(hashes), truncated_count / len(hashes), truncated_tokens / max(1, token_count))
