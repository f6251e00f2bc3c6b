"""Build the report's opening text: whether training improved the model, and which settings gave the best one."""

from collections import Counter, defaultdict
from typing import NamedTuple

from . import held_out
from .formatting import format_code, format_count, format_interval, format_list, format_number
from .groups import RunGroup
from .held_out import Comparison, ComparisonsByMetric, ResultsByMetric, find_unimproved_rewards
from .intervals import CONFIDENCE, Difference
from .runs import Run
from .verdict import Verdict, VerdictKind

_SINGLE_SEED_CAVEAT = ", but a single seed cannot tell a better setting from chance"


class Findings(NamedTuple):
    headline: str
    details: list[str]


def summarize_findings(
    groups: list[RunGroup], verdicts: dict[Run, Verdict], results: ResultsByMetric, comparisons: ComparisonsByMetric
) -> Findings:
    """Summarize the `comparisons` between groups or, if none has a difference, the runs' `verdicts`."""
    warnings = _describe_abnormal_runs(groups, verdicts)
    if any(map(held_out.sort_by_gain, comparisons.values())):
        headline, details = _summarize_comparisons(comparisons)
        return Findings(headline, [*details, *_describe_unimproved_rewards(groups, results), *warnings])
    if len(verdicts) == 1:
        return Findings(f"This run {_describe_group(groups[0], verdicts)}.", [])
    if len(groups) == 1:
        details = []
        for metric, (result,) in ((metric, by_group.values()) for metric, by_group in results.items()):
            seeds, change = format_count(len(result.runs), "seed"), result.compute_change(1)
            text = f"Over {seeds}, for {metric.format_name()}, {result.describe_change()}."
            details.append(f"{text} The change in pass@1 is {_format_difference(change)}." if change else text)
        return Findings(f"Training {_describe_group(groups[0], verdicts)}.", [*details, *warnings])
    if len(groups) == 2:
        headline = "; ".join(f"{format_code(group.name)} {_describe_group(group, verdicts)}" for group in groups) + "."
    else:
        counts = Counter(verdict.kind for verdict in verdicts.values()).most_common()
        headline = f"Of {len(verdicts)} runs, {format_list([f'{count} {kind.predicate}' for kind, count in counts])}."
    reasons = [_describe_differences(comparison) for comparison in next(iter(comparisons.values()), [])[:3]]
    reasons = reasons or ["Which has the better model is unknown: that needs held-out results on one dataset for each."]
    return Findings(headline, [*reasons, *warnings])


def _summarize_comparisons(comparisons: ComparisonsByMetric) -> Findings:
    """Open with the first metric on which groups could be compared, then state whether the other metrics agree."""
    headlines = {
        metric: _build_headline(by_group) for metric, by_group in comparisons.items() if held_out.sort_by_gain(by_group)
    }
    (primary, headline), *others = headlines.items()
    has_several_datasets = len({metric.dataset for metric in comparisons}) > 1
    names = {metric: metric.format_name(has_several_datasets) for metric in comparisons}
    details = _describe_ranking(comparisons[primary])
    if agreeing := [names[metric] for metric, text in others if text == headline]:
        details.append(f"The conclusion is the same for {format_list(agreeing)}.")
    details += [f"For {names[metric]}: {text}" for metric, text in others if text != headline]
    if has_several_datasets or primary.reward_function:
        headline = f"For {names[primary]}: {headline}"
    elif len(comparisons) > 1:
        details[0] = f"In total reward, {details[0]}"
    return Findings(headline, [*details, *_describe_limitations(comparisons[primary])])


def _describe_unimproved_rewards(groups: list[RunGroup], results: ResultsByMetric) -> list[str]:
    """Name the reward functions that did not rise. Neither a comparison nor a rising total reward shows them."""
    group_names = defaultdict(list)
    for group in groups:
        for result in find_unimproved_rewards([by_group[group] for by_group in results.values() if group in by_group]):
            group_names[result.metric.format_name()].append(group.name)
    return [
        f"Training did not clearly raise {metric} with {_format_names(names)}, though it raised another reward."
        for metric, names in group_names.items()
    ]


def _describe_group(group: RunGroup, verdicts: dict[Run, Verdict]) -> str:
    """Return the predicate of a sentence that states the most common verdict in `group`."""
    runs = group.included_runs
    if runs[0].is_in_progress:
        return "has not finished yet"
    kind, count = Counter(verdicts[run].kind for run in runs).most_common(1)[0]
    return kind.predicate + (f", in {count} of {len(runs)} seeds" if len(runs) > 1 else "")


def _format_difference(difference: Difference) -> str:
    prefix = "" if difference.low is None else f"{CONFIDENCE:.0%} interval "
    return f"{format_number(difference.value, signed=True)} ({prefix}{format_interval(difference)})"


def _describe_differences(comparison: Comparison) -> str:
    group, baseline = format_code(comparison.group.name), format_code(comparison.baseline.name)
    if comparison.skip_reason:
        return f"{group} is not compared with {baseline}, as {comparison.skip_reason}."
    parts = [f"pass@{k} {_format_difference(difference)}" for k, difference in comparison.differences.items()]
    return f"{group} minus {baseline}: {', '.join(parts)}."


