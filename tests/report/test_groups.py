"""Grouping of seeds, and the held-out results and comparisons that `summarize` returns."""

import json

import numpy as np
import pytest

from trl_entropy.cli import main
from trl_entropy.report import summarize
from trl_entropy.report.groups import group_runs, select_baseline

from .logs import DIVERSE, SATURATED, STEADY, TARGET, UNTRAINED, make_eval_record, make_rewards, make_run, write_run

LEARNING_RATE = "learning_rate"


def sample_rewards(success_rate, seed, prompts=100):
    return (np.random.default_rng(seed).random((prompts, 8)) < success_rate).astype(float)


def write_seeds(directory, success_rates, settings=None, **options):
    return [
        write_run(
            directory / f"seed{seed}",
            settings=settings,
            seed=seed,
            held_out=(UNTRAINED, sample_rewards(success_rate, [seed, len(settings or {})])),
            **options,
        )
        for seed, success_rate in enumerate(success_rates)
    ]


@pytest.mark.parametrize(
    ("configs", "names"),
    [
        ([({}, {LEARNING_RATE: 0.1}), (TARGET, {LEARNING_RATE: 0.1})], ["plain GRPO", "entropy_control=target"]),
        ([(TARGET, {LEARNING_RATE: 0.1}), (TARGET, {LEARNING_RATE: 0.2})], ["learning_rate=0.1", "learning_rate=0.2"]),
        ([({}, {}), ({}, {"beta": 0.1})], ["default beta", "beta=0.1"]),
        (
            [({}, {LEARNING_RATE: 0.1}), (TARGET, {LEARNING_RATE: 0.2})],
            ["learning_rate=0.1", "entropy_control=target, learning_rate=0.2"],
        ),
        ([({}, {"processes": n, "generation_batch_size": 8 * n}) for n in (1, 2)], ["processes=1", "processes=2"]),
        ([({}, {"model": "x" * 100}), ({}, {"model": "y" * 100})], ["run0-seed*", "run1-seed*"]),
        ([({}, {LEARNING_RATE: 0.1})], ["run0-seed*"]),
        # Equal options with repeated seeds: the runs differ in something that is not logged.
        ([({}, {}), ({}, {})], ["run0-seed*", "run1-seed*"]),
    ],
)
def test_group_is_named_by_differing_options(configs, names):
    runs = [
        make_run(settings=settings, config=config, seed=seed, name=f"run{index}-seed{seed}")
        for seed in (1, 0, 2)
        for index, (settings, config) in enumerate(configs)
    ]
    groups = group_runs(runs)
    assert [group.name for group in groups] == names
    assert [[run.seed for run in group.runs] for group in groups] == [[0, 1, 2]] * len(names)


def test_baseline_matches_learning_rate_of_other_groups():
    configs = [({}, 3 * 5e-5), ({}, 5e-5), (TARGET, 5e-5)]
    groups = group_runs([make_run(settings=settings, config={LEARNING_RATE: rate}) for settings, rate in configs])
    assert select_baseline(groups) is groups[1] and groups[0].settings_text == "learning_rate=0.00015"


def test_repeated_seed_or_missing_config_forms_separate_group():
    assert [group.name for group in group_runs([make_run(name="a"), make_run(name="b")])] == ["a", "b"]
    runs = [make_run(name=name, seed=seed) for seed, name in enumerate("ab")]
    assert [group.name for group in group_runs(runs)] == ["a and 1 more"]
    for run in runs:
        run.config = None
    assert [group.name for group in group_runs(runs)] == ["a", "b"]


def test_significant_gain_is_reported_in_any_run_order(tmp_path):
    controlled, plain = (
        write_seeds(tmp_path / "held", [0.5, 0.52, 0.48], TARGET),
        write_seeds(tmp_path / "plain", [0.1, 0.12, 0.08]),
    )
    for runs in (controlled + plain, plain + controlled):
        summary = summarize(runs)
        headline = "`entropy_control=target` beats `plain GRPO` on held-out pass@1 and pass@8."
        assert summary["answer"]["headline"] == headline
        [comparison] = summary["comparisons"]
        difference = comparison["differences"]["pass@1"]
        assert comparison["baseline"] == "plain GRPO"
        assert 0.25 < difference["low"] < 0.4 < difference["high"] < 0.55
        assert difference["covers_seeds"] and difference["covers_prompts"] and difference["excludes_zero"]


