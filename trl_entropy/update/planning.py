"""The assignment of sequences to ranks and forwards, with or without a gradient.

The plan is a pure function of lengths and advantages, so every rank derives the same one. TRL's loss all-reduces in
every micro-batch, so each micro-batch is balanced across ranks separately, and keeps its sequence count.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..data.rollout import Rollout
from .partitioning import Partition, SequenceCost, balance_partitions, compute_cost, partition_sequences

# Sorting by the hashes of the prefixes of these lengths makes prompts with a long common prefix adjacent.
_PREFIX_LENGTHS = (32, 128, 512, 2048)
# A no-grad forward keeps no activations, so it takes this many times the tokens of the largest micro-batch.
_NO_GRAD_CAPACITY_FACTOR = 2

type IndicesByRank = list[list[int]]  # the sequences of one forward on each rank, as indices into the summaries


class SequenceSummary(NamedTuple):
    """The properties of a rollout that are all-gathered for planning."""

    rank: int
    micro_batch: int  # the index of TRL's micro-batch
    is_replayed: bool
    is_displaced: bool
    prompt_hashes: tuple[int, ...]  # of its prefixes, and last of the whole prompt
    prompt_length: int
    length: int  # of the completion, up to its last loss token
    weight: float
    advantage: float
    difficulty: float = 0.0

    @classmethod
    def from_rollout(cls, rollout: Rollout, rank: int, micro_batch: int) -> "SequenceSummary":
        prefixes = [rollout.prompt[:length] for length in _PREFIX_LENGTHS if length < len(rollout.prompt)]
        hashes = tuple(zlib.crc32(prefix.data) for prefix in (*prefixes, rollout.prompt))
        lengths = (len(rollout.prompt), int(rollout.loss_positions.max(initial=-1)) + 1)
        origin = (rank, micro_batch, rollout.is_replayed, rollout.is_displaced)
        return cls(*origin, hashes, *lengths, rollout.total_weight, rollout.advantage, rollout.difficulty)


@dataclass(frozen=True)
class PlanOptions:
    rank_count: int
    regroups: bool  # whether sequences may leave TRL's micro-batches and their ranks
    skips_zero_variance_groups: bool  # whether a sequence without an advantage is certain to have no gradient
    precomputes_all_logprobs: bool  # whether the log-probs of all sequences are needed before the first loss
    packs_sequences: bool  # whether a forward shares prompts and has no padding
    forward_overhead_tokens: int  # the token count whose backward costs as much as the overhead of one more forward
    attention_span: int  # the context length at which a token's attention costs as much as its matmuls
    has_entropy_floor: bool = False  # it can give an unsolved zero-variance group a gradient


class Plan(NamedTuple):
    micro_batches: list[IndicesByRank]
    no_grad_forwards: list[IndicesByRank]  # these run before the micro-batches
    skipped: set[int]  # sequences of the micro-batches that need no gradient, and so do not run again in them


def plan_step(
    sequences: Sequence[SequenceSummary], inner_epochs: Sequence[Sequence[int]], options: PlanOptions
) -> Plan:
    """Assign the sequences of one optimizer step to forwards.

    Args:
        sequences: The sequences of all ranks.
        inner_epochs: The micro-batch indices of each pass over a generation batch, in order. Sequences stay in theirs.
        options: The constraints and the cost model.
    """
    original: list[IndicesByRank] = [[[] for _ in range(options.rank_count)] for epoch in inner_epochs for _ in epoch]
    displaced: list[list[int]] = [[] for _ in original]
    for i, x in enumerate(sequences):
        (displaced[x.micro_batch] if x.is_displaced else original[x.micro_batch][x.rank]).append(i)
    planner = _Planner(sequences, options, _find_common_prefix_length(sequences) if options.packs_sequences else 0)
    plan = Plan([], [], set())
    for epoch in inner_epochs:
        planner.plan_inner_epoch(plan, [original[n] for n in epoch], [i for n in epoch for i in displaced[n]])
    return plan


def _get_indices(partitions: Iterable[Partition]) -> IndicesByRank:
    return [[sequence.sequence_index for sequence in partition] for partition in partitions]


def _find_common_prefix_length(sequences: Sequence[SequenceSummary]) -> int:
    """Return a lower bound on the prefix length that all prompts share. A packed forward computes it once."""
    hashes_by_length = zip(_PREFIX_LENGTHS, *(x.prompt_hashes[:-1] for x in sequences), strict=False)
    return max((length for length, *hashes in hashes_by_length if len(set(hashes)) == 1), default=0)


@dataclass(frozen=True)
class _Planner:
    sequences: Sequence[SequenceSummary]
    options: PlanOptions
    common_prefix_length: int

    def plan_inner_epoch(self, plan: Plan, micro_batches: list[IndicesByRank], displaced: list[int]) -> None:
        """Append to `plan` the forwards for TRL's `micro_batches` and for the sequences that replay `displaced`."""
        options, rank_count = self.options, self.options.rank_count
        trained = [i for ranks in micro_batches for indices in ranks for i in indices]
        sizes = {len(indices) for ranks in micro_batches for indices in ranks}
        size = max(sizes)
        if options.regroups and len(sizes) == 1:
            plan.skipped.update(skipped := self._find_skippable_sequences(trained, size))
            micro_batches = self._regroup_micro_batches(trained, skipped, len(micro_batches), size)

        if options.regroups:
            no_grad = self._distribute_to_ranks(displaced, [math.ceil(len(displaced) / rank_count)] * rank_count)
        else:
            no_grad = [[i for i in displaced if self.sequences[i].rank == rank] for rank in range(rank_count)]
        for ranks in micro_batches:
            for no_grad_indices, indices in zip(no_grad, ranks, strict=True):
                no_grad_indices.extend(i for i in indices if options.precomputes_all_logprobs or i in plan.skipped)
        max_length = max(map(self._count_tokens, (*trained, *displaced)))
        plan.micro_batches.extend(micro_batches)
        plan.no_grad_forwards.extend(self._split_no_grad_forwards(no_grad, max_length, size))

    def _count_tokens(self, index: int) -> int:
        return self.sequences[index].prompt_length + self.sequences[index].length

    def _compute_sorted_costs(self, indices: Iterable[int]) -> list[SequenceCost]:
        """Return the costs of `indices`, sorted by prompt for packed forwards and by cost for padded ones."""
        span, packs = self.options.attention_span, self.options.packs_sequences
        costs = []
        for i in indices:
            sequence = self.sequences[i]
            prompt_length = sequence.prompt_length if sequence.length else 0  # without loss tokens it does not run
            common = min(self.common_prefix_length, prompt_length)
            prompt_cost = (prompt_length - common) * (1 + (prompt_length + common) / 2 / span)
            completion_cost = sequence.length * (1 + (prompt_length + sequence.length / 2) / span)
            prompt_key = sequence.prompt_hashes if packs and sequence.length else (-1, i)
            costs.append(SequenceCost(i, prompt_key, prompt_cost, completion_cost))
        if packs:
            return sorted(costs, key=lambda x: (x.prompt_key, -x.completion_cost))
        return sorted(costs, key=lambda x: -x.prompt_cost - x.completion_cost)

    def _find_skippable_sequences(self, trained: list[int], size: int) -> set[int]:
        """Return the empty sequences, and the zero-variance groups if that saves more than their own forward costs."""
        sequences, options = self.sequences, self.options
        empty = {i for i in trained if not sequences[i].length}
        if not options.skips_zero_variance_groups:
            return empty
        nonempty = (sequences[i] for i in trained if sequences[i].length)
        has_floor = options.has_entropy_floor
        with_gradient = {x.prompt_hashes for x in nonempty if x.advantage or (has_floor and x.difficulty)}
        zero_variance = {i for i in trained if sequences[i].prompt_hashes not in with_gradient} - empty
        capacity = size * options.rank_count
        forwards_before = math.ceil((len(trained) - len(empty)) / capacity)
        forwards_after = max(1, math.ceil((len(trained) - len(empty) - len(zero_variance)) / capacity))
        saved_tokens = sum(sequences[i].length for i in zero_variance) / options.rank_count
        is_cheaper = forwards_after < forwards_before or saved_tokens >= options.forward_overhead_tokens
        return empty | zero_variance if is_cheaper else empty

    def _regroup_micro_batches(
        self, trained: list[int], skipped: set[int], count: int, size: int
    ) -> list[IndicesByRank]:
        """Put the sequences with a gradient in the fewest, last micro-batches, and fill free slots from `skipped`."""
        rank_count = self.options.rank_count
        forwards = self._partition_forwards(self._compute_sorted_costs(i for i in trained if i not in skipped), size)
        micro_batches: list[IndicesByRank] = [[[] for _ in range(rank_count)] for _ in range(count - len(forwards))]
        micro_batches += map(_get_indices, forwards)
        free_slots = [sum(size - len(batch[rank]) for batch in micro_batches) for rank in range(rank_count)]
        for rank, fillers in enumerate(self._distribute_to_ranks(sorted(skipped), free_slots)):
            for batch in micro_batches:
                batch[rank] = sorted(batch[rank] + [fillers.pop() for _ in range(size - len(batch[rank]))])
        return micro_batches

    def _partition_forwards(self, costs: list[SequenceCost], size: int) -> list[list[Partition]]:
        """Return the partition of each rank in each forward. The costliest runs first, before gradients use memory."""
        rank_count, packs = self.options.rank_count, self.options.packs_sequences
        capacities = [size] * (math.ceil(len(costs) / (size * rank_count)) * rank_count)

        def partition_in_order(ordered: list[SequenceCost]) -> list[list[Partition]]:
            partitions = sorted(partition_sequences(ordered, capacities), key=compute_cost, reverse=True)
            forwards = [partitions[start : start + rank_count] for start in range(0, len(partitions), rank_count)]
            # The longest sequence sets the cost of a padded forward, so swaps would only add padding.
            return [balance_partitions(forward, [size] * rank_count) for forward in forwards] if packs else forwards

        if rank_count == 1 or not packs:
            return partition_in_order(costs)
        # Sorting by prompt shares the most tokens. Sorting by length balances better if a few sequences are very long.
        candidates = map(partition_in_order, (costs, sorted(costs, key=lambda x: -x.completion_cost)))
        return min(candidates, key=lambda forwards: sum(max(map(compute_cost, forward)) for forward in forwards))

    def _distribute_to_ranks(self, indices: list[int], capacities: list[int]) -> IndicesByRank:
        """Give each rank an equal cost, as far as its capacity in sequences allows."""
        if len(capacities) == 1:
            return [list(indices)]
        partitions = partition_sequences(self._compute_sorted_costs(indices), capacities)
        return _get_indices(balance_partitions(partitions, capacities))

    def _split_no_grad_forwards(self, by_rank: IndicesByRank, max_length: int, size: int) -> list[IndicesByRank]:
        """Split `by_rank` into the fewest forwards that fit. Sharded backends need equally many on every rank."""
        by_rank = _get_indices(self._compute_sorted_costs(i for i in x if self.sequences[i].length) for x in by_rank)
        tokens = [[self._count_tokens(i) if self.options.packs_sequences else max_length for i in x] for x in by_rank]
        count = math.ceil(max(map(sum, tokens)) / max(1, _NO_GRAD_CAPACITY_FACTOR * size * max_length))
        forwards: list[IndicesByRank] = [[[] for _ in by_rank] for _ in range(count)]
        for rank, (indices, token_counts) in enumerate(zip(by_rank, tokens, strict=True)):
            total, offset = sum(token_counts), 0
            for i, token_count in zip(indices, token_counts, strict=True):
                forwards[offset * count // total][rank].append(i)
                offset += token_count
        return forwards
