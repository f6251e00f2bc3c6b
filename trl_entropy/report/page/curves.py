"""Bin the series of a group's seeds into one smoothed curve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runs import Series

# A bin is at most this fraction of the steps before it, so that a collapse early in a long run stays visible.
_MAX_RELATIVE_BIN_WIDTH = 0.5
# As a fraction of the run. Narrower bins would fall within one pixel and draw their noise as a spike.
_MIN_BIN_WIDTH = 1 / 500


class Curve(NamedTuple):
    """The mean, minimum and maximum over seeds at each `x`."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_step_bins(last_step: int, point_count: int) -> np.ndarray:
    """Return the first step of each bin. The bins widen until about `point_count` of them would span `last_step`."""
    max_width, min_width = -(-last_step // point_count), max(1, int(last_step * _MIN_BIN_WIDTH))
    starts = [0]
    while starts[-1] < last_step:
        starts.append(starts[-1] + max(min_width, min(max_width, int(starts[-1] * _MAX_RELATIVE_BIN_WIDTH))))
    return np.array(starts)


def aggregate_seeds(seeds: Sequence[Series], bins: np.ndarray | None = None) -> Curve:
    """Average each of `seeds` within `bins` (by default one for each step), then aggregate those that have a value."""
    if bins is None:
        bins = np.unique(np.concatenate([series.steps for series in seeds]))
    means = np.full((2, len(seeds), len(bins)), np.nan)  # of the steps, and of the values
    for seed_index, series in enumerate(seeds):
        bin_indices = np.searchsorted(bins, series.steps, side="right") - 1
        counts = np.bincount(bin_indices, minlength=len(bins))
        for column, out in zip(series, means[:, seed_index], strict=True):
            np.divide(np.bincount(bin_indices, column, len(bins)), counts, out=out, where=counts > 0)
    means = means[:, :, np.isfinite(means[1]).any(axis=0)]
    steps, values = means[0], means[1]
    return Curve(np.nanmean(steps, 0), np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))
