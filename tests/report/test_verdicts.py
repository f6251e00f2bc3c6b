"""Verdicts and entropy descriptions of synthetic runs."""

import numpy as np
import pytest

from trl_entropy.monitoring.advice import get_advice
from trl_entropy.report.entropy_description import describe_entropy
from trl_entropy.report.loading import add_records
from trl_entropy.report.runs import Run
from trl_entropy.report.verdict import VerdictKind, classify_run

from .logs import (
    AUTO,
    COLLAPSE,
    DIVERSE,
    PROGRESS,
    SATURATED,
    SOLVED,
    STEADY,
    TARGET,
    UNTRAINED,
    make_eval_record,
    make_records,
    make_rewards,
    make_run,
)

EXPLOSION = 2.6 + 7 * PROGRESS
LEARNING = np.minimum(1, 0.1 + 2 * PROGRESS)
NARROWED = make_rewards((24, 8), (76, 0))


@pytest.mark.parametrize(
    ("label", "curve", "target"),
    [
        ("Collapsed", COLLAPSE, None),
        ("Collapsed", COLLAPSE, 1.5),
        ("Collapsed", np.maximum(COLLAPSE, 0.2), 0.2),
        ("Held", np.maximum(COLLAPSE, 1.5), 1.5),
        ("Off target", np.maximum(COLLAPSE, 1.4), 2.2),
        ("Above target", 2.6 - 0.5 * PROGRESS, 1.0),
        ("Falling", np.maximum(COLLAPSE, 1.4), None),
        ("Stable", STEADY, None),
        ("Unsteady", 2.1 - 1.8 * np.exp(-(((PROGRESS - 0.5) / 0.15) ** 2)), None),
        ("Rising", 0.1 + 0.2 * PROGRESS, None),
        ("Runaway", EXPLOSION, None),
        ("Runaway", EXPLOSION, 1.5),
    ],
)
def test_entropy_label_is_robust_to_noise_and_run_length(label, curve, target):
    rng = np.random.default_rng(0)
    for length in (30, 300, 3000):
        entropy = curve[np.arange(length) * 30 // length] * rng.uniform(0.9, 1.1, length)
        assert describe_entropy(make_run(entropy, target=target)).label == label


@pytest.mark.parametrize(
    ("label", "tone", "entropy", "first", "last"),
    [
        ("Solved", "good", COLLAPSE, UNTRAINED, SOLVED),
        ("Solved", "good", STEADY, UNTRAINED, SOLVED),
        ("Costly collapse", "bad", COLLAPSE, UNTRAINED, SATURATED),  # pass@8 is close to pass@1
        (
            "Costly collapse",
            "bad",
            COLLAPSE,
            make_rewards((90, 1), (10, 0)),
            make_rewards((60, 3), (40, 0)),
        ),  # pass@8 fell
        ("Improved", "good", COLLAPSE, UNTRAINED, DIVERSE),
        (
            "Improved",
            "good",
            COLLAPSE,
            UNTRAINED,
            make_rewards((79, 8), (21, 0)),
        ),  # below the threshold only within the noise
        ("Improved", "good", STEADY, UNTRAINED, DIVERSE),
        ("Stalled", "warn", STEADY, UNTRAINED, SATURATED),
        ("Narrowed", "warn", STEADY, UNTRAINED, NARROWED),
        ("Worse", "bad", STEADY, DIVERSE, UNTRAINED),
        ("Runaway", "bad", EXPLOSION, UNTRAINED, make_rewards((100, 0))),
        ("Improved", "good", EXPLOSION, UNTRAINED, DIVERSE),
        ("Collapsed", "warn", COLLAPSE, DIVERSE, DIVERSE),
        ("No clear change", "none", STEADY, UNTRAINED, UNTRAINED[::-1]),
    ],
)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.01, 0), (20, -30), (1, 100)])
def test_verdict_is_invariant_to_reward_scale(label, tone, entropy, first, last, scale, offset):
    held_out = (scale * first + offset, scale * last + offset)
    run = make_run(entropy, scale * LEARNING + offset, held_out=held_out, best_reward=scale + offset)
    verdict = classify_run(run)
    assert (verdict.kind.label, verdict.tone) == (label, tone)
    assert verdict.kind.predicate
    assert tone != "good" or not verdict.advice


