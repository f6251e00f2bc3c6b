"""Classify a run: first by training failures, then by its outcome and the role of entropy in it."""

from enum import Enum
from typing import Literal, NamedTuple

from ..monitoring.advice import AUTO_CONTROL_OPTION, get_advice, has_low_target
from ..monitoring.runlog import Alarm, RunStatus
from . import entropy_description
from .formatting import format_number, join_sentences
from .outcome import Outcome, compute_outcome, compute_reward_range
from .runs import Run

MIN_STEPS = 5
# The controller needs about this many steps to estimate how entropy responds to it.
FAST_COLLAPSE_STEPS = 7
# The fraction of truncated completions that is reported, if the run began with at most half of its final fraction.
HIGH_TRUNCATION_FRACTION = 0.8


class VerdictKind(Enum):
    """`label` is shown on the page and stored in the JSON summary. `predicate` completes a sentence about the run."""

    NOT_FINITE = "Not finite", "diverged: the weights or the loss are not finite"
    TRUNCATED = "Truncated", "lost most of what was sampled to truncation"
    FAILED = "Failed", "ended in an error"
    NO_ENTROPY = "No entropy", "logged no entropy"
    TOO_SHORT = "Too short", "took too few steps for a verdict"
    SOLVED = "Solved", "solved the held-out prompts"
    SOLVED_IN_TRAINING = "Solved in training", "solved the training prompts"
    ENTROPY_EXPLOSION = "Runaway", "had an entropy explosion"
    NO_SIGNAL = "No signal", "had no reward signal to learn from"
    COSTLY_COLLAPSE = "Costly collapse", "collapsed before solving the task"
    WORSE = "Worse", "made the model worse on held-out prompts"
    REWARD_FELL = "Reward fell", "lost training reward"
    NARROWED = "Narrowed", "narrowed what the model can solve"
    STALLED = "Stalled", "stalled well below the best reward"
    IMPROVED = "Improved", "made a better model on held-out prompts"
    PARTLY_IMPROVED = "Partly improved", "raised some held-out rewards, but not all"
    COLLAPSED = "Collapsed", "collapsed, at an unknown cost"
    REWARD_ROSE = "Reward rose", "gained training reward"
    NO_CLEAR_CHANGE = "No clear change", "made no clear difference"
    IN_PROGRESS = "In progress", "had not finished"
    MIXED = "Mixed", "had mixed results"

    def __init__(self, label: str, predicate: str) -> None:
        self.label, self.predicate = label, predicate


class Verdict(NamedTuple):
    kind: VerdictKind
    tone: Literal["good", "warn", "bad", "none"]
    finding: str = ""
    advice: str = ""


def classify_run(run: Run) -> Verdict:
    """Return the verdict on `run`. docs/report.md lists the verdicts in order of precedence."""
    outcome = compute_outcome(run)
    progress = f"step {run.last_step:,}" + (f" of {run.max_steps:,}" if run.max_steps else "")
    if failure := _detect_training_failure(run, outcome):
        return failure._replace(finding=failure.finding + (f" It is at {progress}." if run.is_in_progress else ""))
    verdict = _detect_insufficient_data(run, outcome) or _build_outcome_verdict(run, outcome)
    if run.is_in_progress:
        lacks_data = verdict.kind in (VerdictKind.TOO_SHORT, VerdictKind.NO_ENTROPY)
        status_text = f"The run has reached {progress}, and is still running or was killed."
        finding = join_sentences(status_text, outcome.text if lacks_data else verdict.finding)
        if verdict.kind in (VerdictKind.ENTROPY_EXPLOSION, VerdictKind.COSTLY_COLLAPSE):
            return Verdict(VerdictKind.IN_PROGRESS, "warn", finding, verdict.advice)
        return Verdict(VerdictKind.IN_PROGRESS, "none", finding)
    if run.status == RunStatus.FAILED:
        return Verdict(VerdictKind.FAILED, "bad", f"An error ended training at {progress}. {verdict.finding}")
    if run.status in (RunStatus.STOPPED, RunStatus.INTERRUPTED):
        return verdict._replace(finding=f"{verdict.finding} Training was {run.status} at {progress}.")
    return verdict


def _get_alarm_advice(alarm: Alarm, run: Run) -> str:
    text = get_advice(alarm, run.options, run.trend.start)
    is_upstream = run.from_trainer_state and "entropy/p50" not in run.train_metrics
    return f"Train with `EntropyGRPOTrainer`. {text}" if is_upstream and AUTO_CONTROL_OPTION in text else text


def _find_onset_step(run: Run, flags: list[bool]) -> int:
    """Return the first step of the last consecutive sequence of true `flags`, which has one entry for each reading."""
    index = max((index for index, flag in enumerate(flags) if flag), default=len(flags) - 1)
    while index and flags[index - 1]:
        index -= 1
    return list(run.readings)[index]


def _detect_training_failure(run: Run, outcome: Outcome) -> Verdict | None:
    """Return a verdict if `run` has non-finite values or masks most of its tokens as truncated."""
    readings = list(run.readings.values())
    if run.trend.non_finite:
        step = _find_onset_step(run, [reading.non_finite for reading in readings])
        finding = f"The weights or the loss became NaN or infinite at step {step:,}. Later steps are invalid."
        return Verdict(VerdictKind.NOT_FINITE, "bad", finding, _get_alarm_advice(Alarm.NON_FINITE, run))
    if run.trend.truncated:
        fraction = max(reading.masked_fraction for reading in readings[-3:])
        step = _find_onset_step(run, [reading.masked_fraction > fraction / 2 for reading in readings])
        finding = join_sentences(
            f"Since step {step:,}, up to {fraction:.0%} of a step's tokens were in truncated completions, and masked.",
            "They give no gradient, and without `entropy_control` the logged entropy excludes them.",
            outcome.text,
        )
        return Verdict(VerdictKind.TRUNCATED, "bad", finding, _get_alarm_advice(Alarm.TRUNCATION, run))
    return None