def test_difference_within_seed_variance_is_inconclusive(tmp_path):
    runs = write_seeds(tmp_path / "plain", [0.54, 0.15, 0.62]) + write_seeds(
        tmp_path / "held", [0.67, 0.4, 0.62], TARGET
    )
    assert summarize(runs)["answer"]["headline"].startswith("These runs cannot tell `entropy_control=target` from")


def test_single_seed_comparison_has_caveat(tmp_path):
    answer = summarize(write_seeds(tmp_path / "a", [0.1]) + write_seeds(tmp_path / "b", [0.6], TARGET))["answer"]
    assert answer["headline"].endswith("but a single seed cannot tell a better setting from chance.")


def test_headline_reports_tradeoff_between_pass_at_1_and_pass_at_k(tmp_path):
    runs = [
        write_run(tmp_path / f"{name}{seed}", settings=settings, seed=seed, held_out=(UNTRAINED, last))
        for name, settings, last in (("plain", {}, SATURATED), ("held", TARGET, make_rewards((100, 2))))
        for seed in range(2)
    ]
    assert summarize(runs)["answer"]["headline"].endswith("on held-out pass@8, and loses on pass@1.")


def test_best_group_is_compared_with_runner_up(tmp_path):
    runs = write_seeds(tmp_path / "plain", [0.1, 0.11, 0.12]) + write_seeds(tmp_path / "held", [0.5, 0.55, 0.6], TARGET)
    runs += write_seeds(tmp_path / "bonus", [0.45, 0.5, 0.6], {"entropy_coef": 0.1})
    answer = summarize(runs)["answer"]
    assert answer["headline"] == "`entropy_control=target` has the highest held-out pass@1, and it beats `plain GRPO`."
    assert "cannot tell `entropy_control=target` from `entropy_coef=0.1`" in answer["details"][1]


def test_changed_prompt_counts_match_by_id_and_skip_missing_rewards(tmp_path):
    first = make_rewards((2, 1), (3, 0), (1, 8), (1, 0))
    last = make_rewards((1, 0), (1, 8), (2, 1), (1, 0), (1, 3), (1, 8))
    last[-1] = np.nan
    keys = list("abcdefg")
    extra = [make_eval_record(0, first, prompts=keys), make_eval_record(30, last[::-1], prompts=keys[::-1])]
    [result] = summarize([write_run(tmp_path / "run", extra=extra)])["groups"][0]["held_out"]
    assert (result["gained"], result["lost"], result["prompts"]) == (2, 1, 6)
    assert result["first"] == pytest.approx({"pass@1": 10 / 56, "pass@2": 1.5 / 7, "pass@4": 2 / 7, "pass@8": 3 / 7})


@pytest.mark.parametrize("status", [None, "interrupted"])
def test_unfinished_seed_is_excluded_from_results(status, tmp_path):
    early = {"entropy": STEADY[:6], "status": status, "max_steps": 30}
    running = write_run(tmp_path / "late", settings=TARGET, seed=9, held_out=(UNTRAINED, UNTRAINED), **early)
    controlled, plain = write_seeds(tmp_path / "held", [0.5, 0.5], TARGET), write_seeds(tmp_path / "plain", [0.1, 0.1])
    summary = summarize([*plain, *controlled, running])
    assert summary["comparisons"] == summarize([*plain, *controlled])["comparisons"]
    assert "not in the results: `late`" in summary["answer"]["details"][-1]


def test_seed_stopped_by_callback_is_included_and_named(tmp_path):
    stopped = write_run(tmp_path / "early", seed=9, held_out=(UNTRAINED, DIVERSE), status="stopped", max_steps=30)
    summary = summarize([*write_seeds(tmp_path / "plain", [0.1, 0.1]), stopped])
    assert "early" in summary["groups"][0]["held_out"][0]["runs"]
    assert summary["answer"]["details"][-1].endswith("counted with the last evaluation: `early`.")


