"""The inputs of TRL's loss, and the terms added to it. Tensors are `(sequences, width)` unless stated otherwise."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.rollout import OLD_LOGPS, REFERENCE_LOGPS, Rollout
from ..logprobs import LogProbOutput, to_device
from ..methods.control import Action
from ..methods.control.reweighting import reweight_advantages
from ..methods.selection import TopEntropy
from ..trl_adapter.batch_format import RolloutBatch, get_loss_weights, get_selection_mask, merge_into_batch
from ..trl_adapter.loss_formulas import MAX_LOG_RATIO, clamp_old_logprobs, compute_vllm_importance_weights
from .context import StepContext


def prepare_loss_inputs(
    batch: RolloutBatch, rollouts: Sequence[Rollout], logps: Tensor, context: StepContext
) -> RolloutBatch:
    """Return `batch` with the entropy methods applied to its advantages, and with its probability ratios capped."""
    logps = logps.detach()
    advantages = original = batch["advantages"].reshape(len(rollouts), -1)
    if advantages.size(1) > logps.size(1):  # TRL trims the padding of a micro-batch, but not of per-token advantages
        advantages = advantages[:, : logps.size(1)]
    if any(r.loss_scale != 1 for r in rollouts):
        advantages = advantages * to_device(np.array([[r.loss_scale] for r in rollouts], np.float32), logps.device)
    if context.action.reweight:
        advantages = reweight_advantages(advantages, logps, context.action.reweight)
    for rule in context.rules:
        advantages = rule.advantages(advantages, get_selection_mask(batch, rule.name))
    changes = {} if advantages is original else {"advantages": advantages}

    if (old_logps := batch.get(OLD_LOGPS)) is not None:
        is_on_policy = np.array([[OLD_LOGPS not in r.per_token] for r in rollouts])  # fresh beside replayed rollouts
        if is_on_policy.any():
            old_logps = torch.where(to_device(is_on_policy, logps.device), logps, old_logps)
        changes[OLD_LOGPS] = clamp_old_logprobs(old_logps, logps, batch, context.config)
    if (reference_logps := batch.get(REFERENCE_LOGPS)) is not None:
        changes[REFERENCE_LOGPS] = torch.minimum(reference_logps, logps + MAX_LOG_RATIO)
    return merge_into_batch(batch, changes)


def sum_rule_penalties(batch: RolloutBatch, logps: Tensor, context: StepContext) -> Tensor | float:
    """Return the penalties of the token selection rules, summed over the loss tokens of `batch`."""
    terms = (rule.penalty(logps, batch, get_selection_mask(batch, rule.name), context.index) for rule in context.rules)
    return sum((term * get_loss_weights(batch)).sum() for term in terms if term is not None)


def compute_entropy_bonus(
    batch: RolloutBatch, rollouts: Sequence[Rollout], outputs: LogProbOutput, action: Action, context: StepContext
) -> Tensor:
    """Return the `(2,)` means of the bonus and of its coefficient over the tokens of `batch` that the bonus covers.

    Both are 0 without such tokens. Only `outputs.entropy` gets a gradient, and the coefficients are constants.
    """
    entropy, weights = outputs.entropy.detach(), get_loss_weights(batch)
    coefs = entropy.new_full((1, 1), action.coef)
    if context.has_entropy_floor:
        mean_entropy = (entropy * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1e-6)
        difficulty = to_device(np.array([[r.difficulty] for r in rollouts], np.float32), entropy.device)
        coefs = coefs + action.floor_gain * (difficulty * (action.floor or 0.0) - mean_entropy).clamp(min=0)
    if context.weights_bonus_for_vllm:  # on long completions these can be 0, and only the bonus would train there
        coefs = coefs * compute_vllm_importance_weights(batch, outputs.logps.detach(), context.config)
    if (top_entropy_mask := get_selection_mask(batch, TopEntropy.name)) is not None:
        weights = weights * top_entropy_mask
    weighted_coefs = coefs * weights
    return torch.stack([(weighted_coefs * outputs.entropy).sum(), weighted_coefs.sum()]) / weights.sum().clamp(min=1e-6)
