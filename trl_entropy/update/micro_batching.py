"""From TRL's micro-batches to those that train: replay, the plan, and the no-grad forwards before the loss."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.rollout import Rollout
from ..data.step import MicroBatchSource
from ..methods.replay import SSRReplayBuffer
from ..trl_adapter import batch_format
from ..trl_adapter.batch_format import RolloutBatch, merge_into_batch
from ..trl_adapter.loss_formulas import averages_over_micro_batch_tokens, convert_to_token_mean_scale
from .context import StepContext
from .planning import Plan, PlanOptions, SequenceSummary, plan_step
from .replay_sampling import substitute_replayed_rollouts
from .token_selection import select_tokens, sum_bonus_weights

# Below this token count, the backward of zero-variance groups costs less than a forward of their own. A GPU does far
# more work in the time that it takes to launch a forward.
FORWARD_OVERHEAD_TOKENS = {"cpu": 256, "accelerator": 2048}
# In common architectures, attention over this many times the hidden size costs a token as much as its matmuls.
_ATTENTION_SPAN_PER_HIDDEN_SIZE = 8


class MicroBatch(NamedTuple):
    rollouts: list[Rollout]
    source: MicroBatchSource
    original: RolloutBatch | None  # TRL's micro-batch, if it still holds exactly these rollouts
    batch_level_values: dict[str, Any]  # such as `num_items_in_batch`
    runs_forward: bool
    bonus_fraction: float  # of the step's mean entropy; averaged over ranks, the fractions of a step sum to 1

    def build_padded_batch(self, pad_id: int, device: torch.device) -> RolloutBatch:
        """Return this micro-batch in TRL's format. Padding is deferred to this call to save memory."""
        if self.original is None:
            return merge_into_batch(batch_format.pad_rollouts(self.rollouts, pad_id, device), self.batch_level_values)
        masks = batch_format.pad_selection_masks(self.rollouts, self.original["completion_ids"].size(1), device)
        return merge_into_batch(self.original, self.batch_level_values | masks)


class StepBatch(NamedTuple):
    """This rank's rollouts of an optimizer step, and statistics over all ranks."""

    micro_batches: list[MicroBatch]
    displaced: list[Rollout]  # by replay; they have their `token_stats`
    loss_weight: float  # the sum of the loss weights
    mean_length: float  # of the sequences that have loss tokens
    nonempty_fraction: float  # of the sequences, those that have loss tokens
    advantage_rms: float  # over the loss tokens
    has_noncontiguous_mask: bool
    selected_token_counts: dict[str, int]  # for each rule that ran before the loss

    def compute_advantage_scale(self, context: StepContext) -> float:
        """Return `advantage_rms` in the units of the entropy bonus, which is a mean over tokens."""
        return convert_to_token_mean_scale(self.advantage_rms, context.config, self.mean_length, self.nonempty_fraction)


class _RankSummary(NamedTuple):
    sequences: list[SequenceSummary]
    has_images: bool
    has_noncontiguous_mask: bool
    loss_denominators: list[float]  # TRL's `num_items_in_batch`, which a subclass may have set per rank


