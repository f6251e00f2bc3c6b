"""Clip-Cov (arXiv 2505.22617): drops the policy gradient of a random subset of high-covariance tokens."""

import numpy as np
from torch import Tensor

from .base import Rule
from .candidates import Candidates

_PPO_CLIPPED_LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


class ClipCov(Rule):
    name = "clip_cov"

    def is_on(self) -> bool:
        return self.args.clip_cov_ratio > 0

    def choose(self, tokens: Candidates) -> np.ndarray:
        covariance = tokens.covariance()
        eligible = (covariance > self.args.clip_cov_lb) & (covariance < self.args.clip_cov_ub)
        if self.args.loss_type in _PPO_CLIPPED_LOSS_TYPES:
            eligible &= ~self._get_ppo_clipped_mask(tokens)
        return tokens.largest(tokens.random_keys + eligible, self.args.clip_cov_ratio) & eligible

    def _get_ppo_clipped_mask(self, tokens: Candidates) -> np.ndarray:
        """Return a mask of the `tokens` whose policy gradient PPO clipping has already removed."""
        args = self.args
        ratio = np.exp(tokens.logps - tokens.rollout_logps)
        clipped_if_positive = ratio > 1 + args.epsilon_high
        clipped_if_negative = (ratio < 1 - args.epsilon) | (ratio > (np.inf if args.delta is None else args.delta))
        return ((tokens.advantages > 0) & clipped_if_positive) | ((tokens.advantages < 0) & clipped_if_negative)

    def advantages(self, advantages: Tensor, chosen: Tensor) -> Tensor:
        return advantages * ~chosen