def _detect_insufficient_data(run: Run, outcome: Outcome) -> Verdict | None:
    step_count = len(run.get_series("entropy").steps)
    if not step_count and "reward" in run.train_metrics:
        finding = join_sentences("This run logged no entropy.", outcome.text)
        return Verdict(VerdictKind.NO_ENTROPY, "none", finding, "Train with `EntropyGRPOTrainer` to log it.")
    if step_count < MIN_STEPS:
        finding = f"Entropy is logged at {step_count} of the {MIN_STEPS} steps that a verdict needs."
        remedy = "Raise `max_steps`, or lower `logging_steps`." if run.from_trainer_state else "Raise `max_steps`."
        return Verdict(VerdictKind.TOO_SHORT, "none", join_sentences(finding, outcome.text), remedy)
    return None


def _build_outcome_verdict(run: Run, outcome: Outcome) -> Verdict:
    """Classify `outcome`, downgrade the result if there are caveats, and compose the complete finding."""
    kind, tone, reason, remedy = _classify_outcome(run, outcome)
    description = entropy_description.describe_entropy(run)
    assert description
    if outcome.caveats and tone != "bad":
        kind, tone = VerdictKind.MIXED, "warn"
    elif outcome.unimproved_notes and kind is VerdictKind.IMPROVED:
        kind, tone = VerdictKind.PARTLY_IMPROVED, "warn"
    sentences = [outcome.text, *(outcome.caveats or outcome.unimproved_notes), description.text]
    sentences += [entropy_description.describe_auto_bonus(run), reason, _describe_truncation_increase(run)]
    return Verdict(kind, tone, join_sentences(*sentences), remedy)


def _classify_outcome(run: Run, outcome: Outcome) -> Verdict:
    """Return the first verdict that applies to `outcome`. Its `finding` contains only the reason."""
    if outcome.is_solved:
        reason = f"The {'held-out' if outcome.is_held_out else 'training'} prompts get close to the best reward seen"
        reason += ", so the fall cost nothing there." if run.trend.collapsed else "."
        return Verdict(VerdictKind.SOLVED if outcome.is_held_out else VerdictKind.SOLVED_IN_TRAINING, "good", reason)
    if run.trend.exploded and outcome.held_out_trend <= 0:
        return Verdict(VerdictKind.ENTROPY_EXPLOSION, "bad", advice=_get_alarm_advice(Alarm.EXPLOSION, run))
    if run.best_reward is not None and not outcome.held_out_trend:
        lowest, best = compute_reward_range(run)
        if not lowest < best:
            reason = f"Every training completion got a reward of {format_number(best)}, so all advantages were zero."
            return Verdict(VerdictKind.NO_SIGNAL, "warn", reason)
    if run.trend.collapsed and outcome.stall_evidence:
        return Verdict(VerdictKind.COSTLY_COLLAPSE, "bad", outcome.stall_evidence, _get_collapse_advice(run))
    if outcome.held_out_trend < 0 or outcome.training_trend < 0:
        kind = VerdictKind.WORSE if outcome.held_out_trend else VerdictKind.REWARD_FELL
        return Verdict(kind, "bad", advice="Train again with a tenth of the `learning_rate`.")
    if outcome.pass_at_k_fell:
        return Verdict(VerdictKind.NARROWED, "warn", outcome.stall_evidence)
    if outcome.stall_evidence:
        reason = f"{outcome.stall_evidence} The remaining entropy may not be on the tokens that decide the answer."
        return Verdict(VerdictKind.STALLED, "warn", reason)
    if outcome.held_out_trend > 0:
        return Verdict(VerdictKind.IMPROVED, "good", "More samples now add little." if outcome.is_saturated else "")
    if run.trend.collapsed and not entropy_description.is_collapse_allowed_by_floors(run):
        reason = "" if outcome.is_held_out else "Only held-out pass@k can tell whether that cost anything."
        return Verdict(VerdictKind.COLLAPSED, "warn", reason, _get_collapse_advice(run))
    if outcome.training_trend > 0:
        return Verdict(VerdictKind.REWARD_ROSE, "good")
    return Verdict(VerdictKind.NO_CLEAR_CHANGE, "none")


def _get_collapse_advice(run: Run) -> str:
    """Return the collapse alarm's advice, or "" if "auto" lowered its floors because the prompts were solved."""
    is_allowed = entropy_description.is_collapse_allowed_by_floors(run)
    is_intended = is_allowed and not has_low_target(run.options, run.trend.start)
    if is_intended and not entropy_description.has_unsolved_prompts(run):
        return ""
    remedy = _get_alarm_advice(Alarm.COLLAPSE, run)
    if AUTO_CONTROL_OPTION in remedy and entropy_description.find_collapse_step(run) <= FAST_COLLAPSE_STEPS:
        return f"{remedy} If entropy falls faster than the controller reacts, also use a tenth of the `learning_rate`."
    return remedy


def _describe_truncation_increase(run: Run) -> str:
    """Report only an increase in truncation, because some tasks truncate every completion by design."""
    fractions = run.get_series("completions/clipped_ratio").values
    if len(fractions) < MIN_STEPS:
        return ""
    initial, final = fractions[:MIN_STEPS].mean(), fractions[-MIN_STEPS:].mean()
    if final < HIGH_TRUNCATION_FRACTION or initial > final / 2:
        return ""
    return f"The fraction of truncated completions rose from {initial:.0%} to {final:.0%}."