@pytest.mark.parametrize("last", [SOLVED, DIVERSE, SATURATED, NARROWED])
def test_equal_outcomes_get_equal_verdicts_with_or_without_controller(last):
    plain = make_run(np.maximum(COLLAPSE, 0.21), held_out=(UNTRAINED, last))
    controlled = make_run(
        np.maximum(COLLAPSE, 0.22), None, 0.22, TARGET | {"entropy_target": 0.22}, held_out=(UNTRAINED, last)
    )
    assert classify_run(plain)[:2] == classify_run(controlled)[:2]
    assert describe_entropy(plain).label == describe_entropy(controlled).label
    assert plain.trend.start == controlled.trend.start


def test_high_accuracy_with_loose_tracking_is_improved():
    target = np.linspace(1.1, 0.11, 100)
    entropy = np.concatenate([[2.2] * 5, (target * np.linspace(0.7, 2, 100))[5:]])
    last = make_rewards((70, 8), (21, 5), (9, 0))  # pass@1 0.83, pass@8 0.91
    verdict = classify_run(
        make_run(entropy, None, target, TARGET | {"entropy_target_final": 0.11}, held_out=(UNTRAINED, last))
    )
    assert (verdict.kind.label, verdict.tone, verdict.advice) == ("Improved", "good", "")


@pytest.mark.parametrize(
    ("entropy", "floors", "entropy_label", "label", "advice"),
    [
        (STEADY, 2 - 2 * PROGRESS, "Stable", "Reward rose", ""),
        (COLLAPSE, COLLAPSE, "Committed", "Reward rose", ""),
        (COLLAPSE, 2.0, "Collapsed", "Collapsed", "The controller cannot keep up."),
        ([2.0] * 26 + [0.1] * 4, 2.0, "Collapsed", "Collapsed", "The controller cannot keep up."),
    ],
)
def test_auto_floors_are_not_treated_as_target(entropy, floors, entropy_label, label, advice):
    run = make_run(entropy, 0.8 * LEARNING, floors, AUTO)
    verdict = classify_run(run)
    assert (describe_entropy(run).label, verdict.kind.label, verdict.advice.partition(" Train")[0]) == (
        entropy_label,
        label,
        advice,
    )
    assert "target" not in verdict.finding


@pytest.mark.parametrize(
    ("bonus", "text"), [(0.0, "gave no bonus."), ([0.0, 0.1, 0.0] * 10, "in 10 of 30 logged steps.")]
)
def test_finding_counts_steps_with_auto_bonus(bonus, text):
    assert classify_run(make_run(STEADY, 0.3, 1.0, AUTO, metrics={"entropy_coef": bonus})).finding.endswith(text)


@pytest.mark.parametrize(
    ("fall", "floor", "ending"),
    [(8, 0.1, ""), (8, 0.6, "`learning_rate`."), (20, 0.6, "`learning_rate`.")],
)
def test_advice_under_auto_depends_on_unsolved_prompts(fall, floor, ending):
    entropy = [2.6] * fall + [0.5] * (30 - fall)
    verdict = classify_run(make_run(entropy, LEARNING, floor, AUTO, held_out=(UNTRAINED, SATURATED)))
    assert (verdict.kind.label, verdict.advice.rpartition(" ")[2]) == ("Costly collapse", ending)


def test_entropy_above_adaptive_floor_is_not_tracking_error():
    assert classify_run(make_run(STEADY, 0.3, 0.2, {"use_adaptive_entropy": True})).finding.endswith(
        "above its floor of 0.20."
    )


def test_finding_reports_log_starting_mid_run():
    log = make_records(STEADY, 0.3)
    assert (
        "from 2.00 at step 11, where the log begins,"
        in classify_run(add_records(Run("run"), log[:1] + log[11:])).finding
    )


