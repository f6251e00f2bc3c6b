"""Quantities that TRL's loss computes internally and does not return."""

import math

from torch import Tensor

from ..config import EntropyGRPOConfig
from .batch_format import RolloutBatch, get_loss_weights

# The cap on the log of a probability ratio. From a ratio of about e^44, the square of a gradient overflows.
MAX_LOG_RATIO = 20.0


def averages_over_micro_batch_tokens(config: EntropyGRPOConfig) -> bool:
    """Return whether TRL's loss divides by the token count of each micro-batch, and so depends on the split."""
    return config.loss_type == "bnpo"


def convert_to_token_mean_scale(
    value: float, config: EntropyGRPOConfig, mean_length: float, nonempty_fraction: float
) -> float:
    """Convert a per-token `value` under TRL's loss normalizer to the units of a mean over the step's tokens.

    Args:
        value: A per-token loss term, such as an advantage.
        config: The config, whose `loss_type` selects the normalizer.
        mean_length: The mean loss token count of the sequences that have loss tokens.
        nonempty_fraction: The fraction of sequences that have loss tokens. Some loss types divide by all sequences.
    """
    sequence_weights = {"grpo": 1.0, "sapo": 1.0, "luspo": mean_length}
    sequence_weights["dr_grpo"] = mean_length / (config.max_completion_length or 1)
    if config.loss_type in sequence_weights:
        return value * nonempty_fraction * sequence_weights[config.loss_type]
    return value


def compute_vllm_importance_weights(batch: RolloutBatch, logps: Tensor, config: EntropyGRPOConfig) -> Tensor:
    """Return the weights with which TRL corrects the policy loss for vLLM. They broadcast to `logps`."""
    level, treatment = config.vllm_importance_sampling_mode.split("_")
    log_ratios = batch.get("old_per_token_logps", logps) - batch["sampling_per_token_logps"]
    log_ratios = (log_ratios * get_loss_weights(batch)).nan_to_num(0.0)
    if level == "sequence":
        log_ratios = log_ratios.sum(1, keepdim=True)
    ratios = log_ratios.clamp(max=MAX_LOG_RATIO).exp()
    low, high = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    clipped = ratios.clamp(low or 0.0, math.inf if high is None else high)
    return clipped if treatment == "truncate" else ratios * (clipped == ratios)


def clamp_old_logprobs(old_logps: Tensor, logps: Tensor, batch: RolloutBatch, config: EntropyGRPOConfig) -> Tensor:
    """Raise the `(sequences, width)` `old_logps` just enough that no log-ratio in TRL's loss exceeds the cap."""
    if config.importance_sampling_level == "token" or (config.beta and config.use_bias_correction_kl):
        return old_logps.maximum(logps - MAX_LOG_RATIO)
    weights = get_loss_weights(batch)
    mean_log_ratio = ((logps - old_logps) * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1)
    return old_logps + (mean_log_ratio - MAX_LOG_RATIO).clamp(min=0)
