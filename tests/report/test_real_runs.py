"""Reports on real training runs, and the effect of following their advice. tests/monitoring tests the alarms'."""

import math
import re
from ast import literal_eval
from statistics import fmean

import pytest
from transformers import TrainerCallback

from trl_entropy.report import summarize, write_report
from trl_entropy.report.loading import load_runs

from ..support.models import make_tiny_model
from ..support.training import make_rollouts, make_trainer
from .training import EVAL_OPTIONS, make_dataset, make_policy, remainder_reward, train_run

LOWER_RATE_ADVICE = "a tenth of the `learning_rate`"


def read_verdict(directory):
    return summarize([directory])["runs"][0]["verdict"]


class AfterStepCallback(TrainerCallback):
    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def test_advice_after_costly_collapse_improves_model(tmp_path):
    train_run(tmp_path / "before", learning_rate=0.1, **EVAL_OPTIONS)
    verdict = read_verdict(tmp_path / "before")
    assert verdict["label"] == "Costly collapse"
    assert 'Set `entropy_control="auto"`' in verdict["advice"] and LOWER_RATE_ADVICE in verdict["advice"]

    train_run(tmp_path / "after", learning_rate=0.01, entropy_control="auto", **EVAL_OPTIONS)
    summary = summarize([tmp_path / "before", tmp_path / "after"])
    assert summary["runs"][1]["verdict"]["tone"] == "good"
    assert all(item["low"] > 0 for item in summary["comparisons"][0]["differences"].values())


@pytest.mark.parametrize(
    ("options", "advice", "advised_options", "min_gain"),
    [
        ({"learning_rate": 0.3}, LOWER_RATE_ADVICE, {"learning_rate": 0.03}, 0.3),
        ({"learning_rate": 0.1}, LOWER_RATE_ADVICE, {"learning_rate": 0.01}, 0.3),
        ({"learning_rate": 0.05, "entropy_target": 0.01}, "Remove `entropy_target`", {"entropy_target": None}, 0.03),
    ],
)
def test_advice_after_costly_collapse_under_auto_improves_pass_at_k(
    options, advice, advised_options, min_gain, tmp_path
):
    """Average over seeds, because a single run diverges under the rounding of a different CPU."""
    gains = []
    for seed in range(8 if "entropy_target" in options else 4):
        settings = EVAL_OPTIONS | options | {"entropy_control": "auto", "eval_steps": 30, "seed": seed}
        train_run(tmp_path / "before", **settings).save_state()
        assert "target of" not in read_verdict(tmp_path / "before/trainer_state.json")["finding"]
        verdict = read_verdict(tmp_path / "before")
        if verdict["label"] == "Costly collapse":
            assert advice in verdict["advice"]
            train_run(tmp_path / "after", **settings | advised_options)
            summary = summarize([tmp_path / "before", tmp_path / "after"])
            assert not summary["runs"][1]["alarms"]
            gains.append(summary["comparisons"][0]["differences"]["pass@8"]["value"])
    assert len(gains) >= 2 and fmean(gains) > min_gain


def test_advice_after_regression_prevents_it(tmp_path):
    weights = train_run(tmp_path / "start", learning_rate=0.01, max_steps=25).model.state_dict()
    verdicts = []
    for learning_rate in (0.05, 0.005):
        model = make_policy()
        model.load_state_dict(weights)
        options = EVAL_OPTIONS | {"max_steps": 5, "eval_steps": 5, "max_completion_length": 3}
        train_run(tmp_path / "run", model, learning_rate=learning_rate, **options)
        verdicts.append(read_verdict(tmp_path / "run"))
    assert verdicts[0]["label"] == "Worse" and LOWER_RATE_ADVICE in verdicts[0]["advice"]
    assert verdicts[1]["tone"] in ("good", "none")


def test_settings_suggested_by_page_produce_verdict_and_held_out_results(tmp_path):
    train_run(tmp_path, max_steps=2)
    assert read_verdict(tmp_path)["advice"] == "Raise `max_steps`."
    page = write_report([tmp_path], tmp_path / "report.html").read_text(encoding="utf-8")
    settings = {name: literal_eval(value) for name, value in re.findall(r'"setting">(\w+)=([^<]+)<', page)}
    train_run(tmp_path, max_steps=10, **settings)
    summary = summarize([tmp_path])
    assert summary["runs"][0]["verdict"]["label"] != "Too short"
    assert summary["groups"][0]["held_out"][0]["prompts"] == 36


