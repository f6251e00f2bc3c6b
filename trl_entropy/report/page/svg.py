"""Render charts as inline SVG that scales with its container, with fixed-size text and colors from the style sheet.

Text and dots are positioned in percent. Paths are drawn in a nested SVG of `_VIEWBOX_SIZE` units on each side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

_VIEWBOX_SIZE = 1000
_MAX_TICK_INTERVALS = 5
_DOT = Markup('<circle class="dot {}" cx="{:.1%}" cy="{:.1%}" r="3">{}</circle>')
_X_TICK = Markup('<text class="x" x="{:.1%}" y="100%" dy="17">{}</text>')
_Y_TICK = Markup(
    '<line class="grid" x2="100%" y1="{0:.1%}" y2="{0:.1%}"/><text class="y" x="-7" y="{0:.1%}">{1}</text>'
)
_CHART = Markup(
    '<svg class="chart">{ticks}<text class="x" x="50%" y="100%" dy="34">{chart.x_label}</text>'
    '<text class="unit" x="-38" y="-14">{chart.y_label}</text>'
    '<svg viewBox="0 0 {size} {size}" preserveAspectRatio="none">{paths}</svg>{dots}</svg>'
)


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def normalize(self, values: ArrayLike) -> np.ndarray:
        """Map `values` to the range from 0 at `low` to 1 at `high`, clipping those outside it."""
        clipped = np.clip(np.asarray(values, dtype=float), self.low, self.high)
        if self.is_log:
            return np.log(clipped / self.low) / math.log(self.high / self.low)
        return (clipped - self.low) / (self.high - self.low)


def build_linear_axis(
    low: float, high: float, integer_ticks: bool = False, percent: bool = False, round_limits: bool = True
) -> Axis:
    """Return an axis from `low` to `high` with round ticks. `round_limits` extends both ends to the next tick."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        high = low + (abs(low) or 1)
    min_spacing = max((high - low) / _MAX_TICK_INTERVALS, 1 if integer_ticks else 0)
    power = 10.0 ** math.floor(math.log10(min_spacing))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_spacing * (1 - 1e-9))
    first, last = round(low / spacing, 6), round(high / spacing, 6)
    if round_limits:
        first, last = math.floor(first), math.ceil(last)
    ticks = [index * spacing for index in range(math.ceil(first), math.floor(last) + 1)]
    labels = {tick: f"{100 * tick:g}%" if percent else f"{tick:,g}".replace("-", "\N{MINUS SIGN}") for tick in ticks}
    return Axis(first * spacing, last * spacing, labels)


def build_log_axis(low: float, high: float) -> Axis:
    """Return an axis with ticks at the powers of ten and, if `high / low` is below 500, at three times each."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 3) if high / low < 500 else (1,))]
    low = max((tick for tick in ticks if tick <= low), default=low)
    high = min((tick for tick in ticks if tick >= high), default=high)
    return Axis(low, high, {tick: f"{tick:g}" for tick in ticks if low <= tick <= high}, is_log=True)


@dataclass
class Chart:
    """An SVG chart. Each `style` is a list of CSS classes. Paths are drawn in the order added, and dots on top."""

    x_axis: Axis
    y_axis: Axis
    x_label: str = ""
    y_label: str = ""
    _paths: list[Markup] = field(default_factory=list)
    _dots: list[Markup] = field(default_factory=list)

    def _convert_to_viewbox(self, x: ArrayLike, y: ArrayLike) -> list[list[int]]:
        positions = (self.x_axis.normalize(x), 1 - self.y_axis.normalize(y))
        return [np.rint(_VIEWBOX_SIZE * values).astype(int).tolist() for values in positions]

    def _format_points(self, x: ArrayLike, y: ArrayLike) -> list[str]:
        return list(map("{} {}".format, *self._convert_to_viewbox(x, y)))

    def _add_path(self, path_data: str, style: str) -> None:
        self._paths.append(Markup('<path class="{}" d="{}"/>').format(style, path_data))

    def add_line(self, x: ArrayLike, y: ArrayLike, style: str) -> None:
        if len(points := self._format_points(x, y)) == 1:
            self.add_dots(x, y, style)
        elif points:
            self._add_path("M" + " ".join(points), f"line {style}")

    def add_band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: str) -> None:
        if points := self._format_points(x, low) + self._format_points(x, high)[::-1]:
            self._add_path("M" + " ".join(points) + "Z", f"band {style}")

    def add_scatter(self, x: ArrayLike, y: ArrayLike, style: str) -> None:
        """Add many points as one path of zero-length strokes, which are rendered as their round caps."""
        self._add_path("".join(f"M{point}h0" for point in dict.fromkeys(self._format_points(x, y))), f"scatter {style}")

    def add_dots(self, x: ArrayLike, y: ArrayLike, style: str, tooltips: Sequence[str] = ()) -> None:
        positions = zip(self.x_axis.normalize(x).tolist(), self.y_axis.normalize(y).tolist(), strict=True)
        for index, (x_position, y_position) in enumerate(positions):
            tooltip = Markup("<title>{}</title>").format(tooltips[index]) if tooltips else ""
            self._dots.append(_DOT.format(style, x_position, 1 - y_position, tooltip))

    def add_heatmap(self, x_edges: np.ndarray, y_edges: np.ndarray, levels: np.ndarray, max_level: int) -> None:
        """Add integer-valued `levels` of shape (columns, rows). Equal adjacent cells of a row share one rectangle."""
        x, y = self._convert_to_viewbox(x_edges, y_edges)
        path_data = [""] * (max_level + 1)
        for row, values in enumerate(levels.astype(int).T):
            starts = np.flatnonzero(np.diff(values, prepend=-1)).tolist()
            for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
                path_data[values[start]] += f"M{x[start]} {y[row]}H{x[end]}V{y[row + 1]}H{x[start]}"
        cells = Markup('<path class="cells" fill-opacity="{:.2f}" d="{}"/>')
        self._paths += [cells.format(level / max_level, data) for level, data in enumerate(path_data) if level and data]

    def render_svg(self) -> Markup:
        x_axis, y_axis, join = self.x_axis, self.y_axis, Markup().join
        ticks = [_Y_TICK.format(1 - float(y_axis.normalize(tick)), label) for tick, label in y_axis.ticks.items()]
        ticks += [_X_TICK.format(float(x_axis.normalize(tick)), label) for tick, label in x_axis.ticks.items()]
        paths, dots = join(self._paths), join(self._dots)
        return _CHART.format(chart=self, ticks=join(ticks), size=_VIEWBOX_SIZE, paths=paths, dots=dots)
