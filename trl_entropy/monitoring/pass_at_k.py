"""pass@k for arbitrary rewards: the expected maximum of k samples. Imports no torch."""

import numpy as np
from numpy.typing import ArrayLike


def get_k_values(sample_count: int) -> list[int]:
    """Return the powers of two up to `sample_count`, and `sample_count` itself."""
    return sorted({*(2**power for power in range(sample_count.bit_length())), sample_count})


def _compute_rank_weights(sample_count: int, k: int) -> np.ndarray:
    """Return the probability that the i-th lowest sample is the best of `k`: `C(i - 1, k - 1) / C(sample_count, k)`."""
    ranks = np.arange(sample_count, 0, -1)
    # P(all k are among the lowest i - 1) as a cumulative product, because the binomial coefficients overflow.
    all_lower = np.cumprod(np.maximum(ranks - k, 0) / ranks)
    return -np.diff(all_lower, prepend=1.0)[::-1]


def compute_best_of_k(rewards: ArrayLike, k: int) -> np.ndarray:
    """Compute each prompt's unbiased estimate of the best reward of `k` samples. For binary rewards this is pass@k.

    Args:
        rewards: Shape (prompts, samples). None and NaN mark missing samples.
        k: The number of samples. A prompt with fewer gets its maximum reward.

    Returns:
        Shape (prompts,), with NaN for a prompt without samples.
    """
    ordered = np.sort(np.asarray(rewards, dtype=float), axis=1)  # NaN sorts last
    counts = (~np.isnan(ordered)).sum(axis=1)
    best = np.full(len(ordered), np.nan)
    for count in set(counts.tolist()) - {0}:
        draws = min(k, count)
        rows = counts == count
        # The lowest k - 1 samples have weight 0. Exclude them, because 0 * -inf is NaN.
        best[rows] = ordered[rows, draws - 1 : count] @ _compute_rank_weights(count, draws)[draws - 1 :]
    return best


def compute_pass_at_k(rewards: ArrayLike) -> dict[int, float]:
    """Average `compute_best_of_k` over the prompts that have a reward.

    Args:
        rewards: Shape (prompts, samples). None and NaN mark missing samples.

    Returns:
        The mean for each k of `get_k_values(samples)`. Empty if no prompt has a reward.
    """
    table = np.asarray(rewards, dtype=float)
    if np.isnan(table).all():
        return {}
    table = table[~np.isnan(table).all(axis=1)]
    return {k: float(compute_best_of_k(table, k).mean()) for k in get_k_values(table.shape[1])}
