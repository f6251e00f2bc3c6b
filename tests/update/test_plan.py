"""The step plan, a pure function of sequence lengths and advantages."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from trl_entropy.data.rollout import Rollout
from trl_entropy.update.planning import PlanOptions, SequenceSummary, plan_step

DEFAULT_PLAN_OPTIONS = {
    "regroups": True,
    "skips_zero_variance_groups": True,
    "precomputes_all_logprobs": False,
    "packs_sequences": True,
}
DEFAULT_PLAN_OPTIONS |= {"forward_overhead_tokens": 256, "attention_span": 10**9}


def make_sequence_summaries(
    rng,
    rank_count,
    micro_batches,
    micro_batch_size,
    group_size=4,
    prompt=(20, 60),
    completion=(100, 3000),
    zero_variance_fraction=0.4,
    empty_fraction=0.0,
):
    """Return random summaries in TRL's order: groups are assigned to ranks consecutively, then shuffled per rank."""
    sequences = []
    while len(sequences) < rank_count * micro_batches * micro_batch_size:
        key, prompt_length, is_zero_variance = (
            (rng.random(),),
            rng.randint(*prompt),
            rng.random() < zero_variance_fraction,
        )
        for _ in range(group_size):
            length = round(math.exp(rng.uniform(*map(math.log, completion)))) * (rng.random() >= empty_fraction)
            sequences.append((key, prompt_length, length, length, 0.0 if is_zero_variance else rng.gauss(0, 1)))
    count = micro_batches * micro_batch_size
    shuffled = [rng.sample(sequences[rank * count : (rank + 1) * count], count) for rank in range(rank_count)]
    return [
        SequenceSummary(rank, index // micro_batch_size, False, False, *sequence)
        for rank, local_sequences in enumerate(shuffled)
        for index, sequence in enumerate(local_sequences)
    ]


def count_packed_tokens(sequences, indices):
    nonempty = [sequences[index] for index in indices if sequences[index].length]
    return sum(sequence.length for sequence in nonempty) + sum(
        {sequence.prompt_hashes: sequence.prompt_length for sequence in nonempty}.values()
    )


@pytest.mark.parametrize("seed", range(60))
def test_each_sequence_trains_once_in_its_inner_epoch_and_stays_on_one_rank(seed):
    rng = random.Random(seed)
    rank_count, count, micro_batch_size = rng.choice([1, 2, 3, 8]), rng.choice([1, 2, 6]), rng.choice([1, 3, 4, 8])
    sequences = make_sequence_summaries(
        rng,
        rank_count,
        count,
        micro_batch_size,
        rng.choice([1, 4, 6]),
        zero_variance_fraction=rng.choice([0, 0.4, 1]),
        empty_fraction=rng.choice([0, 0.2, 1]),
    )
    sequences += [
        sequence._replace(is_displaced=True)
        for sequence in rng.sample(sequences, rng.randrange(min(len(sequences), 5)))
    ]
    epoch_boundary = rng.randrange(count)
    inner_epochs = [
        inner_epoch for inner_epoch in (list(range(epoch_boundary)), list(range(epoch_boundary, count))) if inner_epoch
    ]
    flags = {name: rng.random() < 0.7 for name in ("regroups", "skips_zero_variance_groups", "packs_sequences")}
    options = PlanOptions(rank_count, **DEFAULT_PLAN_OPTIONS | flags | {"precomputes_all_logprobs": rng.random() < 0.3})
    plan = plan_step(sequences, inner_epochs, options)

    assignments = {
        index: (batch, rank)
        for batch, rank_indices in enumerate(plan.micro_batches)
        for rank, indices in enumerate(rank_indices)
        for index in indices
    }
    assert [[len(indices) for indices in rank_indices] for rank_indices in plan.micro_batches] == [
        [micro_batch_size] * rank_count
    ] * count
    assert sorted(assignments) == [index for index, sequence in enumerate(sequences) if not sequence.is_displaced]
    assert all(
        (batch < epoch_boundary) == (sequences[index].micro_batch < epoch_boundary)
        for index, (batch, _) in assignments.items()
    )
    assert options.regroups or all(
        assignment == (sequences[index].micro_batch, sequences[index].rank) for index, assignment in assignments.items()
    )
    assert all(
        not sequences[index].length or (options.skips_zero_variance_groups and not sequences[index].advantage)
        for index in plan.skipped
    )

    forward_only = [
        (index, rank)
        for rank_indices in plan.no_grad_forwards
        for rank, indices in enumerate(rank_indices)
        for index in indices
    ]
    expected = [
        index
        for index, sequence in enumerate(sequences)
        if options.precomputes_all_logprobs or sequence.is_displaced or index in plan.skipped
    ]
    assert sorted(index for index, _ in forward_only) == [index for index in expected if sequences[index].length]
    assert all(assignments[index][1] == rank for index, rank in forward_only if index in assignments)
    assert options.regroups or all(sequences[index].rank == rank for index, rank in forward_only)  # none changes rank
    longest = max(sequence.prompt_length + sequence.length for sequence in sequences)
    assert all(
        count_packed_tokens(sequences, indices) <= (2 * micro_batch_size + 1) * longest
        for rank_indices in plan.no_grad_forwards
        for indices in rank_indices
    )


@pytest.mark.parametrize("rank_count", [2, 4, 16])
def test_plan_balances_load_across_ranks(rank_count):
    """Each model call takes the slowest rank's time; a token costs 3 with a backward pass and 1 without."""
    efficiencies = []
    for seed in range(10):
        sequences = make_sequence_summaries(random.Random(seed), rank_count, 8, 4, group_size=8)
        plan = plan_step(sequences, [range(8)], PlanOptions(rank_count, **DEFAULT_PLAN_OPTIONS))
        trained = [
            [[index for index in indices if index not in plan.skipped] for indices in rank_indices]
            for rank_indices in plan.micro_batches
        ]
        forward_only = [
            [index for rank_indices in plan.no_grad_forwards for index in rank_indices[rank]]
            for rank in range(rank_count)
        ]
        step_time = sum(
            3 * max(count_packed_tokens(sequences, indices) for indices in rank_indices) for rank_indices in trained
        )
        step_time += max(count_packed_tokens(sequences, indices) for indices in forward_only)
        ideal_time = (
            3 * count_packed_tokens(sequences, set(range(len(sequences))) - plan.skipped)
            + count_packed_tokens(sequences, plan.skipped)
        ) / rank_count
        efficiencies.append(ideal_time / step_time)
    assert np.mean(efficiencies) > 0.9 and min(efficiencies) > 0.85


def test_balancing_does_not_split_groups_with_long_prompts():
    sequences = make_sequence_summaries(
        random.Random(0), 4, 4, 8, group_size=8, prompt=(900, 1100), completion=(2, 20), zero_variance_fraction=0
    )
    plan = plan_step(sequences, [range(4)], PlanOptions(4, **DEFAULT_PLAN_OPTIONS))
    assert {
        len({sequences[index].prompt_hashes for index in indices})
        for rank_indices in plan.micro_batches
        for indices in rank_indices
    } == {1}


def test_empty_sequences_do_not_split_groups():
    sequences = make_sequence_summaries(
        random.Random(0), 1, 6, 8, group_size=8, zero_variance_fraction=0, empty_fraction=0.1
    )
    calls = [
        indices for (indices,) in plan_step(sequences, [range(6)], PlanOptions(1, **DEFAULT_PLAN_OPTIONS)).micro_batches
    ]
    assert any(not sequence.length for sequence in sequences)
    assert set(
        Counter(
            prompt
            for indices in calls
            for prompt in {sequences[index].prompt_hashes for index in indices if sequences[index].length}
        ).values()
    ) == {1}


def test_prompts_with_common_prefix_share_micro_batch():
    rng = np.random.default_rng(0)
    common_prefix, group_prefixes = rng.integers(100, size=40), rng.integers(100, size=(3, 200))
    prompts = [np.r_[common_prefix, group_prefixes[index % 3], rng.integers(100, size=9)] for index in range(12)]
    local_sequences = [
        Rollout(prompt, np.arange(5), np.arange(5), None, np.ones(1), None, {}, {}, {}) for prompt in prompts
    ]
    sequences = [
        SequenceSummary.from_rollout(sequence, 0, index // 4) for index, sequence in enumerate(local_sequences)
    ]
    plan = plan_step(sequences, [range(3)], PlanOptions(1, **DEFAULT_PLAN_OPTIONS))
    assert [len({index % 3 for index in indices}) for (indices,) in plan.micro_batches] == [1, 1, 1]


@pytest.mark.parametrize(("micro_batches", "length", "is_skipped"), [(1, 10, False), (1, 100, True), (2, 10, True)])
def test_zero_variance_groups_get_separate_forward_only_when_cheaper(micro_batches, length, is_skipped):
    micro_batch_size = 8 // micro_batches
    sequences = [
        SequenceSummary(0, index // micro_batch_size, False, False, (index % 2,), 5, length, length, index % 2)
        for index in range(8)
    ]
    plan = plan_step(sequences, [range(micro_batches)], PlanOptions(1, **DEFAULT_PLAN_OPTIONS))
    assert plan.skipped == ({0, 2, 4, 6} if is_skipped else set()) and len(plan.no_grad_forwards) == is_skipped
