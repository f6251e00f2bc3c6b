"""Compute a report's figures once, for both the HTML page and the JSON summary."""

from typing import NamedTuple

from .entropy_attribution import EntropyAttribution, attribute_entropy
from .groups import RunGroup, group_runs
from .headline import Findings, summarize_findings
from .held_out import ComparisonsByMetric, ResultsByMetric, build_eval_result, compare_with_baseline, list_eval_metrics
from .reward_fit import RewardFit, fit_reward
from .runs import Run
from .verdict import Verdict, classify_run


class Analysis(NamedTuple):
    answer: Findings
    groups: list[RunGroup]
    verdicts: dict[Run, Verdict]
    results: ResultsByMetric
    comparisons: ComparisonsByMetric
    attributions: dict[RunGroup, EntropyAttribution | None]
    fits: dict[Run, RewardFit | str]  # a string is the reason why the run has no fit


def analyze_runs(runs: list[Run]) -> Analysis:
    groups = group_runs(runs)
    verdicts = {run: classify_run(run) for run in runs}
    metrics = list_eval_metrics([run for group in groups for run in group.included_runs])
    results = {
        metric: {group: result for group in groups if (result := build_eval_result(group.included_runs, metric))}
        for metric in metrics
    }
    comparisons = {metric: compare_with_baseline(list(results[metric]), metric) for metric in metrics}
    answer = summarize_findings(groups, verdicts, results, comparisons)
    attributions = {group: attribute_entropy(group.included_runs) for group in groups}
    fits = {run: fit_reward(run) for run in runs}
    return Analysis(answer, groups, verdicts, results, comparisons, attributions, fits)
