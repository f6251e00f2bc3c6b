"""The pass@k formula."""

import itertools
import math
import random
from statistics import fmean

import pytest

from trl_entropy.monitoring.pass_at_k import compute_best_of_k, compute_pass_at_k, get_k_values


def enumerate_best_of_k(rewards, k):
    present = [reward for reward in rewards if reward is not None]
    return fmean(map(max, itertools.combinations(present, min(k, len(present))))) if present else math.nan


@pytest.mark.parametrize("seed", range(5))
def test_estimate_equals_mean_maximum_over_all_subsets(seed):
    rng = random.Random(seed)
    table = [[rng.choice([None, -2.5, 0, 1, rng.gauss(0, 9)]) for _ in range(7)] for _ in range(20)] + [[None] * 7]
    for k in range(1, 8):
        assert compute_best_of_k(table, k).tolist() == pytest.approx(
            [enumerate_best_of_k(row, k) for row in table], nan_ok=True
        )
    assert compute_pass_at_k(table) == pytest.approx(
        {k: fmean(enumerate_best_of_k(r, k) for r in table[:-1]) for k in (1, 2, 4, 7)}
    )


def test_binary_rewards_match_closed_form_for_large_samples():
    for k in (1, 64, 1024):
        expected = 1 - math.comb(2048 - 3, k) / math.comb(2048, k)
        assert compute_best_of_k([[1] * 3 + [0] * 2045], k)[0] == pytest.approx(expected, rel=1e-12)


def test_k_values_and_degenerate_rewards():
    assert (get_k_values(1), get_k_values(8), get_k_values(12)) == ([1], [1, 2, 4, 8], [1, 2, 4, 8, 12])
    assert compute_pass_at_k([]) == compute_pass_at_k([[None, None]]) == {}
    assert compute_pass_at_k([[-math.inf, 1]]) == {1: -math.inf, 2: 1}
