"""Measure what a run achieved: on held-out prompts if it was evaluated, and otherwise on its training reward."""

from typing import NamedTuple

import numpy as np

from ..monitoring.pass_at_k import compute_best_of_k
from .formatting import format_code, format_list, format_number, join_sentences
from .held_out import UNSOLVED_MARGIN, HeldOutResult, build_eval_result, find_unimproved_rewards, list_eval_metrics
from .runs import TOTAL_REWARD, Run, get_tail_length

# A result is solved if it is within this distance of the best reward, as a fraction of the range of observed rewards.
SOLVED_MARGIN = 0.05
# pass@8 is saturated if it exceeds pass@1 by at most this fraction of the distance from pass@1 to the nearer extreme.
SATURATION_FRACTION = 0.3
# Training has stalled if this fraction of its groups has zero variance, and `UNSOLVED_MARGIN` of them is all incorrect.
STALLED_ZERO_VARIANCE_FRACTION = 0.9
# Without per-prompt rewards, a drop in the evaluation mean is significant above this fraction of the reward range.
SIGNIFICANT_DROP = 0.1
# A change in training reward is significant above this number of standard errors, given this number of steps.
TREND_STANDARD_ERRORS = 3
MIN_REWARD_STEPS = 4
_ALWAYS_ZERO_TEXT = "is still 0: unless it is a penalty, that part of the task is unsolved."


class Outcome(NamedTuple):
    text: str
    is_held_out: bool = False  # whether it is based on per-prompt held-out rewards
    # Signs of the significant changes, or 0.
    held_out_trend: int = 0  # of pass@1
    training_trend: int = 0  # of reward; 0 if the held-out result is decisive
    is_solved: bool = False
    stall_evidence: str = ""  # sentences with the evidence that the policy stopped exploring
    pass_at_k_fell: bool = False
    is_saturated: bool = False  # pass@k is close to pass@1
    caveats: tuple[str, ...] = ()
    unimproved_notes: tuple[str, ...] = ()  # sentences on the reward functions that did not contribute to a gain


def compute_outcome(run: Run) -> Outcome:
    results = [result for metric in list_eval_metrics([run]) if (result := build_eval_result([run], metric))]
    recent = [result for result in results if result.is_recent]
    if not recent or TOTAL_REWARD not in recent[0].last[0].rewards:
        return _compute_training_outcome(run, recent[0] if recent else None)
    unimproved = find_unimproved_rewards(recent)
    notes = [f"But {r.metric.format_name()} did not clearly rise: {r.describe_change()}." for r in unimproved]
    caveats = tuple(filter(None, map(_describe_caveat, recent[1:])))
    return _compute_held_out_outcome(run, recent[0])._replace(caveats=caveats, unimproved_notes=tuple(notes))


def compute_reward_range(run: Run, dataset: str = "") -> tuple[float, float]:
    """Return the minimum and maximum over the step means, the best training reward and the rewards on `dataset`."""
    arrays = [run.get_series("reward").values, np.array([run.best_reward], dtype=float)]
    arrays += [
        evaluation.rewards[TOTAL_REWARD] for evaluation in run.evaluations.get(dataset, []) if evaluation.rewards
    ]
    rewards = np.concatenate(arrays, axis=None)
    return float(np.nanmin(rewards)), float(np.nanmax(rewards))


def _compute_held_out_outcome(run: Run, result: HeldOutResult) -> Outcome:
    max_k = max(result.final_pass_at_k)
    pass_at_1, pass_at_k = result.final_pass_at_k[1], result.final_pass_at_k[max_k]
    lowest, best = compute_reward_range(run, result.metric.dataset)
    signs = {k: change.sign for k in (1, max_k) if (change := result.compute_change(k))}
    fell = max_k > 1 and signs.get(max_k, 0) < 0
    evidence = f"The fall in pass@{max_k} means that the model no longer solves some prompts." if fell else ""
    # Fewer samples add less under any policy, so the threshold shrinks with k.
    threshold = SATURATION_FRACTION * min(1.0, np.log2(max_k) / 3) * min(best - pass_at_1, pass_at_1 - lowest)
    is_saturated = bool(max_k > 1 and pass_at_k - pass_at_1 <= threshold)
    scores = compute_best_of_k(result.last[0].rewards[TOTAL_REWARD], max_k)
    standard_error = float(np.nanstd(scores) / np.sqrt(np.isfinite(scores).sum()))
    if is_saturated and pass_at_k + standard_error < best - UNSOLVED_MARGIN * (best - lowest):
        evidence += f" More samples add little, and stay well below the best reward seen ({format_number(best)})."
    is_solved = best > lowest and pass_at_1 >= best - SOLVED_MARGIN * (best - lowest)
    trend = signs.get(1, 0)
    training_text, training_trend = ("", 0) if trend else _compute_training_trend(run)
    if result.first and not result.first[0].step:
        training_trend = 0
    prefix = "In total reward, held-out" if len(result.last[0].rewards) > 1 else "Held-out"
    text = join_sentences(f"{prefix} {result.describe_change()}.", training_text)
    return Outcome(text, True, trend, training_trend, is_solved, evidence.strip(), fell, is_saturated)


