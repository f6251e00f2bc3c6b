"""Partitioning sequences into forwards, and balancing the forwards that the ranks run concurrently."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

# Balancing stops when the largest cost is within this fraction of the mean, or no swap reduces it by the second.
_BALANCE_TOLERANCE = 0.01
_MIN_RELATIVE_GAIN = 0.002
# The costliest partition tries swaps with this many of the cheapest, which keeps planning fast on many ranks.
_MAX_SWAP_PARTNERS = 3


class SequenceCost(NamedTuple):
    """The compute cost of one sequence. Sequences of one partition with the same `prompt_key` share the prompt cost."""

    sequence_index: int
    prompt_key: Hashable
    prompt_cost: float
    completion_cost: float


type Partition = list[SequenceCost]  # the sequences of one forward


def compute_cost(partition: Partition) -> float:
    return sum(x.completion_cost for x in partition) + sum({x.prompt_key: x.prompt_cost for x in partition}.values())


def partition_sequences(sequences: Sequence[SequenceCost], capacities: Sequence[int]) -> list[Partition]:
    """Fill partitions of `capacities` sequences in order. While slots are left over, avoid splitting a group."""
    partitions: list[Partition] = [[] for _ in capacities]
    surplus = sum(capacities) - len(sequences)
    current = 0
    for _, same_prompt in groupby(sequences, lambda sequence: sequence.prompt_key):
        group = list(same_prompt)
        free_slots = capacities[current] - len(partitions[current])
        if partitions[current] and free_slots <= surplus and free_slots < (len(group) - 1) % capacities[current] + 1:
            surplus -= free_slots
            current += 1
        for sequence in group:
            while len(partitions[current]) == capacities[current]:
                current += 1
            partitions[current].append(sequence)
    return partitions


def balance_partitions(partitions: Sequence[Partition], capacities: Sequence[int]) -> list[Partition]:
    """Move and swap sequences between copies of `partitions` for as long as that reduces the largest cost."""
    partitions = [list(partition) for partition in partitions]
    costs = [compute_cost(partition) for partition in partitions]
    while max(costs) > (1 + _BALANCE_TOLERANCE) * sum(costs) / len(costs):
        *others, heavy = sorted((i for i, capacity in enumerate(capacities) if capacity), key=costs.__getitem__)
        for light in others[:_MAX_SWAP_PARTNERS]:
            if _swap_best_pair(partitions[heavy], partitions[light], len(partitions[light]) < capacities[light]):
                costs[heavy], costs[light] = compute_cost(partitions[heavy]), compute_cost(partitions[light])
                break
        else:
            break
    return partitions


def _swap_best_pair(heavy: Partition, light: Partition, has_free_slot: bool) -> bool:
    """Apply the best swap between `heavy` and `light` in place, or the best move. Return whether any was a gain."""
    saved_by_heavy, added_to_light = _compute_move_costs(heavy, light)
    saved_by_light, added_to_heavy = _compute_move_costs(light, heavy)
    # Entry (i, j) swaps `heavy[i]` and `light[j]`. If they have the same prompt, it stays in both partitions.
    same_prompt = np.array([[a.prompt_cost * (a.prompt_key == b.prompt_key) for b in light] for a in heavy])
    alone_in_heavy = (saved_by_heavy > [x.completion_cost for x in heavy])[:, None]
    alone_in_light = saved_by_light > [x.completion_cost for x in light]
    heavy_cost, light_cost = compute_cost(heavy), compute_cost(light)
    max_costs = np.maximum(
        heavy_cost - saved_by_heavy[:, None] + added_to_heavy + same_prompt * alone_in_heavy,
        light_cost + added_to_light[:, None] - saved_by_light + same_prompt * alone_in_light,
    )
    if has_free_slot:  # one more column, which only moves `heavy[i]`
        max_costs = np.column_stack([max_costs, np.maximum(heavy_cost - saved_by_heavy, light_cost + added_to_light)])
    i, j = divmod(int(max_costs.argmin()), max_costs.shape[1])
    if max_costs[i, j] > (1 - _MIN_RELATIVE_GAIN) * heavy_cost:
        return False
    if j < len(light):
        heavy.append(light.pop(j))
    light.append(heavy.pop(i))
    return True


def _compute_move_costs(source: Partition, target: Partition) -> tuple[np.ndarray, np.ndarray]:
    """Return the cost that moving each sequence of `source` saves there, and the cost that it adds to `target`."""
    source_counts = Counter(x.prompt_key for x in source)
    target_keys = {x.prompt_key for x in target}
    saved = [x.completion_cost + x.prompt_cost * (source_counts[x.prompt_key] == 1) for x in source]
    added = [x.completion_cost + x.prompt_cost * (x.prompt_key not in target_keys) for x in source]
    return np.array(saved), np.array(added)
