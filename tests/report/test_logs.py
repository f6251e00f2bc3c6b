"""Loading runs for the report: run logs, upstream TRL's trainer states, and invalid input."""

import gc
import json
import math

import pytest

from trl_entropy.monitoring import runlog
from trl_entropy.report import summarize, write_report
from trl_entropy.report.loading import load_runs

from ..fixtures import CHECKPOINT_RUNS, VERSION_1_DIRECTORY, VERSION_2_DIRECTORY
from .logs import DIVERSE, UNTRAINED, write_run


def get_metric_by_step(run, name):
    return dict(zip(*run.get_series(name), strict=True))


def write_log(directory, records=(), settings=None):
    path = directory / runlog.FILE_NAME
    runlog.start(path, {"step": 0, "model": "tiny-model", "settings": settings or {}})
    runlog.append(path, list(records))
    return directory


def make_step_record(number, **metrics):
    return {"kind": "step", "step": number, "metrics": metrics}


def write_trainer_state(directory, history):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return directory


def test_log_with_truncated_last_line_loads(tmp_path):
    path = (
        write_log(
            tmp_path,
            [make_step_record(1, entropy=2.0), make_step_record(2, entropy=1.5), make_step_record(3, entropy=1.0)],
        )
        / runlog.FILE_NAME
    )
    path.write_bytes(path.read_bytes()[:-9])
    assert get_metric_by_step(load_runs([tmp_path])[0], "entropy") == {1: 2.0, 2: 1.5}


def test_upstream_run_loads_from_latest_complete_checkpoint(tmp_path):
    history = [
        {"step": 10, "entropy": 2.0, "reward": math.nan},
        {"step": 20, "entropy": 1.0, "reward": 0.5},
        {"step": 20, "eval_reward": 0.4, "eval_entropy": 0.9, "eval_rewards/exact_reward/mean": 7.0},
        {"step": 20, "eval_hard_reward": 0.1, "eval_hard_entropy": None},
    ]
    write_trainer_state(tmp_path / "upstream/checkpoint-9", history[:1])
    write_trainer_state(tmp_path / "upstream/checkpoint-20", history)
    (tmp_path / "upstream/checkpoint-30").mkdir()
    [run] = load_runs([tmp_path / "upstream"])
    assert (run.name, run.from_trainer_state, run.last_step) == ("upstream", True, 20)
    assert (get_metric_by_step(run, "entropy"), get_metric_by_step(run, "reward")) == ({10: 2.0, 20: 1.0}, {20: 0.5})
    actual = {name: evaluation[:2] for name, [evaluation] in run.evaluations.items()}
    assert actual == {"eval": (20, {"reward": 0.4, "entropy": 0.9}), "eval_hard": (20, {"reward": 0.1})}


def test_checkpoint_before_last_step_is_in_progress(tmp_path):
    history = [{"step": step, "entropy": 2.0} for step in range(1, 14)]
    for last, status in (([], "running"), ([{"step": 13, "train_runtime": 1.0}], "stopped")):
        state = {"log_history": history + last, "global_step": 13, "max_steps": 120}
        (tmp_path / "trainer_state.json").write_text(json.dumps(state))
        assert load_runs([tmp_path])[0].status == status


def test_report_reads_version_1_logs_and_trainer_states(tmp_path):
    state = VERSION_1_DIRECTORY / "target/checkpoint-3/trainer_state.json"
    checkpoint_runs = [path for path in CHECKPOINT_RUNS if path.parent == VERSION_1_DIRECTORY]
    new = write_run(tmp_path / "new", held_out=(UNTRAINED, DIVERSE))
    runs = [VERSION_1_DIRECTORY / "log-plain", VERSION_1_DIRECTORY / "log-held", new, state, *checkpoint_runs]
    write_report(runs, tmp_path / "report.html", tmp_path / "report.json")
    summary = json.loads((tmp_path / "report.json").read_text())
    plain, controlled, *_ = summary["runs"]
    assert len(summary["groups"]) == len(runs)
    assert [run["status"] for run in summary["runs"]] == ["finished"] * 3 + ["running"] + ["finished"] * len(
        checkpoint_runs
    )
    assert (plain["step"], plain["verdict"]["label"], len(plain["alarms"])) == (40, "Collapsed", 1)
    assert controlled["evaluations"][0] == {"dataset": "eval", "reward_function": None, "step": 10, "pass@1": 4.3125}
    assert summary["groups"][0]["entropy_location"]["from_samples"]


def test_report_reads_version_2_logs(tmp_path):
    logs = [VERSION_2_DIRECTORY / f"log-{name}" for name in ("plain", "target", "auto")]
    page = write_report(logs, tmp_path / "report.html", tmp_path / "report.json").read_text(encoding="utf-8")
    summary = json.loads((tmp_path / "report.json").read_text())
    assert "corrupt" not in page
    assert [run["entropy"]["course"] for run in summary["runs"]] == ["Collapsed", "Held", "Committed"]
    assert [comparison["baseline"] for comparison in summary["comparisons"]] == ["log-plain"] * 2
    for log, run, group in zip(logs, summary["runs"], summary["groups"], strict=True):
        evaluations = [record for record in runlog.read(log / runlog.FILE_NAME) if record["kind"] == "eval"]
        assert (run["status"], run["step"], len(evaluations)) == ("finished", 40, 5)
        assert [item["pass@4"] for item in run["evaluations"]] == [item["metrics"]["pass@4"] for item in evaluations]
        assert group["held_out"][0]["prompts"] == 4 and not group["entropy_location"]["from_samples"]