def build_step_batch(
    batches: Sequence[RolloutBatch],
    sources: Sequence[MicroBatchSource],
    context: StepContext,
    replay: SSRReplayBuffer[Rollout] | None,
) -> StepBatch:
    """Regroup TRL's micro-batches `batches` of one step, and run the no-grad forwards. This is a collective."""
    group = context.group
    local_rollouts, local_summary = _read_local_rollouts(batches, context, replay)

    # One all-gather gives every rank all summaries, so all derive the same plan and the same statistics.
    ranks: list[_RankSummary] = group.gather(local_summary)
    summaries = [sequence for rank in ranks for sequence in rank.sequences]
    inner_epochs = [list(indices) for _, indices in groupby(range(len(sources)), lambda i: sources[i].inner_epoch)]
    options = _get_plan_options(context, ranks, len(batches), replay is not None)
    plan = plan_step(summaries, inner_epochs, options)

    # From here on, `rollouts` is keyed by the index into `summaries`.
    rollouts = dict(enumerate(local_rollouts, sum(len(rank.sequences) for rank in ranks[: group.rank])))
    if options.regroups:
        rollouts = _exchange_rollouts(rollouts, summaries, plan, context)
    no_grad_indices = [forward[group.rank] for forward in plan.no_grad_forwards]
    partitions = [[rollouts[i] for i in indices] for indices in no_grad_indices]
    measured = context.compute_token_stats(partitions, next(iter(rollouts.values())))
    rollouts |= zip((i for indices in no_grad_indices for i in indices), measured, strict=True)

    trained = [sequence for sequence in summaries if not sequence.is_displaced]
    bonus_weight = loss_weight = math.fsum(sequence.weight for sequence in trained)
    selected_token_counts: dict[str, int] = {}
    if context.rules and options.precomputes_all_logprobs:
        indices = [i for forward in plan.micro_batches for i in forward[group.rank]]
        selected, selected_token_counts, bonus_weight = select_tokens([rollouts[i] for i in indices], context)
        rollouts |= zip(indices, selected, strict=True)

    micro_batches = []
    replay_tokens = _count_tokens_added_by_replay(summaries, inner_epochs, sources)
    for index, (batch, forward) in enumerate(zip(batches, plan.micro_batches, strict=True)):
        members = [rollouts[i] for i in forward[group.rank]]
        if context.has_custom_loss and any(rollout.is_replayed for rollout in members):
            members = [rollout.fill_old_logprobs() for rollout in members]
        values = {key: x for key, x in batch.items() if not batch_format.is_per_sequence(x, len(members))}
        if added_tokens := float(replay_tokens[index]):
            values["num_items_in_batch"] = batch["num_items_in_batch"] + added_tokens * group.tensor_parallel_size
        origins = {(summaries[i].rank, summaries[i].micro_batch, summaries[i].is_replayed) for i in forward[group.rank]}
        has_gradient = any(i not in plan.skipped for indices in forward for i in indices)
        micro_batch = MicroBatch(
            rollouts=members,
            source=sources[index],
            original=batch if origins == {(group.rank, index, False)} else None,
            batch_level_values=values,
            # The last backward synchronizes the gradients, and gives the optimizer some, if only zeros.
            runs_forward=has_gradient or context.backward_requires_forward or index == len(batches) - 1,
            bonus_fraction=sum_bonus_weights(members) * group.size / (bonus_weight or 1),
        )
        micro_batches.append(micro_batch)
    nonempty_count = sum(sequence.length > 0 for sequence in trained)
    return StepBatch(
        micro_batches=micro_batches,
        displaced=[rollout for rollout in rollouts.values() if rollout.is_displaced],
        loss_weight=loss_weight,
        mean_length=loss_weight / (nonempty_count or 1),
        nonempty_fraction=nonempty_count / len(trained),
        advantage_rms=math.sqrt(math.fsum(x.weight * x.advantage**2 for x in trained) / (loss_weight or 1)),
        has_noncontiguous_mask=any(rank.has_noncontiguous_mask for rank in ranks),
        selected_token_counts=selected_token_counts,
    )


def _read_local_rollouts(
    batches: Sequence[RolloutBatch], context: StepContext, replay: SSRReplayBuffer[Rollout] | None
) -> tuple[list[Rollout], _RankSummary]:
    """Copy `batches` to the host, apply `replay`, and return the rollouts with their summary."""
    rollouts, summaries, denominators = [], [], []
    for index, batch in enumerate(batch_format.copy_batches_to_host(batches)):
        if not context.has_custom_loss:  # nothing else reads the lists that a subclass adds, which may not be picklable
            batch = {key: x for key, x in batch.items() if key == "images" or not isinstance(x, list)}
        members = batch_format.unpad_batch(batch)
        members = substitute_replayed_rollouts(members, replay, context.index) if replay else members
        rollouts += members
        summaries += [SequenceSummary.from_rollout(rollout, context.group.rank, index) for rollout in members]
        denominators.append(float(batch.get("num_items_in_batch", 0)))
    has_images = any(rollout.per_sequence.get("images") for rollout in rollouts)
    has_noncontiguous_mask = any(rollout.attention_mask is not None for rollout in rollouts)
    return rollouts, _RankSummary(summaries, has_images, has_noncontiguous_mask, denominators)


