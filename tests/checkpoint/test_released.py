"""Checkpoints of past releases resume with their complete state, and end where the uninterrupted runs ended."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ..fixtures import CHECKPOINT_RUNS, VERSION_1_DIRECTORY, format_fixture_id, make_fixture_trainer
from ..support.training import compute_max_relative_error, get_logged_values

# Float32 kernels round differently across instruction sets and torch versions.
TOLERANCE = 1e-3
COMPARED_METRICS = {"entropy", "entropy_coef", "entropy/control", "entropy/target", "replay/size", "replay/token_share"}
COMPARED_STATE_KEYS = ("controller", "reward_scales", "rows_sampled", "micro_step", "replay_rows")


def read_step_records(run_directory):
    records = map(json.loads, (run_directory / "_entropy_log.jsonl").read_text(encoding="utf-8").splitlines())
    return [record for record in records if record["kind"] == "step"]


def flatten_json(value, path=""):
    if not isinstance(value, dict | list):
        return {} if value is None else {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in flatten_json(item, f"{path}/{key}").items()}


def read_entropy_state(checkpoint_directory):
    state = json.loads((checkpoint_directory / "entropy_state.json").read_bytes())
    return flatten_json({key: state[key] for key in COMPARED_STATE_KEYS})


def read_replay_buffer(checkpoint_directory):
    path = checkpoint_directory / "entropy_replay.safetensors"
    return load_file(path) if path.exists() else {}


@pytest.mark.parametrize("fixture", CHECKPOINT_RUNS, ids=format_fixture_id)
def test_released_checkpoint_resumes_to_uninterrupted_result(fixture, tmp_path, caplog):
    run_directory = shutil.copytree(fixture, tmp_path / fixture.name)
    trainer = make_fixture_trainer(fixture.name, run_directory, save_strategy="steps", save_steps=3)
    trainer.train(resume_from_checkpoint=True)
    assert not [record.message for record in caplog.records if record.name.startswith("trl_entropy")]

    initial_weights = load_file(fixture / "checkpoint-3/model.safetensors")
    actual_update, expected_update = (
        {name: weights[name] - initial_weights[name] for name in initial_weights}
        for weights in (trainer.model.state_dict(), load_file(fixture / "final_weights.safetensors"))
    )
    assert compute_max_relative_error(actual_update, expected_update) < TOLERANCE

    expected_steps = read_step_records(fixture)
    for metric in expected_steps[-1]["metrics"].keys() & COMPARED_METRICS:
        expected = [step["metrics"][metric] for step in expected_steps]
        assert get_logged_values(trainer, metric) == pytest.approx(expected, rel=TOLERANCE)
    assert [step["step"] for step in read_step_records(run_directory)] == [1, 2, 3, 4, 5, 6]

    if fixture.parent != VERSION_1_DIRECTORY:
        actual, expected = run_directory / "checkpoint-6", fixture / "final_state"
        assert read_entropy_state(actual) == pytest.approx(read_entropy_state(expected), rel=TOLERANCE, abs=1e-6)
        torch.testing.assert_close(read_replay_buffer(actual), read_replay_buffer(expected), rtol=TOLERANCE, atol=1e-5)