def test_report_reads_checkpoint_runs_of_both_versions(tmp_path):
    write_report(CHECKPOINT_RUNS, tmp_path / "report.html", tmp_path / "report.json")
    runs = json.loads((tmp_path / "report.json").read_text())["runs"]
    assert [(run["status"], run["step"]) for run in runs] == [("finished", 6)] * len(CHECKPOINT_RUNS)


@pytest.mark.parametrize("directory", [VERSION_1_DIRECTORY / "log-held", VERSION_2_DIRECTORY / "log-target"])
def test_incomplete_released_log_is_in_progress(directory, tmp_path):
    records = runlog.read(directory / runlog.FILE_NAME)
    runlog.append(tmp_path / runlog.FILE_NAME, [record for record in records if record["step"] <= 13])
    assert summarize([tmp_path])["runs"][0]["verdict"]["label"] == "In progress"


def test_corrupt_records_are_skipped_and_counted(tmp_path):
    mismatched_sample = {"kind": "sample", "step": 1, "prompt": "", "tokens": ["a", "b"], "entropy": [1]}
    path = (
        write_log(tmp_path, [make_step_record(1, entropy=2.0), mismatched_sample, {"kind": "step", "step": 2}])
        / runlog.FILE_NAME
    )
    path.write_text(path.read_text() + "not JSON\n" + json.dumps(make_step_record(3, entropy=1.0)))
    assert get_metric_by_step(load_runs([tmp_path])[0], "entropy") == {1: 2.0, 3: 1.0}
    assert "has 3 corrupt records" in write_report([tmp_path], tmp_path / "report.html").read_text(encoding="utf-8")


def test_run_log_takes_precedence_over_trainer_state(tmp_path):
    write_trainer_state(
        write_log(tmp_path, [make_step_record(1, entropy=2.0)]), [{"step": 1, "entropy": 9.0, "entropy/p50": 9.0}]
    )
    assert get_metric_by_step(load_runs([tmp_path])[0], "entropy") == {1: 2.0}


def test_run_names_are_shortest_unique_suffixes(tmp_path, monkeypatch):
    logs = [write_log(tmp_path / name) for name in ("a/x/run", "b/x/run", "y/run", "solo")]
    states = [write_trainer_state(tmp_path / f"upstream/checkpoint-{number}", [{"step": 1}]) for number in (1, 2)]
    monkeypatch.chdir(tmp_path / "solo")
    runs = load_runs([*logs[:3], ".", logs[3] / runlog.FILE_NAME, *states])
    names = [
        "a/x/run",
        "b/x/run",
        "y/run",
        "solo",
        "checkpoint-1/trainer_state.json",
        "checkpoint-2/trainer_state.json",
    ]
    assert [run.name for run in runs] == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "weights", "is not a run. Pass an output_dir"),
        ("config.json", '{"model_type": "llama"}', "is not a complete trainer_state.json"),
        ("trainer_state.json", '{"log_history": [{"st', "or an earlier checkpoint"),
        ("trainer_state.json", '{"log_history": []}', "contains no records"),
        (runlog.FILE_NAME, "", "contains no records"),
        (runlog.FILE_NAME, '{"kind": "run", "step": 0, "version": 99}', "Upgrade trl_entropy"),
        ("data.jsonl", '{"prompt": "a"}\n{"prompt": "b"}', "is not a run log"),
        (runlog.FILE_NAME, '{"kind": "step", "step": 3, "metrics": {"reward": "high"}}', "is corrupt"),
    ],
)
def test_report_rejects_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        write_report([tmp_path / name], tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()
    assert gc.isenabled()


def test_report_rejects_missing_or_empty_directory(tmp_path):
    with pytest.raises(ValueError, match="one or more runs"):
        load_runs([])
    with pytest.raises(ValueError, match="nowhere does not exist"):
        load_runs([tmp_path / "nowhere"])
    with pytest.raises(ValueError, match="an upstream TRL run needs a saved checkpoint"):
        load_runs([tmp_path])


def test_parent_directory_expands_to_its_runs(tmp_path):
    for name in ("plain", "held"):
        write_log(tmp_path / name)
    (tmp_path / "notes").mkdir()
    assert [run.name for run in load_runs([tmp_path / "plain", tmp_path])] == ["plain", "held"]


def test_report_rejects_invalid_output_and_preserves_log(tmp_path):
    log = write_log(tmp_path) / runlog.FILE_NAME
    before = log.read_bytes()
    with pytest.raises(ValueError, match="not an HTML file name"):
        write_report([tmp_path], log)
    with pytest.raises(ValueError, match="Choose another output path"):
        write_report([tmp_path], log / "report.html")
    assert log.read_bytes() == before