def _describe_caveat(result: HeldOutResult) -> str:
    """Describe a regression in `result`, or a reward function that is always 0. Return "" if there is neither."""
    k_values = sorted({1, max(result.final_pass_at_k)})
    if regressed := [f"pass@{k}" for k in k_values if (change := result.compute_change(k)) and change.sign < 0]:
        return f"But {format_list(regressed)} fell for {result.metric.format_name()}: {result.describe_change()}."
    is_zero = not any(result.final_pass_at_k.values()) and not any(result.initial_pass_at_k.values())
    return f"But {result.metric.format_name()} {_ALWAYS_ZERO_TEXT}" if result.metric.reward_function and is_zero else ""


def _compute_training_outcome(run: Run, result: HeldOutResult | None) -> Outcome:
    """Compute the outcome from training reward. `result` is a recent evaluation without per-prompt rewards, if any."""
    text, trend = _compute_training_trend(run)
    held_out_text = f"Held-out {result.describe_change()}." if result else ""
    if not text:
        return Outcome(held_out_text)
    rewards = run.get_series("reward").values
    final_reward = rewards[-get_tail_length(rewards) :].mean()
    lowest, best = compute_reward_range(run)
    # Without the best reward of a single completion, a plateau is indistinguishable from a solved task.
    is_solved = run.best_reward is not None and best > lowest and final_reward >= best - SOLVED_MARGIN * (best - lowest)
    drop = result.initial_pass_at_k[1] - result.final_pass_at_k[1] if result and result.first else 0.0
    caveats = ["So the model got worse on held-out prompts."] if drop > SIGNIFICANT_DROP * (best - lowest) > 0 else []
    for name in run.list_reward_functions():
        if not run.get_series(f"rewards/{name}/mean").values.any():
            caveats.append(f"But {format_code(name)} {_ALWAYS_ZERO_TEXT}")
    text = join_sentences(text, held_out_text)
    return Outcome(text, False, 0, trend, bool(is_solved), _describe_zero_variance_groups(run), caveats=tuple(caveats))


def _compute_training_trend(run: Run) -> tuple[str, int]:
    """Return a sentence with the initial and final training reward, and the sign of the change if it is significant."""
    rewards = run.get_series("reward").values
    if len(rewards) < MIN_REWARD_STEPS:
        return "", 0
    tail_length = get_tail_length(rewards)
    head_length = min(tail_length, 5)  # short, because a policy may learn a task in ten steps
    initial, final = float(rewards[:head_length].mean()), float(rewards[-tail_length:].mean())
    # Successive differences estimate the per-step variance independently of the trend.
    variance = np.mean(np.diff(rewards) ** 2) / 2
    margin = TREND_STANDARD_ERRORS * np.sqrt(variance / head_length + variance / tail_length)
    sign = int(np.sign(final - initial)) if abs(final - initial) > margin + 1e-9 else 0
    return f"Training reward went from {format_number(initial)} to {format_number(final)}.", sign


def _describe_zero_variance_groups(run: Run) -> str:
    """Return a sentence if training stalled on zero-variance groups, and otherwise ""."""
    (_, incorrect), (_, correct) = run.align_series("groups/all_wrong", "groups/all_right")
    if len(incorrect) < MIN_REWARD_STEPS:
        return ""
    window = max(get_tail_length(incorrect), min(10, len(incorrect) // 2))  # a step may contain a single group
    all_incorrect, all_correct = incorrect[-window:].mean(), correct[-window:].mean()
    if all_incorrect + all_correct < STALLED_ZERO_VARIANCE_FRACTION or all_incorrect < UNSOLVED_MARGIN:
        return ""
    fractions = f"{all_incorrect:.0%} of the groups were all incorrect and {all_correct:.0%} all correct"
    return f"Late in the run, {fractions}. These zero-variance groups give no gradient."
