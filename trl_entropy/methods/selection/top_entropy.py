"""TRL's `top_entropy_quantile`, computed over an entire step. TRL's loss and the entropy bonus both use the mask."""

import math

import numpy as np

from .base import TIE_TOLERANCE, Rule
from .candidates import Candidates


class TopEntropy(Rule):
    name = "top_entropy"
    in_evaluation = True

    def is_on(self) -> bool:
        return self.args.top_entropy_quantile < 1

    def choose(self, tokens: Candidates) -> np.ndarray:
        """Select the `tokens` whose entropy times loss weight is at or above the entropy quantile, as TRL does."""
        index = (1 - self.args.top_entropy_quantile) * (tokens.count - 1)
        threshold = tokens.kth_largest(tokens.entropy, tokens.count - math.ceil(index - 1e-9))
        # Completions with a common prefix repeat the threshold token at the same position. Select all copies despite
        # rounding differences.
        threshold_positions = tokens.positions[tokens.entropy == threshold]
        position_sum, copy_count = tokens.group.sum([threshold_positions.sum(), len(threshold_positions)])
        may_be_copy = tokens.positions * copy_count == position_sum
        return tokens.entropy * tokens.weights >= threshold * (1 - TIE_TOLERANCE * may_be_copy)
