"""Collect pass@k on held-out prompts, its change during training, and its differences between groups of runs."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..monitoring.pass_at_k import compute_best_of_k
from .formatting import format_code, format_number
from .groups import RunGroup, select_baseline
from .intervals import Difference, estimate_difference
from .runs import TOTAL_REWARD, Evaluation, Run, Series

# A result is unsolved if it is this far below the best reward, as a fraction of the range of observed rewards.
UNSOLVED_MARGIN = 0.2


class EvalMetric(NamedTuple):
    """One evaluation dataset, scored by the total reward or by one reward function."""

    dataset: str
    reward_function: str = TOTAL_REWARD

    def get_evaluations(self, run: Run) -> list[Evaluation]:
        evaluations = run.evaluations.get(self.dataset, [])
        return [evaluation for evaluation in evaluations if evaluation.get_pass_at_k(self.reward_function)]

    def get_history(self, run: Run, k: int) -> Series:
        """Return pass@`k` at each evaluation of `run`."""
        by_step = {item.step: item.get_pass_at_k(self.reward_function) for item in self.get_evaluations(run)}
        steps = [step for step, scores in by_step.items() if k in scores]
        return Series(np.array(steps, dtype=int), np.array([by_step[step][k] for step in steps]))

    def format_name(self, include_dataset: bool = True) -> str:
        if not self.reward_function:
            return format_code(self.dataset) if include_dataset else "the total reward"
        return format_code(self.reward_function) + (f" on {format_code(self.dataset)}" if include_dataset else "")


class HeldOutResult(NamedTuple):
    """The first and the last evaluation of each of `runs`. `first` is empty unless every run has two evaluations."""

    metric: EvalMetric
    runs: list[Run]
    first: list[Evaluation]
    last: list[Evaluation]
    # k -> pass@k, averaged over the runs.
    initial_pass_at_k: dict[int, float]
    final_pass_at_k: dict[int, float]

    @property
    def is_recent(self) -> bool:
        """Whether a run was evaluated in its second half. An earlier evaluation does not represent the final model."""
        return any(2 * last.step > run.last_step for run, last in zip(self.runs, self.last, strict=True))

    def get_final_scores(self, k: int) -> list[float]:
        """Return the last pass@`k` of each run."""
        return [evaluation.get_pass_at_k(self.metric.reward_function)[k] for evaluation in self.last]

    def compute_change(self, k: int) -> Difference | None:
        """Return the last pass@`k` minus the first, or None without per-prompt rewards in both evaluations."""
        scores = _score_common_prompts(self.last + self.first, self.metric, k) if k in self.initial_pass_at_k else None
        return None if scores is None else estimate_difference(*np.split(scores, 2))

    def count_changed_prompts(self) -> list[float] | None:
        """Count the prompts whose best reward rose, those where it fell, and all prompts, averaged over the runs."""
        counts = []
        for first, last in zip(self.first, self.last, strict=False):
            k = max(self.initial_pass_at_k.keys() & self.final_pass_at_k.keys())
            if (scores := _score_common_prompts([first, last], self.metric, k)) is not None:
                change = (scores[1] - scores[0]).round(9)
                counts.append(((change > 0).sum(), (change < 0).sum(), len(change)))
        return np.mean(counts, axis=0).tolist() if counts else None

    def describe_change(self) -> str:
        """Return a clause that states the initial and final pass@1, and the same for the largest k."""
        clauses = []
        for k in sorted({1, max(self.final_pass_at_k)}):
            verb = f"went from {format_number(self.initial_pass_at_k[k])} to" if k in self.initial_pass_at_k else "is"
            clauses.append(f"pass@{k} {verb} {format_number(self.final_pass_at_k[k])}")
        suffix = f", since step {self.first[0].step:,}" if self.first and self.first[0].step else ""
        return ", and ".join(clauses) + suffix


class Comparison(NamedTuple):
    """`group` minus `baseline`, at pass@1 and at the largest k that both have."""

    group: RunGroup
    baseline: RunGroup
    metric: EvalMetric
    differences: dict[int, Difference]
    step: int | None = None  # set if a run is unfinished; all runs are then compared at this step
    skip_reason: str = ""  # why `differences` is empty


ResultsByMetric = dict[EvalMetric, dict[RunGroup, HeldOutResult]]
ComparisonsByMetric = dict[EvalMetric, list[Comparison]]


def list_eval_metrics(runs: Sequence[Run]) -> list[EvalMetric]:
    """List the total reward of each evaluation dataset in `runs`, each followed by its reward functions."""
    functions: dict[str, dict[str, None]] = {}  # the inner dicts are ordered sets
    for run in runs:
        for dataset, evaluations in run.evaluations.items():
            keys = (key for evaluation in evaluations[-1:] for key in evaluation.metrics)
            names = [key[len("rewards/") : -len("/pass@1")] for key in keys if key.endswith("/pass@1")]
            functions.setdefault(dataset, {}).update(dict.fromkeys([TOTAL_REWARD, *names]))
    metrics = [EvalMetric(dataset, name) for dataset, names in functions.items() for name in names]
    return [metric for metric in metrics if any(map(metric.get_evaluations, runs))]


def build_eval_result(runs: Sequence[Run], metric: EvalMetric, step: int | None = None) -> HeldOutResult | None:
    """Collect the evaluations of `runs` on `metric` up to `step`, or return None if there are none.

    `step` defaults to each run's end or, if a run is unfinished, to the latest step at which all were evaluated.
    """
    if not (runs := list(filter(metric.get_evaluations, runs))):
        return None
    if step is None and any(run.is_unfinished for run in runs):
        step = _find_latest_common_step(runs, metric)
    histories = [[item for item in metric.get_evaluations(run) if step is None or item.step <= step] for run in runs]
    first = [history[0] for history in histories] if min(map(len, histories)) > 1 else []
    last = [history[-1] for history in histories]
    return HeldOutResult(metric, runs, first, last, _average_pass_at_k(first, metric), _average_pass_at_k(last, metric))


def find_unimproved_rewards(results: Sequence[HeldOutResult]) -> list[HeldOutResult]:
    """Return the `results` of unsolved reward functions that did not change, on a dataset where another one rose.

    All `results` must be of the same runs. A format reward alone can raise the total without improving accuracy.
    """
    function_results = [result for result in results if result.metric.reward_function]
    signs = [(result, change.sign) for result in function_results if (change := result.compute_change(1))]
    improved_datasets = {result.metric.dataset for result, sign in signs if sign > 0}
    unimproved = []
    for result, sign in signs:
        tables = [evaluation.rewards[result.metric.reward_function] for evaluation in result.first + result.last]
        rewards = np.concatenate(tables, axis=None)
        lowest, best = np.nanmin(rewards), np.nanmax(rewards)
        is_unsolved = result.final_pass_at_k[1] < best - UNSOLVED_MARGIN * (best - lowest)
        if result.metric.dataset in improved_datasets and not sign and is_unsolved:
            unimproved.append(result)
    return unimproved


def find_largest_common_k(results: Iterable[HeldOutResult]) -> int:
    """Return the largest k that all `results` have, ignoring those that have only pass@1."""
    k_sets = [set(result.final_pass_at_k) for result in results if len(result.final_pass_at_k) > 1]
    return max(set.intersection(*k_sets)) if k_sets else 1


def compare_with_baseline(groups: list[RunGroup], metric: EvalMetric) -> list[Comparison]:
    """Compare each of `groups`, which must all have results on `metric`, with the baseline among them."""
    baseline = select_baseline(groups)
    return [compare_groups(group, baseline, metric) for group in groups if group is not baseline]


def sort_by_gain(comparisons: list[Comparison]) -> list[Comparison]:
    """Return the `comparisons` that were not skipped, by descending difference in pass@1."""
    return sorted((item for item in comparisons if item.differences), key=lambda item: -item.differences[1].value)


def compare_groups(group: RunGroup, baseline: RunGroup, metric: EvalMetric) -> Comparison:
    def skip_comparison(reason: str) -> Comparison:
        return Comparison(group, baseline, metric, {}, skip_reason=reason)

    runs = list(filter(metric.get_evaluations, group.included_runs + baseline.included_runs))
    step = None
    if any(run.is_unfinished for run in runs) and not (step := _find_latest_common_step(runs, metric)):
        return skip_comparison("they have no evaluation at the same training step yet")
    if not metric.reward_function and _has_different_rewards(group.runs[0], baseline.runs[0]):
        return skip_comparison("their total rewards are made of different functions or weights")
    result, baseline_result = (build_eval_result(side.included_runs, metric, step) for side in (group, baseline))
    assert result and baseline_result
    if step is None and not (result.is_recent and baseline_result.is_recent):
        return skip_comparison("one was not evaluated in the second half of its training")
    differences = {}
    for k in sorted({1, max(result.final_pass_at_k.keys() & baseline_result.final_pass_at_k.keys())}):
        if (difference := _subtract_results(result, baseline_result, k)) is None:
            return skip_comparison("they were evaluated on different prompts")
        differences[k] = difference
    return Comparison(group, baseline, metric, differences, step)


def _subtract_results(result: HeldOutResult, baseline: HeldOutResult, k: int) -> Difference | None:
    """Return the final pass@`k` of `result` minus that of `baseline`, or None if they used different prompts."""
    evaluations = result.last + baseline.last
    if (scores := _score_common_prompts(evaluations, result.metric, k)) is not None:
        return estimate_difference(*np.split(scores, [len(result.last)]))
    # Without paired prompts, each run's mean is treated as the score of a single prompt.
    unpaired = estimate_difference(*(np.array(side.get_final_scores(k))[:, None] for side in (result, baseline)))
    if any(result.metric.reward_function not in evaluation.rewards for evaluation in evaluations):
        return unpaired
    # If each seed drew its own held-out prompts, the variance over seeds includes the variance over prompts.
    if all(_score_common_prompts(side.last, result.metric, k) is None for side in (result, baseline)):
        return unpaired._replace(covers_prompts=True)
    return None


def _has_different_rewards(run: Run, other: Run) -> bool:
    if run.config is None or other.config is None:
        return False
    return any(run.config.get(name) != other.config.get(name) for name in ("reward_funcs", "reward_weights"))


def _find_latest_common_step(runs: Sequence[Run], metric: EvalMetric) -> int | None:
    step_sets = ({evaluation.step for evaluation in metric.get_evaluations(run)} for run in runs)
    return max(set.intersection(*step_sets), default=None)


def _average_pass_at_k(evaluations: list[Evaluation], metric: EvalMetric) -> dict[int, float]:
    scores = [evaluation.get_pass_at_k(metric.reward_function) for evaluation in evaluations]
    k_values = sorted(set.intersection(*map(set, scores))) if scores else []
    return {k: fmean(by_k[k] for by_k in scores) for k in k_values}


def _score_common_prompts(evaluations: list[Evaluation], metric: EvalMetric, k: int) -> np.ndarray | None:
    """Return pass@`k` with shape (evaluations, prompts), for the prompts that have a reward in all `evaluations`.

    Return None if per-prompt rewards are missing, or if at most half of the smallest evaluation's prompts are common.
    """
    scores = []
    for evaluation in evaluations:
        if (rewards := evaluation.rewards.get(metric.reward_function)) is None:
            return None
        pairs = zip(evaluation.prompts, compute_best_of_k(rewards, k).tolist(), strict=True)
        scores.append({prompt: score for prompt, score in pairs if score == score})  # excludes NaN
    common_prompts = sorted(set.intersection(*map(set, scores)))
    if 2 * len(common_prompts) <= min(map(len, scores)):
        return None
    return np.array([[by_prompt[prompt] for prompt in common_prompts] for by_prompt in scores])
