"""`StepContext`: everything that an optimizer step reads from the trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from ..config import EntropyGRPOConfig
from ..data.rollout import Rollout, attach_token_stats
from ..distributed import DataParallelGroup
from ..logprobs import LogProbOptions, LogProbOutput
from ..methods.control import Action
from ..methods.selection import Rule, TopEntropy, get_active_rules
from ..trl_adapter.batch_format import copy_to_host


@dataclass(frozen=True)
class StepContext:
    config: EntropyGRPOConfig
    action: Action  # the controller's output, before the advantages of the step are known
    index: int  # the number of optimizer steps before this one
    training: bool
    group: DataParallelGroup

    logprob_function: Callable[
        ..., LogProbOutput
    ]  # `GRPOTrainerAdapter._compute_rollout_logprobs`, bound to the policy
    logprob_options: LogProbOptions
    packs_sequences: bool
    hidden_size: int  # only for the cost model of load balancing
    has_aux_loss: bool
    backward_requires_forward: bool  # the distributed backend fails on a backward without a forward

    has_custom_loss: bool  # a subclass receives TRL's micro-batches, and may change them before the loss
    uses_precomputed_logprobs: bool  # if not, TRL's loss computes its own log-probs and `top_entropy_quantile` mask
    standalone_loss_scale: float | None = None  # for a micro-batch outside any step, its fraction of the gradient

    @cached_property
    def rules(self) -> list[Rule]:
        """The enabled token selection rules."""
        rules = get_active_rules(self.config, self.training)
        return [rule for rule in rules if self.uses_precomputed_logprobs or not isinstance(rule, TopEntropy)]

    @property
    def has_entropy_floor(self) -> bool:
        return bool(self.training and self.action.floor and self.action.floor_gain)

    @property
    def weights_bonus_for_vllm(self) -> bool:
        """Whether the bonus gets vLLM's importance weights. TRL's own entropy options keep upstream's gradient."""
        config = self.config
        return bool(config.entropy_control and config.use_vllm and config.vllm_importance_sampling_correction)

    @property
    def trains_zero_variance_groups(self) -> bool:
        """Whether a rollout without an advantage can get a gradient, other than from the entropy floor."""
        has_bonus = self.action.coef or self.action.relative_coef
        has_penalty = self.config.beta or any(rule.reaches_flat_groups for rule in self.rules)
        return bool(has_bonus or has_penalty or self.has_aux_loss or self.has_custom_loss)

    def compute_logprobs(self, rollouts: list[Rollout], **outputs: bool) -> LogProbOutput:
        """Compute the `(loss tokens,)` log-probs and entropy of `rollouts` with one forward of the policy."""
        return self.logprob_function(self.logprob_options, rollouts, **outputs)

    @torch.no_grad()
    def compute_token_stats(self, partitions: list[list[Rollout]], template: Rollout) -> list[Rollout]:
        """Return the rollouts of `partitions` with their `token_stats`, from one no-grad forward for each partition.

        An empty partition runs a placeholder made from `template`, so that all ranks call the model equally often.
        """
        if not partitions:
            return []
        outputs = [self.compute_logprobs(rollouts or [template.make_placeholder()]) for rollouts in partitions]
        (token_stats,) = copy_to_host([torch.cat([torch.stack([x.logps, x.entropy]) for x in outputs], dim=1)])
        return attach_token_stats([rollout for rollouts in partitions for rollout in rollouts], token_stats)