@pytest.mark.parametrize(("accuracy", "label"), [(UNTRAINED, "Partly improved"), (SOLVED, "Improved")])
def test_gain_in_format_reward_only_is_partly_improved(accuracy, label):
    pairs = ((0, UNTRAINED), (30, DIVERSE))
    extra = [make_eval_record(step, form + accuracy, form=form, accuracy=accuracy) for step, form in pairs]
    verdict = classify_run(make_run(extra=extra))
    assert verdict.kind.label == label and verdict.kind.predicate
    assert ("`accuracy` on `eval` did not clearly rise" in verdict.finding) == (accuracy is UNTRAINED)


def test_format_reward_alone_does_not_solve_training_prompts():
    verdict = classify_run(
        make_run(STEADY, LEARNING, metrics={"rewards/form/mean": LEARNING, "rewards/accuracy/mean": 0.0})
    )
    assert verdict.kind is VerdictKind.MIXED and "`accuracy` is still 0" in verdict.finding


def test_finding_contains_run_figures():
    verdict = classify_run(make_run([2.0] * 15 + [0.1] * 15, held_out=(UNTRAINED, make_rewards((48, 8), (52, 0)))))
    assert verdict.finding.startswith(
        "Held-out pass@1 went from 0.05 to 0.48, and pass@8 went from 0.40 to 0.48. "
        "Entropy collapsed from 2.00 to 0.10 nats, going under"
    )
    assert "at about step 16." in verdict.finding


@pytest.mark.parametrize(
    ("label", "entropy", "reward", "metrics"),
    [
        ("Solved in training", COLLAPSE, LEARNING, {}),
        ("Costly collapse", COLLAPSE, LEARNING / 2, {"groups/all_wrong": 0.5, "groups/all_right": 0.45}),
        ("Collapsed", COLLAPSE, LEARNING / 2, {"groups/all_wrong": 0.1, "groups/all_right": 0.1}),
        ("Reward rose", STEADY, LEARNING / 2, {}),
        ("Reward fell", STEADY, 1 - PROGRESS, {}),
        ("No clear change", STEADY, np.resize([0.2, 0.8], 30), {}),
    ],
)
def test_verdict_without_evaluation_uses_training_metrics(label, entropy, reward, metrics):
    verdict = classify_run(make_run(entropy, reward, metrics=metrics))
    assert verdict.kind.label == label
    assert "Held-out" not in verdict.finding


def test_always_zero_reward_is_not_solved():
    assert (
        classify_run(make_run(STEADY, 0.0, best_reward=0.0, held_out=[make_rewards((9, 0))] * 2)).kind
        is VerdictKind.NO_SIGNAL
    )
    zero_rewards = make_rewards((100, 0))
    extra = [
        make_eval_record(step, form, form=form, accuracy=zero_rewards) for step, form in ((0, UNTRAINED), (30, SOLVED))
    ]
    verdict = classify_run(make_run(COLLAPSE, LEARNING, extra=extra))
    assert verdict.kind is VerdictKind.MIXED
    assert "`accuracy` on `eval` is still 0" in verdict.finding


def test_regression_on_second_dataset_gives_mixed_verdict():
    extra = [make_eval_record(0, DIVERSE, "eval_hard"), make_eval_record(30, SATURATED, "eval_hard")]
    verdict = classify_run(make_run(held_out=(UNTRAINED, DIVERSE), extra=extra))
    assert verdict.kind is VerdictKind.MIXED
    assert "pass@1 and pass@8 fell for `eval_hard`" in verdict.finding


def test_evaluation_before_training_is_not_used_as_final():
    assert classify_run(make_run(COLLAPSE, LEARNING, held_out=[SATURATED])).kind is VerdictKind.SOLVED_IN_TRAINING


@pytest.mark.parametrize(
    ("steps", "label"), [([30], "Reward rose"), ([15, 30], "Reward rose"), ([0, 30], "No clear change")]
)
def test_no_clear_change_requires_evaluation_before_training(steps, label):
    assert (
        classify_run(make_run(STEADY, LEARNING, extra=[make_eval_record(step, DIVERSE) for step in steps])).kind.label
        == label
    )