def describe_conclusion(comparison: Comparison) -> str:
    """State the result of `comparison` in one sentence that claims only what its confidence intervals support."""
    if comparison.skip_reason:
        return _describe_differences(comparison)
    group, baseline = format_code(comparison.group.name), format_code(comparison.baseline.name)
    higher, lower, inconclusive = (
        [f"pass@{k}" for k, difference in comparison.differences.items() if difference.sign == sign]
        for sign in (1, -1, 0)
    )
    pass_at_1 = comparison.differences[1]
    if pass_at_1.low is None and pass_at_1.value:
        winner, loser = (group, baseline) if pass_at_1.value > 0 else (baseline, group)
        text = f"{winner} scored higher than {loser} on held-out pass@1, but these logs cannot tell that from chance"
    elif not higher and not lower:
        text = f"These runs cannot tell {group} from {baseline} on held-out prompts"
    elif higher and lower:
        text = f"{group} beats {baseline} on held-out {format_list(higher)}, and loses on {format_list(lower)}"
    else:
        winner, loser = (group, baseline) if higher else (baseline, group)
        text = f"{winner} beats {loser} on held-out {format_list(higher or lower)}"
        text += f"; on {format_list(inconclusive)} these runs cannot tell them apart" if inconclusive else ""
    text += _SINGLE_SEED_CAVEAT if (higher or lower) and not pass_at_1.covers_seeds else ""
    return text + (f" (so far, at step {comparison.step:,})." if comparison.step else ".")


def _build_headline(comparisons: list[Comparison]) -> str:
    best, *others = held_out.sort_by_gain(comparisons)
    if not others:
        return describe_conclusion(best)
    difference, baseline = best.differences[1], format_code(best.baseline.name)
    qualifier = " so far" if best.step else ""
    if difference.value <= 0:
        return f"No other setting has a higher held-out pass@1 than {baseline}{qualifier}."
    opening = f"{format_code(best.group.name)} has the highest held-out pass@1{qualifier}"
    if not difference.sign:
        return f"{opening}, but these runs cannot tell it from {baseline}."
    return f"{opening}, and it beats {baseline}." if difference.covers_seeds else f"{opening}{_SINGLE_SEED_CAVEAT}."


def _describe_ranking(comparisons: list[Comparison]) -> list[str]:
    """Compare the best group with the baseline and, if a second group is above the baseline, with that group."""
    best, *others = ranking = held_out.sort_by_gain(comparisons)
    details = [_describe_differences(best)]
    if others and others[0].differences[1].value > 0:
        conclusion = describe_conclusion(held_out.compare_groups(best.group, others[0].group, best.metric))
        details.append(f"The runner-up is {format_code(others[0].group.name)}. {conclusion}")
    if others:
        signs = Counter(comparison.differences[1].sign for comparison in ranking)
        counts = f"{signs[1]} higher, {signs[-1]} lower and {signs[0]} within the noise"
        details.append(f"Of the {len(ranking)} compared with {format_code(best.baseline.name)} on pass@1: {counts}.")
    return details + [_describe_differences(comparison) for comparison in comparisons if comparison.skip_reason][:3]


def _describe_limitations(comparisons: list[Comparison]) -> list[str]:
    differences = [comparison.differences[1] for comparison in comparisons if comparison.differences]
    notes = []
    if not all(difference.covers_seeds for difference in differences):
        notes.append("To compare settings, repeat each with five values of `seed` and report all the runs together.")
    elif not any(difference.sign for difference in differences):
        notes.append("That does not prove equal pass@1. More seeds and more held-out prompts narrow the interval.")
    if not all(difference.covers_prompts for difference in differences):
        notes.append("Version 1 logs and trainer states have no per-prompt rewards, so prompt variance is excluded.")
    return notes


def _describe_abnormal_runs(groups: list[RunGroup], verdicts: dict[Run, Verdict]) -> list[str]:
    """Name the failed, stopped and unfinished runs, and state how each enters the results."""
    notes = []
    for kind in (VerdictKind.NOT_FINITE, VerdictKind.TRUNCATED, VerdictKind.FAILED):
        if names := [run.name for run, verdict in verdicts.items() if verdict.kind is kind]:
            notes.append(f"{_format_names(names)} {kind.predicate}. Such a run counts with its last evaluation.")
    if names := [run.name for run in verdicts if run.status == "stopped"]:
        notes.append(f"Stopped before the last step, and counted with the last evaluation: {_format_names(names)}.")
    if names := [run.name for group in groups for run in group.runs if run not in group.included_runs]:
        notes.append(f"Unfinished, and so in the curves but not in the results: {_format_names(names)}.")
    return notes


def _format_names(names: list[str]) -> str:
    """Format `names` as a list of code spans. More than four are abbreviated to three and a count."""
    spans = [format_code(name) for name in names]
    return format_list(spans if len(spans) <= 4 else [*spans[:3], f"{len(spans) - 3} more"])
