"""Dynamic sampling (DAPO, arXiv 2503.14476): replace zero-variance groups by groups of further prompts."""

from collections.abc import Sequence

import numpy as np

from ..distributed import DataParallelGroup


def select_groups(has_variance: Sequence[np.ndarray]) -> np.ndarray:
    """Choose the groups to train on.

    Args:
        has_variance: For each sampling round, a `(groups,)` mask of the groups whose rewards differ.

    Returns:
        `(groups,)` indices into the groups of all rounds. A group of the first round keeps its position, unless it has
        zero variance and a later group with variance is left to replace it.
    """
    selected = np.arange(len(has_variance[0]))
    positions = np.flatnonzero(~has_variance[0])
    replacements = np.flatnonzero(np.concatenate(has_variance))[has_variance[0].sum() :][: len(positions)]
    selected[positions[: len(replacements)]] = replacements
    return selected


def exchange_sequences[T](sequences: Sequence[T], indices: np.ndarray, group: DataParallelGroup) -> list[T]:
    """Send each selected sequence to the rank that trains on it. This is a collective.

    Args:
        sequences: This rank's sequences of all rounds, in order.
        indices: For each sequence of the final batch of all ranks, its index among those of all rounds and ranks.
        group: The data-parallel group.

    Returns:
        This rank's slice of the final batch.
    """
    local_count = len(indices) // group.size
    outgoing: list[dict[int, T]] = [{} for _ in range(group.size)]
    for position, index in enumerate(indices.tolist()):
        round_index, source_rank, offset = np.unravel_index(index, (len(sequences), group.size, local_count))
        if source_rank == group.rank:
            outgoing[position // local_count][position] = sequences[round_index * local_count + offset]
    received = {position: sequence for part in group.all_to_all(outgoing) for position, sequence in part.items()}
    return [received[position] for position in sorted(received)]
