"""The report's charts. Each `plot_*` function returns SVG markup, or None if it has no data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from ...monitoring.runlog import ENTROPY_EDGES, POSITION_EDGES
from ..formatting import format_number
from ..groups import RunGroup
from ..held_out import EvalMetric, HeldOutResult, list_eval_metrics
from ..reward_fit import FitPoints, RewardFit
from ..runs import Run, Series
from .curves import Curve, aggregate_seeds, compute_step_bins
from .svg import Axis, Chart, build_linear_axis, build_log_axis

# The approximate number of points on a curve.
SINGLE_RUN_POINTS = 150
MULTI_RUN_POINTS = 50
# More bands than this would overlap, so each is then shown only while its legend entry is hovered.
MAX_BANDS = 4
MAX_DOTS = 60
# Entropy is plotted on a log scale if its curves span this ratio.
LOG_SCALE_RATIO = 20
LOG_SCALE_MIN_NATS = 1e-3
MAX_HEATMAP_COLUMNS = 100
HEATMAP_LEVELS = 12

# The groups to plot, each with its CSS classes.
Styles = Mapping[RunGroup, str]


class Trace(NamedTuple):
    curve: Curve
    style: str


def _list_runs(styles: Styles) -> list[Run]:
    return [run for group in styles for run in group.runs]


def _build_traces(
    styles: Styles, get_series: Callable[[Run], Series], bins: np.ndarray | None = None, line_class: str = ""
) -> list[Trace]:
    """Return a trace for each group in `styles` for which `get_series` has values."""
    curves = {group: aggregate_seeds(list(map(get_series, group.runs)), bins) for group in styles}
    return [Trace(curve, f"{styles[group]} {line_class}".strip()) for group, curve in curves.items() if len(curve.x)]


def _build_training_traces(styles: Styles, metric: str | Callable[[Run], str], line_class: str = "") -> list[Trace]:
    """Return smoothed traces of a training metric. `metric` is its name, or a function that names it for each run."""
    runs = _list_runs(styles)
    point_count = SINGLE_RUN_POINTS if len(runs) == 1 else MULTI_RUN_POINTS
    bins = compute_step_bins(max(run.last_step for run in runs), point_count)
    return _build_traces(
        styles, lambda run: run.get_series(metric(run) if callable(metric) else metric), bins, line_class
    )


def _get_value_range(traces: list[Trace]) -> tuple[float, float]:
    return min(trace.curve.low.min() for trace in traces), max(trace.curve.high.max() for trace in traces)


def _build_reward_axis(traces: list[Trace]) -> Axis:
    """Return an axis that includes zero, unless that would compress `traces` into less than half of it."""
    low, high = _get_value_range(traces)
    return build_linear_axis(0 if 0 < low <= high / 2 or (low == high > 0) else low, high)


def _build_entropy_axis(traces: list[Trace], targets: Sequence[Trace] = ()) -> Axis:
    """Return a linear or log axis. `targets` affect only its upper limit, because a target may fall to 0."""
    low, high = _get_value_range(traces)[0], _get_value_range([*traces, *targets])[1]
    if high > LOG_SCALE_RATIO * max(min(trace.curve.mean.min() for trace in traces), LOG_SCALE_MIN_NATS):
        return build_log_axis(max(low, LOG_SCALE_MIN_NATS), high)
    return build_linear_axis(0, high)


def _create_step_chart(styles: Styles, y_axis: Axis, y_label: str) -> Chart:
    last_step = max(run.last_step for run in _list_runs(styles))
    x_axis = build_linear_axis(0, max(1, last_step), integer_ticks=True, round_limits=False)
    return Chart(x_axis, y_axis, "step", y_label + (", log scale" if y_axis.is_log else ""))


def _render_traces(chart: Chart, traces: list[Trace], show_bands: bool = True) -> Markup:
    hover_class = " on-hover" if len(traces) > MAX_BANDS else ""
    for (x, _, low, high), style in traces if show_bands else ():
        if (low < high).any():
            chart.add_band(x, low, high, style + hover_class)
    for (x, mean, _, _), style in traces:
        chart.add_line(x, mean, style)
    return chart.render_svg()


def plot_pass_at_k_by_step(styles: Styles, metric: EvalMetric, k: int, axis_k_values: tuple[int, ...]) -> Markup | None:
    """Plot pass@`k` over training. The y axis covers all `axis_k_values`, so that their charts are comparable."""
    by_k = {value: _build_traces(styles, partial(metric.get_history, k=value)) for value in axis_k_values}
    if not by_k[k]:
        return None
    y_axis = _build_reward_axis([trace for traces in by_k.values() for trace in traces])
    chart = _create_step_chart(styles, y_axis, "reward")
    if sum(len(trace.curve.x) for trace in by_k[k]) <= MAX_DOTS:
        for (x, mean, _, _), style in by_k[k]:
            tooltips = [f"step {step:,.0f}: {format_number(value)}" for step, value in zip(x, mean, strict=True)]
            chart.add_dots(x, mean, style, tooltips)
    return _render_traces(chart, by_k[k])


def plot_pass_at_k_by_k(styles: Styles, results: Mapping[RunGroup, HeldOutResult]) -> Markup | None:
    traces = []
    for group, result in results.items():
        for scores, line_class in ((result.initial_pass_at_k, "dotted"), (result.final_pass_at_k, "")):
            if len(scores) > 1:
                x, values = np.array(list(scores.items())).T
                traces.append(Trace(Curve(x, values, values, values), f"{styles[group]} {line_class}"))
    if not traces:
        return None
    *smaller, max_k = np.unique(np.concatenate([trace.curve.x for trace in traces])).tolist()
    # `max_k` need not be a power of two, so its label could overlap the preceding one.
    ticks = {k: f"{k:g}" for k in smaller if np.log2(k).is_integer() and k * 1.3 < max_k} | {max_k: f"{max_k:g}"}
    chart = Chart(Axis(1, max_k, ticks, is_log=True), _build_reward_axis(traces), "samples per prompt, k", "reward")
    for (x, mean, _, _), style in traces:
        if "dotted" not in style and len(results) <= 8:
            chart.add_dots(x, mean, style, [f"pass@{k:g}: {format_number(y)}" for k, y in zip(x, mean, strict=True)])
    return _render_traces(chart, traces)


def plot_entropy(styles: Styles) -> Markup | None:
    """Plot mean entropy and its target. A single run also gets a band from the 10th to the 90th percentile."""
    if not (means := _build_training_traces(styles, "entropy")):
        return None
    targets = _build_training_traces(styles, "entropy/target", "dotted")
    is_single_run = len(_list_runs(styles)) == 1
    low, high = (_build_training_traces(styles, f"entropy/p{p}") if is_single_run else [] for p in (10, 90))
    chart = _create_step_chart(styles, _build_entropy_axis(means + high, targets), "nats")
    if low and high and len(low[0].curve.x) == len(high[0].curve.x):
        chart.add_band(low[0].curve.x, low[0].curve.mean, high[0].curve.mean, low[0].style)
    _render_traces(chart, targets, show_bands=False)
    return _render_traces(chart, means)


def plot_reward(styles: Styles) -> Markup | None:
    """Plot training reward. A single run also gets markers for the evaluations on its first dataset."""
    if not (traces := _build_training_traces(styles, "reward")):
        return None
    metrics = list_eval_metrics(runs) if len(runs := _list_runs(styles)) == 1 else []
    held_out = _build_traces(styles, partial(metrics[0].get_history, k=1), line_class="hollow") if metrics else []
    chart = _create_step_chart(styles, _build_reward_axis(traces + held_out), "mean reward")
    for (x, mean, _, _), style in held_out:
        stride = -(-len(x) // MAX_DOTS)
        chart.add_dots(x[::-stride], mean[::-stride], style)
    return _render_traces(chart, traces)


def plot_fraction(styles: Styles, metric: str, y_label: str) -> Markup | None:
    chart = _create_step_chart(styles, build_linear_axis(0, 1, percent=True), y_label)
    return _render_traces(chart, traces) if (traces := _build_training_traces(styles, metric)) else None


def plot_metric(styles: Styles, metric: str | Callable[[Run], str], y_label: str) -> Markup | None:
    """Plot a training `metric` for the groups in which it is not always zero."""
    if not (traces := [trace for trace in _build_training_traces(styles, metric) if any(_get_value_range([trace]))]):
        return None
    low, high = _get_value_range(traces)
    return _render_traces(_create_step_chart(styles, build_linear_axis(min(low, 0), max(high, 0)), y_label), traces)


def plot_control_signal(styles: Styles) -> Markup | None:
    def select_metric(run: Run) -> str:
        return "entropy/control" if "entropy/control" in run.train_metrics and not run.uses_auto else "entropy_coef"

    return plot_metric(styles, select_metric, "signal")


def plot_entropy_by_advantage(styles: Styles) -> Markup | None:
    positive = _build_training_traces(styles, "entropy/positive_advantage")
    if not (traces := positive + _build_training_traces(styles, "entropy/negative_advantage", "dotted")):
        return None
    return _render_traces(_create_step_chart(styles, _build_entropy_axis(traces), "nats"), traces, show_bands=False)


def merge_histograms(histograms: Series) -> tuple[np.ndarray, np.ndarray]:
    """Merge `histograms` into at most `MAX_HEATMAP_COLUMNS`. Return their step edges and token fractions per bin."""
    steps, counts = histograms
    starts = np.linspace(0, len(steps), min(len(steps), MAX_HEATMAP_COLUMNS), endpoint=False).astype(int)
    merged = np.add.reduceat(counts, starts)
    return np.append(steps[starts] - 1, steps[-1]), merged / merged.sum(axis=1, keepdims=True)


def plot_entropy_distribution(run: Run) -> Markup | None:
    if not run.histograms:
        return None
    (edges, fractions), bin_count = merge_histograms(run.histograms), len(ENTROPY_EDGES)
    x_axis = build_linear_axis(0, edges[-1], integer_ticks=True, round_limits=False)
    y_axis = Axis(0, bin_count, {index: f"{ENTROPY_EDGES[index]:g}" for index in range(0, bin_count, 3)})
    chart = Chart(x_axis, y_axis, "step", "token entropy, nats")
    chart.add_heatmap(edges, np.arange(bin_count + 1), np.rint(HEATMAP_LEVELS * np.sqrt(fractions)), HEATMAP_LEVELS)
    return chart.render_svg()


def plot_by_position(periods: list[np.ndarray], style: str, y_label: str, percent: bool = False) -> Markup | None:
    """Plot one value for each position bin. The last of `periods` is drawn in `style`, and an earlier one in gray."""
    nonempty_bins = [np.flatnonzero(np.isfinite(values)) for values in periods]
    if not any(map(len, nonempty_bins)):
        return None
    last_bin = max(bins.max(initial=0) for bins in nonempty_bins)
    ticks = {float(index): f"{POSITION_EDGES[index]:,}" for index in range(0, last_bin + 1, 1 + last_bin // 6)}
    y_axis = build_linear_axis(0, np.nanmax(np.concatenate(periods)), percent=percent)
    chart = Chart(Axis(-0.3, last_bin + 0.3, ticks), y_axis, "position in the completion, tokens", y_label)
    for values, bins, period_style in zip(periods, nonempty_bins, ("early", style)[-len(periods) :], strict=True):
        chart.add_line(bins, values[bins], period_style)
        chart.add_dots(bins, values[bins], period_style)
    return chart.render_svg()


def plot_reward_against_entropy(points: FitPoints, fit: RewardFit | str, style: str) -> Markup | None:
    if not len(points.reward):
        return None
    rewards = [*points.reward, *([fit.ceiling] if isinstance(fit, RewardFit) else [])]
    x_axis, y_axis = build_linear_axis(0, points.entropy.max()), build_linear_axis(min(rewards), max(rewards))
    chart = Chart(x_axis, y_axis, "entropy, nats", "reward")
    chart.add_scatter(points.entropy, points.reward, style)
    if isinstance(fit, RewardFit):
        grid = np.linspace(0, points.entropy.max(), 60)
        predicted = fit.b - fit.a * np.exp(grid)
        chart.add_line(grid[predicted >= y_axis.low], predicted[predicted >= y_axis.low], "foreground")
        chart.add_line([0, x_axis.high], [fit.ceiling] * 2, "early dotted")
    return chart.render_svg()