def test_trained_seeds_are_grouped_and_match_trainer_metrics(tmp_path):
    def even(completion_ids, **_):
        return [float(ids[0] % 2 == 0) for ids in completion_ids]

    datasets = {"five": make_dataset([60]).take(5), "more": make_dataset([61, 62])}
    options = EVAL_OPTIONS | {"max_steps": 2, "eval_steps": 2, "per_device_eval_batch_size": 32}
    logged = {}
    for control in (None, "target"):
        for seed in (1, 2):
            directory = tmp_path / f"{control}-{seed}"
            trainer = train_run(
                directory, None, [remainder_reward, even], datasets, entropy_control=control, seed=seed, **options
            )
            logged[directory] = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    summary = summarize(list(logged))
    assert [group["name"] for group in summary["groups"]] == ["plain GRPO", "entropy_control=target"]
    assert len(summary["comparisons"]) == 6
    assert summary["answer"]["headline"].startswith("For `eval_five`: These runs cannot tell")
    for result in summary["groups"][0]["held_out"]:
        function = f"rewards/{result['reward_function']}/" if result["reward_function"] else ""
        expected = [metrics[f"{result['dataset']}_{function}pass@4"] for metrics in list(logged.values())[:2]]
        assert result["last_by_run"]["pass@4"] == pytest.approx(expected, rel=1e-5)
        assert result["prompts"] == (5 if result["dataset"] == "eval_five" else 12)
    [run] = load_runs([directory])
    assert run.get_series("rewards/even/mean").values.mean() == pytest.approx(
        fmean(entry["rewards/even/mean"] for entry in trainer.state.log_history if "rewards/even/mean" in entry)
    )
    attribution = summary["groups"][0]["entropy_location"]
    assert not attribution["from_samples"] and attribution["late"]["position_shares"] == pytest.approx([1], rel=1e-3)


def test_report_during_training_is_in_progress(tmp_path):
    verdicts = []
    callback = AfterStepCallback(6, lambda: verdicts.append(read_verdict(tmp_path)))
    train_run(tmp_path, callbacks=[callback], max_steps=8, entropy_control="target")
    assert (verdicts[0]["label"], verdicts[0]["advice"]) == ("In progress", "")
    assert "step 6 of 8" in verdicts[0]["finding"]
    assert summarize([tmp_path])["runs"][0]["status"] == "finished"


@pytest.mark.parametrize(("upstream", "step"), [(False, 5), (False, 8), (True, 5)])
def test_nan_weights_are_reported(tmp_path, upstream, step):
    model = make_tiny_model()
    trainer = make_trainer(model, make_rollouts(1), tmp_path, upstream, batch=4, max_steps=8, learning_rate=0)
    trainer.add_callback(AfterStepCallback(step, lambda: model.lm_head.weight.data.fill_(math.nan)))
    trainer.train()
    trainer.save_state()
    verdict = read_verdict(tmp_path)
    assert verdict["label"] == "Not finite"
    assert f"at step {min(step + 1, 8)}." in verdict["finding"]


@pytest.mark.parametrize(("upstream", "options"), [(False, {}), (False, {"entropy_control": "target"}), (True, {})])
def test_truncation_starting_mid_run_is_reported(tmp_path, upstream, options):
    rollouts = make_rollouts(1, completion=(2, 5))
    options = options | {"batch": 4, "max_steps": 13, "learning_rate": 0, "mask_truncated_completions": True}
    trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, upstream, **options)
    trainer.add_callback(AfterStepCallback(8, lambda: [row.completion.append(5) for row in rollouts]))
    trainer.train()
    trainer.save_state()
    verdict = read_verdict(tmp_path)
    assert verdict["label"] == "Truncated"
    assert "Since step 9, up to 100%" in verdict["finding"]


def test_upstream_run_reports_every_dataset(tmp_path):
    datasets = {"easy": make_dataset([60]), "hard": make_dataset([61])}
    options = {"max_steps": 5, "logging_steps": 5, "entropy_coef": 0.01, "eval_strategy": "steps", "eval_steps": 5}
    trainer = train_run(tmp_path, held_out=datasets, upstream=True, **options)
    trainer.save_state()
    logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    [run] = summarize([tmp_path])["runs"]
    assert {item["dataset"]: item["pass@1"] for item in run["evaluations"]} == {
        f"eval_{name}": logged[f"eval_{name}_reward"] for name in datasets
    }
    assert run["verdict"]["label"] == "Too short" and "lower `logging_steps`" in run["verdict"]["advice"]
    train_run(tmp_path, held_out=datasets, upstream=True, **options | {"logging_steps": 1}).save_state()
    assert read_verdict(tmp_path)["tone"] != "bad" and read_verdict(tmp_path)["label"] != "Too short"