def _get_plan_options(context: StepContext, ranks: list[_RankSummary], batch_count: int, replays: bool) -> PlanOptions:
    config = context.config
    has_images = any(rank.has_images for rank in ranks)
    # These two loss terms are statistics of a micro-batch, which no weight on the advantages can restore.
    depends_on_split = context.has_aux_loss or (averages_over_micro_batch_tokens(config) and config.beta)
    denominators_differ = any(rank.loss_denominators != ranks[0].loss_denominators for rank in ranks)
    keeps_split = context.has_custom_loss or has_images or depends_on_split or denominators_differ
    return PlanOptions(
        rank_count=len(ranks),
        regroups=context.training and context.standalone_loss_scale is None and not keeps_split,
        skips_zero_variance_groups=not context.trains_zero_variance_groups,
        # A custom loss needs the old log-probs of the fresh rollouts beside those of the replayed ones.
        precomputes_all_logprobs=bool(context.rules and batch_count > 1) or (replays and context.has_custom_loss),
        packs_sequences=context.packs_sequences and not has_images,
        forward_overhead_tokens=FORWARD_OVERHEAD_TOKENS["cpu" if context.group.device.type == "cpu" else "accelerator"],
        attention_span=_ATTENTION_SPAN_PER_HIDDEN_SIZE * context.hidden_size,
        has_entropy_floor=context.has_entropy_floor,
    )


def _exchange_rollouts(
    rollouts: dict[int, Rollout], summaries: list[SequenceSummary], plan: Plan, context: StepContext
) -> dict[int, Rollout]:
    """Send `rollouts` to their ranks under `plan`. Return those received, with `needs_gradient` and `loss_scale`."""
    group = context.group
    forwards = (*plan.no_grad_forwards, *plan.micro_batches)
    destinations = {i: rank for forward in forwards for rank, indices in enumerate(forward) for i in indices}
    outgoing: list[dict[int, Rollout]] = [{} for _ in range(group.size)]
    for i, rollout in rollouts.items():
        outgoing[destinations.get(i, group.rank)][i] = rollout._replace(needs_gradient=i not in plan.skipped)
    rollouts = {i: rollout for received in group.all_to_all(outgoing) for i, rollout in received.items()}

    if averages_over_micro_batch_tokens(context.config):  # each rollout must keep its original denominator
        original_weights: dict[tuple[int, int], float] = defaultdict(float)
        for summary in summaries:
            original_weights[summary.rank, summary.micro_batch] += 0 if summary.is_displaced else summary.weight
        for indices in (forward[group.rank] for forward in plan.micro_batches):
            weight = max(1, sum(summaries[i].weight for i in indices))
            for i in indices:
                original_weight = max(1, original_weights[summaries[i].rank, summaries[i].micro_batch])
                rollouts[i] = rollouts[i]._replace(loss_scale=weight / original_weight)
    return rollouts


def _count_tokens_added_by_replay(
    summaries: list[SequenceSummary], inner_epochs: list[list[int]], sources: Sequence[MicroBatchSource]
) -> np.ndarray:
    """Return what replay adds to each micro-batch's `num_items_in_batch`, which counts a whole inner epoch."""
    counts = np.zeros(len(sources))
    for sequence in summaries:
        counts[sequence.micro_batch] += sequence.weight * (sequence.is_replayed - sequence.is_displaced)
    for epoch in inner_epochs:
        counts[epoch] = counts[epoch].mean() * sources[epoch[0]].inner_epoch_length
    return counts
