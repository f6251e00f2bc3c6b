"""KL-Cov (arXiv 2505.22617): penalizes the highest-covariance tokens for diverging from the sampling policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .base import TIE_TOLERANCE, Rule
from .candidates import Candidates


class KLCov(Rule):
    name = "kl_cov"
    reaches_flat_groups = True

    def is_on(self) -> bool:
        return self.args.kl_cov_ratio > 0

    def choose(self, tokens: Candidates) -> np.ndarray:
        # Break near ties by the random keys, so that the result does not depend on rounding.
        jitter = 1 + 10 * TIE_TOLERANCE * tokens.random_keys
        return tokens.largest(tokens.covariance() * jitter, self.args.kl_cov_ratio)

    def penalty(self, logps: Tensor, batch: Mapping[str, Any], chosen: Tensor, step: int) -> Tensor:
        # Before a rollout's first update the log-ratio is only rounding error, and `abs` would give it a full gradient.
        chosen = chosen & (batch["sampled_at"] < step)[:, None]
        return self.args.kl_cov_coef * (logps - batch["old_per_token_logps"]).abs() * chosen
