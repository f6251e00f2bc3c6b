"""The candidate tokens of a selection rule, with exact statistics over all ranks that gather no tokens."""

import math
from dataclasses import dataclass

import numpy as np

from ...distributed import DataParallelGroup

_DIGIT_BITS = 16
_SIGN_BIT = np.uint64(1 << 63)


@dataclass(frozen=True)
class Candidates:
    """This rank's loss tokens, as (tokens,) float64 arrays. `count` and the methods cover all ranks' tokens.

    The methods are collectives: every rank must call them in the same order, regardless of its own values.
    """

    entropy: np.ndarray
    logps: np.ndarray
    rollout_logps: np.ndarray
    advantages: np.ndarray
    weights: np.ndarray  # in the loss
    positions: np.ndarray  # in the completion
    random_keys: np.ndarray  # uniform in [0, 1), determined only by the seed, the step and the token
    count: int
    group: DataParallelGroup

    def mean(self, values: np.ndarray) -> float:
        """Return the mean over all ranks of `values`, which has shape (tokens,)."""
        return float(self.group.sum(values.sum())) / self.count

    def covariance(self) -> np.ndarray:
        """Return each token's term of cov(advantage, log-prob), which predicts the entropy loss (arXiv 2505.22617)."""
        advantage, logp = self.group.sum([self.advantages.sum(), self.logps.sum()]) / self.count
        return (self.advantages - advantage) * (self.logps - logp)

    def kth_largest(self, values: np.ndarray, k: int) -> float:
        """Return the `k`-th largest of all ranks' `values`, where `k` counts from 1.

        This is a radix selection: each round all-reduces one histogram and determines 16 more bits.
        """
        # Map floats to integers of the same order: flip all bits of a negative float, and the sign bit of any other.
        bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
        keys = np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT)
        result_bits = 0
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            digits = (keys >> np.uint64(shift)).astype(np.uint16)
            counts = self.group.sum(np.bincount(digits, minlength=1 << _DIGIT_BITS))
            present_digits = np.flatnonzero(counts)[::-1]
            cumulative_counts = counts[present_digits].cumsum()
            index = np.searchsorted(cumulative_counts, k)
            digit = int(present_digits[index])
            k -= int(cumulative_counts[index] - counts[digit])
            keys = keys[digits == digit]
            result_bits |= digit << shift
        key = np.uint64(result_bits)
        return float((key ^ _SIGN_BIT if key >= _SIGN_BIT else ~key).view(np.float64))

    def largest(self, values: np.ndarray, ratio: float) -> np.ndarray:
        """Return a (tokens,) mask of the top `ratio` of all ranks' `values`, at least one. Random keys break ties."""
        k = max(1, math.floor(ratio * self.count + 1e-9))
        threshold = self.kth_largest(values, k)
        above, tied = values > threshold, values == threshold
        above_count, tied_count = self.group.sum([above.sum(), tied.sum()])
        if above_count + tied_count > k:
            tied &= self.random_keys >= self.kth_largest(self.random_keys[tied], k - int(above_count))
        return above | tied
