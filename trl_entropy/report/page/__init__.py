"""Render the HTML page. The templates escape all text, and only the charts' own markup is inserted unescaped."""

import html
import re
from bisect import bisect_right
from collections import defaultdict

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from .. import entropy_attribution, formatting, headline, held_out, reward_fit
from ..analysis import Analysis
from ..groups import RunGroup
from ..intervals import CONFIDENCE
from ..runs import Run, Sample
from ..verdict import Verdict
from . import charts

SAMPLES_PER_PERIOD = 4
# Lower edges, in nats, of the token color bins in page.css. They are fixed, so that colors are comparable across runs.
TOKEN_COLOR_EDGES = (0.0, 0.1, 0.5, 1.0, 2.0, 3.0, 5.0)
# The numbers of group colors and dash patterns in page.css. Further groups reuse the colors with the next pattern.
COLOR_COUNT = 8
DASH_PATTERN_COUNT = 3
# With more groups than this, the page uses its compact layout.
MAX_EXPANDED_GROUPS = 4
_WHITESPACE_SYMBOLS = str.maketrans({" ": "\N{OPEN BOX}", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def _render_code_spans(text: str) -> Markup:
    parts = re.split(r"`([^`]+)`", text)  # the parts at odd indices were in backticks
    return Markup().join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))


def _render_tokens(sample: Sample) -> Markup:
    """Render each token of `sample` as a colored span. A macro is too slow for the 40,000 tokens of twenty runs."""
    spans = []
    for text, entropy in sample.tokens:
        css_class = "no-entropy" if entropy is None else f"s{bisect_right(TOKEN_COLOR_EDGES[1:], entropy)}"
        title = "no entropy logged" if entropy is None else f"{entropy:.3f} nats"
        spans.append(f'<span class="{css_class}" title="{title}">{html.escape(text)}</span>')
    return Markup("".join(spans))


def _select_early_and_late_samples(run: Run) -> list[list[Sample]]:
    """Return the first and the last samples of `run`, which must have some, as disjoint lists."""
    samples = sorted(run.samples, key=lambda sample: sample.step)
    middle_step = (samples[0].step + samples[-1].step) / 2
    early = [sample for sample in samples if sample.step <= middle_step][:SAMPLES_PER_PERIOD]
    late = [sample for sample in samples if sample.step > middle_step][-SAMPLES_PER_PERIOD:]
    return [early, late] if late else [early]


def _partition_by_verdict(group: RunGroup, verdicts: dict[Run, Verdict]) -> list[list[Run]]:
    """Partition the runs of `group` by verdict kind, the most common kind first."""
    runs_by_kind = defaultdict(list)
    for run in group.runs:
        runs_by_kind[verdicts[run].kind].append(run)
    return sorted(runs_by_kind.values(), key=len, reverse=True)


def _compute_interval_scale(comparisons: list[held_out.Comparison]) -> float:
    """Return the largest magnitude of any difference or bound in `comparisons`, or 1 if that is 0."""
    differences = [difference for comparison in comparisons for difference in comparison.differences.values()]
    return max((abs(bound or 0) for item in differences for bound in (item.value, item.low, item.high)), default=0) or 1


def render_page(analysis: Analysis) -> str:
    loader = PackageLoader(__package__, ".")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {
        "to_array": np.array,
        "format_number": formatting.format_number,
        "format_interval": formatting.format_interval,
        "format_count": formatting.format_count,
        "format_list": formatting.format_list,
        "format_integer": "{:,}".format,
        "format_percent": "{:.0%}".format,
        "render_code_spans": _render_code_spans,
        "render_tokens": _render_tokens,
        "show_whitespace": lambda text: text.translate(_WHITESPACE_SYMBOLS),
    }
    styles = {
        group: f"g{index} c{index % COLOR_COUNT} d{index // COLOR_COUNT % DASH_PATTERN_COUNT}"
        for index, group in enumerate(analysis.groups)
    }
    jinja.globals |= analysis._asdict() | {
        "runs": list(analysis.verdicts),
        "styles": styles,
        "logged_metrics": {name for run in analysis.verdicts for name in run.train_metrics},
        "reward_functions": sorted({name for run in analysis.verdicts for name in run.list_reward_functions()}),
        "charts": charts,
        "confidence": CONFIDENCE,
        "token_color_edges": TOKEN_COLOR_EDGES,
        "max_expanded_groups": MAX_EXPANDED_GROUPS,
        "style_single_run": lambda run, style: {RunGroup(run.name, [run]): style},
        "partition_by_verdict": _partition_by_verdict,
        "select_early_and_late_samples": _select_early_and_late_samples,
        "compute_interval_scale": _compute_interval_scale,
        "describe_conclusion": headline.describe_conclusion,
        "is_formatting_token": entropy_attribution.is_formatting_token,
        "compute_position_profiles": entropy_attribution.compute_position_profiles,
        "find_largest_common_k": held_out.find_largest_common_k,
        "sort_by_gain": held_out.sort_by_gain,
        "collect_fit_points": reward_fit.collect_fit_points,
    }
    return jinja.get_template("page.html").render()
