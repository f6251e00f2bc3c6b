"""Serialize a report's figures to JSON values. docs/report.md specifies the format."""

from typing import Any

from .analysis import Analysis
from .entropy_attribution import EntropyAttribution
from .entropy_description import describe_entropy
from .groups import RunGroup
from .headline import describe_conclusion
from .held_out import Comparison, EvalMetric, HeldOutResult, list_eval_metrics
from .intervals import CONFIDENCE
from .reward_fit import RewardFit
from .runs import Run

FORMAT_VERSION = 1


def serialize_analysis(analysis: Analysis) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "answer": analysis.answer._asdict(),
        "comparisons": [_serialize_comparison(item) for items in analysis.comparisons.values() for item in items],
        "groups": [_serialize_group(group, analysis) for group in analysis.groups],
        "runs": [_serialize_run(run, analysis) for run in analysis.verdicts],
    }


def _serialize_metric(metric: EvalMetric) -> dict[str, Any]:
    return {"dataset": metric.dataset, "reward_function": metric.reward_function or None}


def _format_pass_at_k_keys(values_by_k: dict[int, Any]) -> dict[str, Any]:
    return {f"pass@{k}": value for k, value in values_by_k.items()}


def _serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    differences = {k: item._asdict() | {"excludes_zero": bool(item.sign)} for k, item in comparison.differences.items()}
    return _serialize_metric(comparison.metric) | {
        "group": comparison.group.name,
        "baseline": comparison.baseline.name,
        "step": comparison.step,
        "confidence": CONFIDENCE,
        "differences": _format_pass_at_k_keys(differences),
        "conclusion": describe_conclusion(comparison),
    }


def _serialize_group(group: RunGroup, analysis: Analysis) -> dict[str, Any]:
    attribution = analysis.attributions[group]
    return {
        "name": group.name,
        "settings": group.settings,
        "runs": [run.name for run in group.runs],
        "held_out": [_serialize_result(by_group[group]) for by_group in analysis.results.values() if group in by_group],
        "entropy_location": _serialize_attribution(attribution) if attribution else None,
    }


def _serialize_result(result: HeldOutResult) -> dict[str, Any]:
    gained_count, lost_count, prompt_count = result.count_changed_prompts() or (None, None, None)
    return _serialize_metric(result.metric) | {
        "runs": [run.name for run in result.runs],
        "first": _format_pass_at_k_keys(result.initial_pass_at_k) or None,
        "last": _format_pass_at_k_keys(result.final_pass_at_k),
        "last_by_run": _format_pass_at_k_keys({k: result.get_final_scores(k) for k in result.final_pass_at_k}),
        "prompts": prompt_count,
        "gained": gained_count,
        "lost": lost_count,
    }


def _serialize_attribution(attribution: EntropyAttribution) -> dict[str, Any]:
    periods = [item._asdict() | {"tokens": [token._asdict() for token in item.tokens]} for item in attribution.periods]
    return {
        "early": periods[0],
        "late": periods[1] if len(periods) > 1 else None,
        "from_samples": attribution.from_samples,
        "moved_to_formatting": attribution.moved_to_formatting,
    }


def _serialize_run(run: Run, analysis: Analysis) -> dict[str, Any]:
    description, fit = describe_entropy(run), analysis.fits[run]
    kind, tone, finding, advice = analysis.verdicts[run]
    return {
        "name": run.name,
        "seed": run.seed,
        "status": run.status,
        "step": run.last_step,
        "max_steps": run.max_steps,
        "verdict": {"label": kind.label, "tone": tone, "finding": finding, "advice": advice},
        "entropy": {"course": description and description.label, "start": run.trend.start, "end": run.trend.level},
        "evaluations": [
            _serialize_metric(metric)
            | {"step": evaluation.step, **_format_pass_at_k_keys(evaluation.get_pass_at_k(metric.reward_function))}
            for metric in list_eval_metrics([run])
            for evaluation in metric.get_evaluations(run)
        ],
        "fit": fit._asdict() | {"ceiling": fit.ceiling} if isinstance(fit, RewardFit) else None,
        "alarms": [{"step": step, "message": message} for step, message in run.alarms],
    }
