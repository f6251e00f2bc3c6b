"""A failure to write the run log produces one warning, and training continues."""

import resource
import shutil
from contextlib import contextmanager

import pytest

from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.log_writer import LogWriter

from ..support.models import make_tiny_model
from ..support.training import make_rollouts, make_trainer
from .support import RunAfterStep


def train_with_actions(output_dir, actions=None, resume=None, **options):
    options = {"max_steps": 4, "learning_rate": 0.01, "batch": 4} | options
    trainer = make_trainer(make_tiny_model(), make_rollouts(groups=1, completion=(2, 5)), output_dir, **options)
    trainer.add_callback(RunAfterStep(actions or {}))
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.state.global_step == options["max_steps"]


def read_step_numbers(path, on_corrupt_line=None):
    return [record["step"] for record in runlog.read(path, on_corrupt_line) if record["kind"] == "step"]


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("trl_entropy.monitoring")]


@contextmanager
def file_size_limit():
    """Yield a setter for the file size limit. Writes past it are truncated and then fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size=limits[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_temporarily_full_disk_loses_no_record(tmp_path, caplog, capsys):  # capsys keeps output off the disk
    path = tmp_path / runlog.FILE_NAME
    with file_size_limit() as limit:
        train_with_actions(tmp_path, {1: lambda: limit(path.stat().st_size + 50), 3: limit})
    (warning,) = get_warnings(caplog)
    assert "Cannot write the run log" in warning and read_step_numbers(path) == [1, 2, 3, 4]


@pytest.mark.parametrize("max_bytes", [0, 10])
def test_full_disk_at_start_preserves_previous_log(max_bytes, tmp_path, caplog):
    LogWriter(tmp_path).start_log({"step": 0, "stamp": 1})
    previous_log, writer = (tmp_path / runlog.FILE_NAME).read_bytes(), LogWriter(tmp_path)
    with file_size_limit() as limit:
        limit(max_bytes)
        writer.start_log({"step": 0, "stamp": 2})
        writer.append_records([{"kind": "step", "step": 1}])
    writer.append_records([{"kind": "step", "step": 2}])
    assert len(get_warnings(caplog)) == 1 and read_step_numbers(tmp_path / runlog.FILE_NAME) == [1, 2]
    assert (tmp_path / "_entropy_log.1.jsonl").read_bytes() == previous_log


def test_removed_output_dir_gets_new_log(tmp_path, caplog):
    train_with_actions(tmp_path / "run", {2: lambda: shutil.rmtree(tmp_path / "run")})
    (warning,) = get_warnings(caplog)
    path = tmp_path / "run" / runlog.FILE_NAME
    assert "was removed" in warning and read_step_numbers(path) == [3, 4] and runlog.read(path)[0]["kind"] == "run"


def test_file_at_output_dir_path_is_not_overwritten(tmp_path, caplog):
    def replace_with_file():
        shutil.rmtree(tmp_path / "run")
        (tmp_path / "run").write_text("mine")

    train_with_actions(tmp_path / "run", {2: replace_with_file})
    assert len(get_warnings(caplog)) == 1 and (tmp_path / "run").read_text() == "mine"


@pytest.mark.parametrize(
    "corrupt_line",
    [b'{"kind":"st', b"\0\0\xff", b"[1]", b'{"kind":"step","step":"x"}', b'{"kind":"run","step":0,"version":[]}'],
)
def test_resume_skips_corrupt_line(corrupt_line, tmp_path, caplog):
    path, saving = tmp_path / runlog.FILE_NAME, {"save_strategy": "steps", "save_steps": 3}
    train_with_actions(tmp_path, **saving)
    lines = path.read_bytes().splitlines()
    lines[next(index for index, line in enumerate(lines) if b'"kind":"step","step":2' in line)] = corrupt_line
    path.write_bytes(corrupt := b"\n".join(lines) + b"\n")
    train_with_actions(tmp_path, resume=str(tmp_path / "checkpoint-3"), **saving)
    (warning,) = get_warnings(caplog)
    assert "is corrupt" in warning and read_step_numbers(path) == [1, 3, 4]
    assert (tmp_path / "_entropy_log.1.jsonl").read_bytes() == corrupt


def test_log_edited_during_run_is_continued(tmp_path):
    path, corrupt = tmp_path / runlog.FILE_NAME, []
    train_with_actions(tmp_path, {2: lambda: path.write_bytes(b"\n" + path.read_bytes() + b"a note")})
    assert read_step_numbers(path, corrupt.append) == [1, 2, 3, 4] and len(corrupt) == 1


@pytest.mark.parametrize("resume", [None, True])
def test_concurrent_runs_in_one_directory_write_separate_logs(resume, tmp_path, caplog):
    def train_second_run():
        train_with_actions(tmp_path, resume=resume, max_steps=6)

    train_with_actions(tmp_path, {3: train_second_run}, save_strategy="steps", save_steps=2)
    assert read_step_numbers(tmp_path / runlog.FILE_NAME) == [1, 2, 3, 4, 5, 6]
    assert read_step_numbers(tmp_path / "_entropy_log.1.jsonl") == [1, 2, 3, 4]
    (warning,) = get_warnings(caplog)
    assert "Another run has started" in warning


def test_logs_of_equal_size_are_distinguished_by_run_id(tmp_path):
    writers = [LogWriter(tmp_path) for _ in range(3)]
    for stamp, writer in enumerate(writers):
        writer.start_log({"step": 0, "stamp": stamp})
    for _ in range(2):
        for stamp, writer in enumerate(writers):
            writer.append_records([{"kind": "step", "step": stamp}])
    logs = [runlog.read(path) for path in tmp_path.iterdir()]
    assert sorted((run["stamp"], one["step"], two["step"]) for run, one, two in logs) == [(n, n, n) for n in range(3)]
