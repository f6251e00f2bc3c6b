"""Chart geometry, and the attribution of entropy to tokens and positions."""

import re

import numpy as np
import pytest

from trl_entropy.report.entropy_attribution import attribute_entropy, compute_position_profiles, is_formatting_token
from trl_entropy.report.groups import group_runs
from trl_entropy.report.page import charts
from trl_entropy.report.page.curves import aggregate_seeds, compute_step_bins
from trl_entropy.report.page.svg import build_linear_axis, build_log_axis
from trl_entropy.report.runs import Run, Sample, Series, TokenTotals

from .logs import COLLAPSE, STEADY, make_run


def parse_paths(svg, kind):
    """Return the points of each path of CSS class `kind`, from (0, 0) at the bottom left to (1, 1) at the top right."""
    paths = re.findall(rf'<path class="{kind} [^"]*" d="([^"]*)"', svg)
    return [abs(np.array(re.findall(r"\d+", path), dtype=int).reshape(-1, 2) / 1000 - (0, 1)) for path in paths]


def make_styles(runs):
    return {group: f"g{index}" for index, group in enumerate(group_runs(runs))}


def test_curve_has_mean_and_range_of_seeds_with_values():
    seeds = [
        Series(np.arange(1, 7), np.array([1.0, 3, 5, 7, 9, 11])),
        Series(np.arange(1, 5), np.array([0.0, 0, 8, 8])),
    ]
    np.testing.assert_equal(
        aggregate_seeds(seeds, np.array([1, 3, 5])), [[1.5, 3.5, 5.5], [1, 7, 10], [0, 6, 10], [2, 8, 10]]
    )


def test_short_run_is_not_smoothed():
    assert compute_step_bins(50, 50).tolist() == list(range(51))


def test_smoothing_of_noisy_runs_preserves_early_collapse():
    rng = np.random.default_rng(0)
    level = np.where(np.arange(3000) < 8, 2.0, 0.5)
    runs = [make_run(level * rng.lognormal(0, 0.3, 3000), config={"beta": n}, name=str(n)) for n in range(7)]
    lines = parse_paths(charts.plot_entropy(make_styles(runs)), "line")
    assert len(lines) == 7
    for line in lines:
        assert len(line) < 70
        assert np.abs(np.diff(line[-45:, 1])).max() < 0.04
        assert line[0, 1] > 2 * line[-1, 1]


def test_seeds_are_plotted_as_one_line_with_band():
    svg = charts.plot_entropy(
        make_styles([make_run(np.full(30, level), seed=seed) for seed, level in enumerate((1.0, 1.0, 4.0))])
    )
    [line], [band] = parse_paths(svg, "line"), parse_paths(svg, "band")
    assert (set(line[:, 1]), set(band[:, 1])) == ({0.5}, {0.25, 1.0})


def test_entropy_uses_log_scale_for_wide_range():
    assert "log scale" in charts.plot_entropy(make_styles([make_run(COLLAPSE)]))
    assert "log scale" not in charts.plot_entropy(make_styles([make_run(STEADY)]))
    assert build_log_axis(0.012, 8.0).normalize([0.01, 0.1, 1]) == pytest.approx([0, 1 / 3, 2 / 3])


@pytest.mark.parametrize("seed", range(5))
def test_linear_axis_spans_data_with_distinct_labels(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        low = rng.normal() * 10.0 ** rng.integers(-6, 7) * rng.integers(2)
        high = low + rng.random() * 10.0 ** rng.integers(-3, 4) * rng.integers(2) * (abs(low) or 1)
        axis = build_linear_axis(low, high)
        assert axis.low <= low <= high <= axis.high
        assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8


def test_merged_histograms_weight_tokens_equally():
    edges, fractions = charts.merge_histograms(Series(np.arange(1, 201), np.tile([[6, 0], [0, 2]], (100, 1))))
    assert edges.tolist() == list(range(0, 201, 2))
    assert fractions.tolist() == [[0.75, 0.25]] * 100


def test_position_profiles_exclude_empty_bins():
    table = np.array([[step, 5 if step == 2 else np.nan] for step in range(1, 21)])
    profiles = compute_position_profiles([Run("run", position_entropy=Series(np.arange(1, 21), table))])
    np.testing.assert_equal(profiles, [[1.5, 5], [19.5, np.nan]])


def test_attribution_detects_move_to_formatting_tokens():
    def make_totals(scale):
        early = [("7", 10, 6.0 * scale), (".", 10, 1.0 * scale)]
        late = [("\n", 10, 5.0), ("<|im_end|>", 10, 3.0), ("7", 10, 1.0)]
        return [
            TokenTotals(1, 4, 10 * scale, early, [8 * scale, 2 * scale]),
            TokenTotals(5, 90, 99.0, [("middle", 1, 99.0)], [99.0]),
            TokenTotals(91, 100, 10.0, late, [1.0, 2.0, 7.0]),
        ]

    attribution = attribute_entropy([Run("a", token_totals=make_totals(1)), Run("b", token_totals=make_totals(3))])
    early, late = attribution.periods
    assert (early[:2], late[:2]) == ((1, 4), (91, 100))
    assert early.tokens[0] == ("7", pytest.approx(0.6), pytest.approx(1.2))
    assert [token.text for token in late.tokens] == ["\n", "<|im_end|>", "7"]
    assert (early.formatting_share, late.formatting_share) == pytest.approx((0.1, 0.8))
    assert [*early.position_shares, *late.position_shares] == pytest.approx([0.8, 0.2, 0.1, 0.2, 0.7])
    assert attribution.moved_to_formatting
    assert not attribute_entropy([Run("a", token_totals=make_totals(1)[:2])]).moved_to_formatting


def test_attribution_falls_back_to_samples_without_token_totals():
    samples = [Sample(1, "", 0, [("a", 3.0), ("secret", None), ("b", 1.0)]), Sample(9, "", 0, [("a", 0.0), ("!", 2.0)])]
    attribution = attribute_entropy([Run("run", samples=samples)])
    assert attribution.from_samples
    assert [[token[:2] for token in period.tokens] for period in attribution.periods] == [
        [("a", 0.75), ("b", 0.25)],
        [("!", 1.0), ("a", 0.0)],
    ]


def test_words_of_any_script_are_not_formatting_tokens():
    assert all(map(is_formatting_token, [" ", "\n\n", "**", "。", "</think>", " <eos>"]))
    assert not any(map(is_formatting_token, [" the", "7", " =", "猫", "\ufffd", ""]))