def test_frozen_policy_with_small_batches_gives_no_clear_change():
    rng = np.random.default_rng(0)
    runs = [make_run(rng.lognormal(0, 0.05, 60), rng.binomial(8, rng.beta(1, 2, 60)) / 8) for _ in range(100)]
    assert sum(classify_run(run).kind is not VerdictKind.NO_CLEAR_CHANGE for run in runs) <= 3


@pytest.mark.parametrize("steps", [0, 2, 13])
@pytest.mark.parametrize("settings", [{}, TARGET])
def test_run_in_progress_gets_no_advice_to_train_longer(steps, settings):
    target = 1.0 if settings else None
    verdict = classify_run(make_run(STEADY[:steps], 0.3, target, settings, status=None, max_steps=120))
    assert (verdict.kind.label, verdict.advice) == ("In progress", "")
    assert f"step {steps} of 120" in verdict.finding


def test_run_in_progress_reports_entropy_explosion():
    verdict = classify_run(make_run(EXPLOSION, status=None, max_steps=120))
    assert (verdict.kind.label, verdict.tone, verdict.advice) == ("In progress", "warn", get_advice("runaway", {}))


def test_verdict_reflects_end_status():
    options = {"max_steps": 120, "held_out": (UNTRAINED, DIVERSE)}
    assert classify_run(make_run(status="failed", **options)).kind is VerdictKind.FAILED
    stopped = classify_run(make_run(status="stopped", **options))
    assert stopped.kind is VerdictKind.IMPROVED and "stopped at step 30 of 120" in stopped.finding
    assert classify_run(make_run(status=None, held_out=(UNTRAINED, DIVERSE))).kind is VerdictKind.IMPROVED


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", [None, 2.0])
@pytest.mark.parametrize("first_step", [1, 10])
@pytest.mark.parametrize("label", ["Not finite", "Truncated"])
def test_training_failure_is_detected_regardless_of_last_entropy(label, first_step, target, version):
    log = make_records(STEADY, 0.3, target, metrics={"entropy_coef": 0.0})
    for record in log[first_step:31]:
        del record["metrics"]["entropy"]
        if label == "Not finite":
            del record["metrics"]["policy_loss"]
        if version == 2:
            record |= {"non_finite": ["policy_loss"]} if label == "Not finite" else {"masked": 1.0}
    verdict = classify_run(add_records(Run("run"), log))
    assert (verdict.kind.label, verdict.tone) == (label, "bad")
    assert f"step {first_step}" in verdict.finding


def test_truncation_is_detected_when_entropy_is_on_target():
    log = make_records(np.full(30, 1.8), 0.3, 1.8, TARGET)
    for record in log[12:31]:
        record["masked"] = 0.75
    assert classify_run(add_records(Run("run"), log)).kind is VerdictKind.TRUNCATED


def test_unmasked_truncation_is_reported_only_if_it_increased():
    for fractions, mentioned in ((np.minimum(1, 2 * PROGRESS), True), (1.0, False)):
        verdict = classify_run(make_run(metrics={"completions/clipped_ratio": fractions}))
        assert ("truncated" in verdict.finding) == mentioned


@pytest.mark.parametrize("settings", [{}, TARGET, {"clip_cov_ratio": 0.01}, {"use_adaptive_entropy": True}])
def test_advice_matches_alarm_advice_for_run_options(settings):
    target = 1.3 if {"entropy_control", "use_adaptive_entropy"} & settings.keys() else None
    for alarm, entropy in (("collapse", COLLAPSE.repeat(2)), ("runaway", EXPLOSION)):
        assert classify_run(make_run(entropy, 0.3, target, settings)).advice == get_advice(alarm, settings)


def test_entropy_above_target_gets_no_advice():
    verdict = classify_run(make_run(1.0 + 0.6 * PROGRESS, 0.3, 0.5, TARGET))
    assert "target of 0.50" in verdict.finding
    assert verdict.advice == ""


def test_insufficient_data_gives_no_outcome_verdict():
    assert classify_run(Run("empty")).kind is VerdictKind.TOO_SHORT
    assert classify_run(make_run([2.6, 1.0, 0.1, 0.01])).kind is VerdictKind.TOO_SHORT
    assert classify_run(make_run([None] * 30, PROGRESS)).kind is VerdictKind.NO_ENTROPY