def test_answer_reports_gain_in_format_reward_only(tmp_path):
    pairs = ((0, UNTRAINED), (30, DIVERSE))
    extra = [
        make_eval_record(step, format_reward + UNTRAINED, form=format_reward, accuracy=UNTRAINED)
        for step, format_reward in pairs
    ]
    for name, settings in (("plain", {}), ("held", TARGET)):
        write_run(tmp_path / name, settings=settings, extra=extra)
    answer = summarize([tmp_path])["answer"]
    assert answer["headline"] == "These runs cannot tell `held` from `plain` on held-out prompts."
    assert answer["details"][1] == "The conclusion is the same for `form` and `accuracy`."
    assert "did not clearly raise `accuracy` on `eval` with `held` and `plain`" in answer["details"][-1]


def test_group_in_progress_is_compared_at_latest_common_step(tmp_path):
    plain = write_run(tmp_path / "plain", held_out=(UNTRAINED, DIVERSE), extra=[make_eval_record(6, UNTRAINED)])
    for steps, expected in ((6, {"pass@1": 0.395, "pass@8": 0.08}), (7, {})):
        options = {"settings": TARGET, "status": None, "max_steps": 30, "held_out": (UNTRAINED, SATURATED)}
        [comparison] = summarize([plain, write_run(tmp_path / str(steps), STEADY[:steps], **options)])["comparisons"]
        assert {k: difference["value"] for k, difference in comparison["differences"].items()} == pytest.approx(
            expected
        )
        assert ("so far, at step 6" if expected else "no evaluation at the same") in comparison["conclusion"]


def test_runs_with_different_prompts_or_rewards_are_not_compared(tmp_path):
    plain = write_run(tmp_path / "plain", held_out=(UNTRAINED, SATURATED))
    other_prompts = write_run(
        tmp_path / "a", extra=[make_eval_record(30, DIVERSE, prompts=[f"x{n}" for n in range(100)])]
    )
    reweighted = write_run(tmp_path / "b", held_out=(UNTRAINED, DIVERSE), config={"reward_weights": [2.0]})
    untrained = write_run(tmp_path / "c", held_out=[UNTRAINED])
    reasons = {
        other_prompts: "different prompts",
        reweighted: "different functions or weights",
        untrained: "second half",
    }
    for other, reason in reasons.items():
        summary = summarize([plain, other])
        assert not summary["comparisons"][0]["differences"]
        assert reason in summary["answer"]["details"][0]


def test_seeds_with_separate_held_out_prompts_are_compared(tmp_path):
    runs = []
    for name, settings, success_rate in (("plain", {}, 0.1), ("held", TARGET, 0.6)):
        for seed in range(3):
            last = make_eval_record(30, sample_rewards(success_rate, seed), prompts=[f"{seed}-{n}" for n in range(100)])
            runs.append(write_run(tmp_path / f"{name}{seed}", settings=settings, seed=seed, extra=[last]))
    difference = summarize(runs)["comparisons"][0]["differences"]["pass@1"]
    assert difference["low"] < 0.5 < difference["high"] and difference["excludes_zero"] and difference["covers_prompts"]


def test_every_dataset_and_reward_function_is_compared_at_common_k(tmp_path):
    runs = []
    for name, settings, correct in (("plain", {}, SATURATED[:, :6]), ("held", TARGET, DIVERSE)):
        extra = [
            make_eval_record(30, correct + 1, f"eval_{part}", form=correct * 0 + 1, accuracy=correct) for part in "ab"
        ]
        runs.append(write_run(tmp_path / name, settings=settings, extra=extra))
    actual = [(c["dataset"], c["reward_function"], *c["differences"]) for c in summarize(runs)["comparisons"]]
    assert actual == [
        (f"eval_{part}", name, "pass@1", "pass@4") for part in "ab" for name in (None, "form", "accuracy")
    ]


def test_command_writes_summary_json_and_rejects_other_files(tmp_path, capsys):
    runs = write_seeds(tmp_path / "plain", [0.1, 0.2]) + write_seeds(tmp_path / "held", [0.5, 0.6], TARGET)
    command = ["report", *map(str, runs), "--json"]
    for _ in range(2):
        assert main([*command, str(tmp_path / "figures.json")]) == 0
    assert json.loads((tmp_path / "figures.json").read_text()) == summarize(runs)
    (tmp_path / "config.json").write_text('{"version": 1}')
    for name, cause in (("config.json", "is not a report's JSON"), ("figures.txt", "not a JSON file name")):
        assert main([*command, str(tmp_path / name)]) == 2
        assert cause in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == '{"version": 1}'
