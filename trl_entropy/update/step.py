"""The three phases of an optimizer step: `prepare_step`, `compute_micro_batch_loss` and `finish_step`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..data.flat_tokens import FlatTokenBatch
from ..data.rollout import MASKED_ENTROPY, MASKED_TOKENS, Rollout, attach_token_stats
from ..data.step import MicroBatchSource, StepResult
from ..logprobs import LogProbOutput, to_device
from ..methods.control import Action, Reading
from ..methods.replay import SSRReplayBuffer
from ..methods.selection import TopEntropy
from ..trl_adapter import batch_format
from ..trl_adapter.batch_format import SELECTION_PREFIX, RolloutBatch, copy_to_host, merge_into_batch
from ..trl_adapter.token_metrics import TokenMetricAverager
from .context import StepContext
from .loss import compute_entropy_bonus, prepare_loss_inputs, sum_rule_penalties
from .micro_batching import MicroBatch, StepBatch, build_step_batch
from .replay_sampling import filter_replay_candidates
from .token_selection import select_tokens, sum_bonus_weights

# `GRPOTrainerAdapter._compute_upstream_loss`, bound to the policy.
type UpstreamLoss = Callable[[RolloutBatch, LogProbOutput], tuple[Tensor, Tensor | None]]


def prepare_step(
    batches: Sequence[RolloutBatch],
    sources: Sequence[MicroBatchSource],
    context: StepContext,
    replay: SSRReplayBuffer[Rollout] | None,
    logged_metrics: dict[str, list[float]],
) -> "OptimizerStep":
    """Plan a step, exchange its rollouts between ranks, and run its no-grad forwards. This is a collective.

    Args:
        batches: All of TRL's micro-batches of the step.
        sources: The origin of each micro-batch.
        context: The options and the policy.
        replay: The replay buffer, if it is enabled.
        logged_metrics: The lists to which TRL's loss appends its metrics.

    Returns:
        The step, ready for its first micro-batch.
    """
    metric_averager = TokenMetricAverager(logged_metrics, context.config.importance_sampling_level)
    step = OptimizerStep(build_step_batch(batches, sources, context, replay), context, metric_averager, bool(replay))
    step.set_context(context)
    return step


class _LossRecord(NamedTuple):
    """The results of one call of the loss, still on the device."""

    micro_batch_index: int
    rollouts: list[Rollout]
    token_stats: Tensor  # (2, loss tokens) log-probs and entropy
    terms: Tensor | None  # (3,) contributions to the policy loss, the bonus and its coefficient; None if replaced


def _get_value_ids(examples: list[dict[str, Any]]) -> list[dict[str, int]]:
    """Return a key under which shallow copies of `examples` are equal. `==` cannot compare tensors or images."""
    return [{key: id(value) for key, value in example.items()} for example in examples]


@dataclass
class OptimizerStep:
    """Call `start_micro_batch`, `compute_micro_batch_loss` and `end_micro_batch` in turn, and then `finish_step`."""

    batch: StepBatch
    context: StepContext
    metric_averager: TokenMetricAverager
    has_replay: bool
    micro_batch_index: int = 0
    is_in_micro_batch: bool = False
    _has_stale_selection: bool = False
    _records: list[_LossRecord] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.micro_batch_index == len(self.batch.micro_batches)

    @property
    def has_computed_loss(self) -> bool:
        """Whether `compute_micro_batch_loss` has been called for the current micro-batch."""
        return bool(self._records) and self._records[-1].micro_batch_index == self.micro_batch_index

    @property
    def micro_batch(self) -> MicroBatch:
        return self.batch.micro_batches[self.micro_batch_index]

    @property
    def action(self) -> Action:
        """The controller's action, with its final coefficients for this step."""
        return self.context.action.resolve_coefficients(
            self.batch.compute_advantage_scale(self.context), self.batch.mean_length
        )

    def set_context(self, context: StepContext) -> None:
        """Adopt `context`. Only a custom loss changes it during a step, and its plan is valid for any options."""
        self._has_stale_selection |= context.config.top_entropy_quantile != self.context.config.top_entropy_quantile
        if self.batch.has_noncontiguous_mask:
            # Ranks may all-reduce which activations to keep, and a rank that calls TRL's method would not take part.
            context = replace(context, logprob_options=replace(context.logprob_options, activation_memory_gb=0))
        self.context = context

    def start_micro_batch(self, examples: list[dict[str, Any]]) -> RolloutBatch:
        """Return the current micro-batch in TRL's format. `examples` are the trainer's dataset rows for it."""
        sampled = self.micro_batch.source.sampled_examples
        if sampled is not None and sampled is not examples and _get_value_ids(sampled) != _get_value_ids(examples):
            raise RuntimeError(
                "A subclass has changed the prompts of a micro-batch that was sampled as its step began. Change them "
                "in `_prepare_inputs`, or make `steps_per_generation` a multiple of `gradient_accumulation_steps`."
            )
        # A subclass may retry a micro-batch, for example after an out-of-memory error.
        self._records = [record for record in self._records if record.micro_batch_index < self.micro_batch_index]
        self.is_in_micro_batch = True
        self.metric_averager.start_micro_batch()
        return self.micro_batch.build_padded_batch(self.context.logprob_options.pad_id, self.context.group.device)

    def compute_micro_batch_loss(self, batch: RolloutBatch, compute_upstream_loss: UpstreamLoss) -> Tensor:
        """Compute TRL's loss, the penalties of the selection rules and the entropy bonus of the current micro-batch.

        Args:
            batch: The result of `start_micro_batch`, which a subclass may have changed.
            compute_upstream_loss: TRL's loss without its entropy bonus.

        Returns:
            The contribution to the loss of the step. Backends average over ranks, so sums are scaled by their count.
        """
        context, group = self.context, self.context.group
        width = batch["completion_ids"].size(1)
        # An evaluation adds the bonus once, over all its batches.
        has_bonus = bool(context.training and self.action.coef) or context.has_entropy_floor
        bonus_fraction = self.micro_batch.bonus_fraction
        if self._has_stale_selection:
            batch = cast(RolloutBatch, {key: x for key, x in batch.items() if not key.startswith(SELECTION_PREFIX)})
        rollouts = self._get_rollouts(batch)

        # If TRL's loss computes its own log-probs, only the added terms need a gradient from this forward.
        needs_gradient = bool(context.uses_precomputed_logprobs or has_bonus or context.rules)
        with torch.set_grad_enabled(torch.is_grad_enabled() and needs_gradient):
            outputs = self._compute_logprobs(rollouts, train_entropy=has_bonus)
        token_stats = torch.stack([outputs.logps.detach(), outputs.entropy.detach()])
        logps, entropy = batch_format.pad_token_values(rollouts, width, outputs.logps, outputs.entropy)
        outputs = LogProbOutput(logps, entropy, outputs.aux_loss)

        # A step with one micro-batch selects its tokens here, which saves a no-grad forward.
        if any(rule.name not in rollouts[0].selection_masks for rule in context.rules):
            rollouts = attach_token_stats(rollouts, *copy_to_host([token_stats]))
            rollouts, counts, weight = select_tokens(rollouts, context)
            batch = merge_into_batch(batch, batch_format.pad_selection_masks(rollouts, width, group.device))
            bonus_fraction = sum_bonus_weights(rollouts) * group.size / (weight or 1) / len(self.batch.micro_batches)
            self.batch.selected_token_counts.update(counts)

        batch = prepare_loss_inputs(batch, rollouts, logps, context)
        loss, top_entropy_mask = compute_upstream_loss(batch, outputs)
        if top_entropy_mask is not None and top_entropy_mask.shape == logps.shape:
            batch = merge_into_batch(batch, {SELECTION_PREFIX + TopEntropy.name: top_entropy_mask})
            rollouts = self._get_rollouts(batch)

        scale = context.standalone_loss_scale or 1.0
        if context.rules:
            penalty_scale = scale * group.size / (self.batch.loss_weight or 1)
            loss = loss + sum_rule_penalties(batch, logps, context) * penalty_scale
        bonus = token_stats.new_zeros(2)
        if has_bonus:
            bonus = scale * bonus_fraction * compute_entropy_bonus(batch, rollouts, outputs, self.action, context)
        terms = torch.cat([loss.sum().view(1), bonus]).detach()
        self._records.append(_LossRecord(self.micro_batch_index, rollouts, token_stats, terms))
        return loss - bonus[0] if has_bonus else loss

    def _get_rollouts(self, batch: RolloutBatch) -> list[Rollout]:
        """Return the rollouts of `batch`. They are read from it again if a custom loss may have changed it."""
        rollouts = self.micro_batch.rollouts
        if not self.context.has_custom_loss:
            return rollouts
        (host_batch,) = batch_format.copy_batches_to_host([batch])
        return batch_format.unpad_batch(host_batch, sampler_temperature=rollouts[0].sampler_temperature)

    def _compute_logprobs(self, rollouts: list[Rollout], train_entropy: bool) -> LogProbOutput:
        """Run the forward for the `rollouts` that need a gradient, and use the `token_stats` of the others."""
        context, device = self.context, self.context.group.device
        with_gradient = [rollout for rollout in rollouts if rollout.needs_gradient]
        if len(with_gradient) == len(rollouts):
            return context.compute_logprobs(rollouts, train_entropy=train_entropy, with_aux_loss=context.has_aux_loss)
        logps, entropy = to_device(np.concatenate([r.token_stats_or_zeros for r in rollouts], axis=1), device)
        if not self.micro_batch.runs_forward:
            return LogProbOutput(logps.requires_grad_(), entropy, None)  # the trainer still calls backward
        new = context.compute_logprobs(with_gradient or [rollouts[0].make_placeholder()], train_entropy=train_entropy)
        needs_gradient = FlatTokenBatch(rollouts).repeat_per_token([r.needs_gradient for r in rollouts], bool)
        indices = to_device(needs_gradient.nonzero()[0], device)
        return LogProbOutput(logps.index_copy(0, indices, new.logps), entropy.index_copy(0, indices, new.entropy), None)

    def end_micro_batch(self) -> None:
        if not self.has_computed_loss:  # a subclass replaced the loss, so the metrics need a forward of their own
            with torch.no_grad():
                token_stats = torch.stack(self.context.compute_logprobs(self.micro_batch.rollouts)[:2])
            self._records.append(_LossRecord(self.micro_batch_index, self.micro_batch.rollouts, token_stats, None))
        self.metric_averager.end_micro_batch(sum(rollout.total_weight for rollout in self._records[-1].rollouts))
        self.is_in_micro_batch = False
        self.micro_batch_index += 1

    def copy_results_to_host(self) -> tuple[list[Rollout], list[np.ndarray]]:
        """Return the rollouts so far with their `token_stats`, and each loss's terms, with one host synchronization."""
        token_stats = torch.cat([record.token_stats for record in self._records], dim=1)
        host_stats, *terms = copy_to_host([token_stats, *(x.terms for x in self._records if x.terms is not None)])
        return attach_token_stats([rollout for x in self._records for rollout in x.rollouts], host_stats), terms

    def finish_step(self) -> StepResult:
        """Compute the controller's reading and the metrics of the step, with one all-reduce of a fixed size."""
        context = self.context
        trained, terms = self.copy_results_to_host()
        tokens = FlatTokenBatch(trained + self.batch.displaced)
        totals = self._all_reduce_statistics(tokens, sum(terms, np.zeros(3)))
        self.metric_averager.replace_logged_values(totals)

        reading = None
        if sampled_weight := totals["fresh"] + totals["masked"]:
            entropy = (totals["fresh_entropy"] + totals["masked_entropy"]) / sampled_weight
            has_quantile = context.config.top_entropy_quantile < 1 and totals["kept"]
            kept_entropy = totals["kept_entropy"] / totals["kept"] if has_quantile else entropy
            reading = Reading(entropy, kept_entropy, self.batch.compute_advantage_scale(context))
        metrics: dict[str, float] = {f"{name}/tokens": n for name, n in self.batch.selected_token_counts.items()}
        if reading and totals["masked"]:
            metrics["entropy"] = reading.entropy
        if context.has_entropy_floor or context.weights_bonus_for_vllm:  # the coefficient differs between sequences
            metrics |= {"entropy_coef": totals["coef"], "entropy_loss": 0.0 - totals["bonus"]}
        action = self.action
        if action.floor is not None:  # the logged target is the mean of the per-sequence floors
            metrics["entropy/difficulty"] = totals["difficulty"] / (totals["fresh"] or 1)
            action = action._replace(target=action.floor * metrics["entropy/difficulty"])
        if self.has_replay and totals["trained"]:
            metrics["replay/token_share"] = totals["replayed"] / totals["trained"]
        candidates = self._get_replay_candidates(trained) if self.has_replay else []
        return StepResult(tokens, candidates, action, totals["policy_loss"] if terms else None, reading, metrics)

    def _all_reduce_statistics(self, tokens: FlatTokenBatch, loss_terms: np.ndarray) -> dict[str, float]:
        """Return the sums over all ranks of the statistics of `tokens`, and the means of the `(3,)` `loss_terms`."""
        fresh_weights = tokens.weights * tokens.is_fresh
        kept_weights = fresh_weights * tokens.in_bonus
        fresh_rollouts = [rollout for rollout in tokens.rollouts if not rollout.is_replayed]
        local = {
            **dict(zip(("policy_loss", "bonus", "coef"), loss_terms / self.context.group.size, strict=True)),
            "difficulty": sum(r.difficulty * r.total_weight for r in fresh_rollouts),
            "masked": sum(float(r.per_sequence.get(MASKED_TOKENS, 0)) for r in fresh_rollouts),
            "masked_entropy": sum(float(r.per_sequence.get(MASKED_ENTROPY, 0)) for r in fresh_rollouts),
            "fresh": fresh_weights.sum(),
            "fresh_entropy": (fresh_weights * tokens.entropy).sum(),
            "kept": kept_weights.sum(),
            "kept_entropy": (kept_weights * tokens.entropy).sum(),
            "trained": tokens.is_trained.sum(),
            "replayed": len(tokens) - tokens.is_fresh.sum(),
            **self.metric_averager.sums,
        }
        return dict(zip(local, self.context.group.sum(list(local.values())).tolist(), strict=True))

    def _get_replay_candidates(self, trained: list[Rollout]) -> list[Rollout]:
        """Return the rollouts to store: only on their first use, and without the changes of a custom loss."""
        batches = self.batch.micro_batches
        if self.context.has_custom_loss:
            trained = [rollout for batch in batches for rollout in batch.rollouts]
        is_first_use = (batch.source.is_first_use for batch in batches for _ in batch.rollouts)
        return filter_replay_candidates(r for r, is_first in zip(trained, is_first_use, strict=True) if is_first)
