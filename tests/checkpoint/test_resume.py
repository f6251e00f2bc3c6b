"""A resumed run reproduces the uninterrupted run, and warns of any state that it cannot restore."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from trl_entropy.checkpoint import files as checkpoint
from trl_entropy.checkpoint.discovery import find_last_checkpoint
from trl_entropy.checkpoint.rollout_files import load_rollouts, save_rollouts
from trl_entropy.monitoring import runlog
from trl_entropy.report.loading import load_runs
from trl_entropy.trl_adapter.batch_format import pad_rollouts, unpad_batch

from ..monitoring.support import read_records
from ..support.models import make_tiny_model
from ..support.training import get_logged_values, make_rollouts, make_sampling_trainer, make_trainer

TARGET = {"entropy_control": "target", "entropy_target": 4.0}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_target": 4.5, "entropy_coef_delta": 0.05}
REPLAY = {"replay_buffer_class": "SSRReplayBuffer"}
SAVING = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}


def train_with_sampling(output_dir, resume=None, **options):
    def reward_multiples_of_6(completion_ids, **_):
        return [float(ids[0] % 6 == 0) for ids in completion_ids]

    trainer = make_sampling_trainer(
        make_tiny_model(), output_dir, reward_multiples_of_6, **{"batch": 8, "accumulation": 2} | SAVING | options
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def read_step_records(output_dir):
    return read_records(output_dir, "step")


@pytest.mark.parametrize(
    "options",
    [
        ADAPTIVE,
        {"entropy_coef": 0.1, "entropy_coef_final": 0.0},
        {"entropy_control": "target", "entropy_target_ratio": 1.0, "entropy_target_final": 4.2},
        TARGET | REPLAY | {"clip_cov_ratio": 0.05, "top_entropy_quantile": 0.5},
        TARGET | REPLAY | {"num_iterations": 2, "kl_cov_ratio": 0.05},  # saved between two uses of a rollout
        TARGET | {"steps_per_generation": 4},
    ],
)
def test_resumed_run_is_bit_identical_to_uninterrupted_run(options, tmp_path):
    options = options | {"eval_strategy": "steps", "eval_steps": 3}
    uninterrupted = train_with_sampling(tmp_path / "uninterrupted", **options)
    resumed = train_with_sampling(
        tmp_path / "resumed", tmp_path / "uninterrupted/checkpoint-3", activation_memory_gb=0, **options
    )
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert get_logged_values(resumed, "entropy_coef") == get_logged_values(uninterrupted, "entropy_coef")
    assert len(set(get_logged_values(uninterrupted, "entropy_coef"))) > 2
    assert "replay_buffer_class" not in options or any(get_logged_values(resumed, "replay/token_share")[3:])
    assert read_step_records(tmp_path / "resumed") == read_step_records(tmp_path / "uninterrupted")


@pytest.mark.parametrize("first_is_upstream", [True, False])
def test_adaptive_checkpoints_are_interchangeable_with_upstream(first_is_upstream, tmp_path, caplog):
    for upstream, resume in ((first_is_upstream, None), (not first_is_upstream, str(tmp_path / "checkpoint-3"))):
        trainer = make_trainer(
            make_tiny_model(), make_rollouts(), tmp_path, upstream, learning_rate=1e-3, **SAVING, **ADAPTIVE
        )
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.entropy_coef == pytest.approx(0.3)
    assert "holds no state" not in caplog.text


@pytest.mark.parametrize(("options", "start"), [(ADAPTIVE, "`entropy_coef=0.0`"), (TARGET | REPLAY, "no bonus")])
def test_missing_state_logs_warning(options, start, tmp_path, caplog):
    train_with_sampling(tmp_path, **options)
    for path in (tmp_path / "checkpoint-3").glob("entropy_*"):
        path.unlink()
    train_with_sampling(tmp_path, tmp_path / "checkpoint-3", **options)
    assert "holds no state for this entropy controller" in caplog.text and start in caplog.text
    assert ("replay starts empty" in caplog.text) == ("replay_buffer_class" in options)


def test_control_enabled_on_resume_uses_original_start_entropy(tmp_path):
    start = get_logged_values(train_with_sampling(tmp_path), "entropy")[0]
    controlled = train_with_sampling(
        tmp_path, tmp_path / "checkpoint-3", entropy_control="target", entropy_target_ratio=0.9
    )
    assert get_logged_values(controlled, "entropy/target") == pytest.approx([0.9 * start] * 3)


def test_incomplete_checkpoint_is_skipped(tmp_path):
    uninterrupted = train_with_sampling(tmp_path, **TARGET, **REPLAY)
    log = read_step_records(tmp_path)
    last = tmp_path / "checkpoint-6" / checkpoint.TRAINER_STATE_FILE
    last.write_bytes(last.read_bytes()[:100])
    with (tmp_path / runlog.FILE_NAME).open("a") as file:
        file.write('{"kind": "st')
    resumed = train_with_sampling(tmp_path, True, **TARGET, **REPLAY)
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert read_step_records(tmp_path) == log
    shutil.rmtree(tmp_path / "checkpoint-3")
    last.unlink()
    with pytest.raises(ValueError, match="no complete checkpoint"):
        train_with_sampling(tmp_path, True)


def test_changed_batch_size_warns_of_discarded_rollouts(tmp_path, caplog):
    options = TARGET | REPLAY | {"num_iterations": 2}
    train_with_sampling(tmp_path, **options)
    assert (
        train_with_sampling(tmp_path, tmp_path / "checkpoint-3", batch=4, accumulation=4, **options).state.global_step
        == 6
    )
    assert "rollouts in progress" in caplog.text and "holds no replay" not in caplog.text


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / checkpoint.STATE_FILE).write_text(json.dumps({"version": checkpoint.VERSION + 1}))
    with pytest.raises(ValueError, match="Upgrade trl_entropy"):
        checkpoint.load_state(tmp_path, {})


def test_rollouts_without_reference_logprobs_are_not_replayed_with_beta(tmp_path, caplog):
    options = SAVING | REPLAY | {"num_iterations": 2, "learning_rate": 1e-3, "batch": 8}
    make_trainer(make_tiny_model(), make_rollouts(zero_variance_groups=[2, 3]), tmp_path, **options).train()
    (model := make_tiny_model()).save_pretrained(tmp_path / "reference")
    model.config.name_or_path = str(tmp_path / "reference")
    trainer = make_trainer(model, make_rollouts(zero_variance_groups=[2, 3]), tmp_path, beta=0.1, **options)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert max(get_logged_values(trainer, "kl")) < 0.01
    assert "replay starts empty" in caplog.text and "rollouts in progress" in caplog.text


def test_mid_step_checkpoint_repeats_the_step(tmp_path):
    class SaveOnSignal(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                uninterrupted._save_checkpoint(uninterrupted.model, None)

    options = TARGET | REPLAY | {"num_iterations": 2, "max_steps": 6, "learning_rate": 0.01, "batch": 8}
    uninterrupted, resumed = (
        make_trainer(make_tiny_model(), make_rollouts(zero_variance_groups=[2]), tmp_path, **options) for _ in range(2)
    )
    uninterrupted.add_callback(SaveOnSignal())
    uninterrupted.train()
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())


def test_save_only_model_stores_no_rollouts(tmp_path):
    train_with_sampling(tmp_path, save_only_model=True, num_iterations=2, **REPLAY)
    assert [path.name for path in (tmp_path / "checkpoint-3").glob("entropy_*")] == [checkpoint.STATE_FILE]


def test_reused_output_dir_resumes_latest_run(tmp_path):
    uninterrupted = train_with_sampling(tmp_path / "separate", **TARGET)
    train_with_sampling(tmp_path / "reused", max_steps=9, learning_rate=0.03)
    train_with_sampling(tmp_path / "reused", max_steps=3, **TARGET)
    resumed = train_with_sampling(tmp_path / "reused", True, **TARGET)
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert read_step_records(tmp_path / "reused") == read_step_records(tmp_path / "separate")


def test_resume_copies_log_of_run_that_saved_checkpoint(tmp_path):
    train_with_sampling(tmp_path)
    first = read_step_records(tmp_path)
    train_with_sampling(tmp_path, max_steps=4, learning_rate=0.03, save_strategy="no")
    train_with_sampling(tmp_path, tmp_path / "checkpoint-3")
    assert read_step_records(tmp_path) == first


def test_resume_from_earlier_checkpoint_loses_no_record(tmp_path):
    train_with_sampling(tmp_path)
    first = read_step_records(tmp_path)
    train_with_sampling(tmp_path, tmp_path / "checkpoint-3", max_steps=5, temperature=2.0, save_strategy="no")
    assert read_step_records(tmp_path)[:3] == first[:3] and read_step_records(tmp_path)[3:] != first[3:5]
    train_with_sampling(tmp_path, tmp_path / "checkpoint-6", max_steps=7)
    assert read_step_records(tmp_path)[:6] == first
    logs = set(tmp_path.glob("*.jsonl"))
    train_with_sampling(tmp_path, True, max_steps=8)  # discards no record, so the old log is not kept
    assert set(tmp_path.glob("*.jsonl")) == logs and len(logs) == 3


def train_with_fixed_rollouts(output_dir, resume=None, **options):
    options = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01} | options
    trainer = make_trainer(make_tiny_model(), make_rollouts(zero_variance_groups=[3]), output_dir, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


UPSTREAM, UNLOGGED = {"upstream": True}, {"entropy_log": False}


@pytest.mark.parametrize("steps", [(2, 4), (4, 2)])
@pytest.mark.parametrize("run_options", [({}, UPSTREAM), ({}, UNLOGGED), (UPSTREAM, {}), (UPSTREAM, UNLOGGED)])
def test_latest_run_is_found_in_reused_and_copied_output_dir(run_options, steps, tmp_path):
    for options, count in zip(run_options, steps, strict=True):
        trainer = train_with_fixed_rollouts(tmp_path / "run", max_steps=count, **options)
        if count == 4:
            trainer.save_state()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for index, path in enumerate(sorted((tmp_path / "copy").rglob("*"))):
        os.utime(path, (index, index))
    for name in ("run", "copy"):
        (loaded_run,) = load_runs([tmp_path / name])
        assert loaded_run.last_step == steps[1] and bool(loaded_run.histograms) == (run_options[1] == {})
        assert find_last_checkpoint(tmp_path / name).name == f"checkpoint-{steps[1]}"


def test_checkpoint_overwritten_by_upstream_ignores_stale_state(tmp_path, caplog):
    train_with_fixed_rollouts(tmp_path, max_steps=2, **ADAPTIVE, **REPLAY)
    upstream = train_with_fixed_rollouts(
        tmp_path, max_steps=2, upstream=True, **ADAPTIVE | {"entropy_coef_delta": 0.001}
    )
    resumed = train_with_fixed_rollouts(tmp_path, True, max_steps=3, **ADAPTIVE, **REPLAY)
    assert get_logged_values(resumed, "entropy_coef")[-1] == pytest.approx(upstream.entropy_coef) == 0.002
    assert get_logged_values(resumed, "replay/token_share") == [0] and "replay starts empty" in caplog.text
    assert [record["step"] for record in read_step_records(tmp_path)] == [3]


def test_edited_trainer_state_settings_preserve_entropy_state(tmp_path, caplog):
    train_with_fixed_rollouts(tmp_path, max_steps=2, **TARGET, **REPLAY)
    path = tmp_path / "checkpoint-2" / checkpoint.TRAINER_STATE_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | {"save_steps": 1}))
    assert (
        get_logged_values(
            train_with_fixed_rollouts(tmp_path, True, max_steps=3, **TARGET, **REPLAY), "replay/token_share"
        )[-1]
        > 0
    )
    assert "holds no" not in caplog.text and "not from the last run" not in caplog.text


def test_repeated_resume_restores_upstream_adaptive_state(tmp_path):
    train_with_fixed_rollouts(tmp_path / "upstream", max_steps=2, upstream=True, **ADAPTIVE)
    trainer = train_with_fixed_rollouts(
        tmp_path / "resumed", str(tmp_path / "upstream/checkpoint-2"), max_steps=3, **ADAPTIVE
    )
    trainer.train(resume_from_checkpoint=str(tmp_path / "upstream/checkpoint-2"))
    assert get_logged_values(trainer, "entropy_coef")[-1] == pytest.approx(0.1)


def test_resume_warns_if_latest_run_has_no_checkpoint(tmp_path, caplog):
    train_with_fixed_rollouts(tmp_path, max_steps=2)
    train_with_fixed_rollouts(tmp_path, max_steps=1, save_strategy="no")
    train_with_fixed_rollouts(tmp_path, True, max_steps=3)
    assert "not from the last run logged" in caplog.text and len(read_step_records(tmp_path)) == 3


def test_moved_checkpoint_finds_log_in_output_dir(tmp_path):
    train_with_fixed_rollouts(tmp_path / "run", max_steps=2)
    shutil.move(tmp_path / "run/checkpoint-2", tmp_path / "moved")
    train_with_fixed_rollouts(tmp_path / "run", tmp_path / "moved", max_steps=3)
    assert [record["step"] for record in read_step_records(tmp_path / "run")] == [1, 2, 3]


def test_second_train_call_resets_controller_and_replay(tmp_path):
    trainer = train_with_sampling(tmp_path, entropy_control="target", entropy_target_ratio=0.99, **REPLAY)
    assert get_logged_values(trainer, "entropy/control")[-1]
    trainer.train()
    assert get_logged_values(trainer, "entropy/control")[0] == get_logged_values(trainer, "replay/token_share")[0] == 0
    assert get_logged_values(trainer, "entropy/target")[0] == pytest.approx(
        0.99 * get_logged_values(trainer, "entropy")[0]
    )


@pytest.mark.parametrize(
    ("is_iterable", "prompt_count", "options"),
    [
        (True, 4, {}),
        (True, 6, {"shuffle_dataset": True}),  # saved as the stream ends
        (True, 4, {"shuffle_dataset": True, "num_iterations": 2}),
        (True, 5, {"shuffle_dataset": True, "steps_per_generation": 1}),  # a short last step
        (True, 32, {}),
        (False, 5, {"shuffle_dataset": True, "steps_per_generation": 1}),
    ],
)
def test_resume_restores_dataset_position(is_iterable, prompt_count, options, tmp_path):
    def train_and_get_weights(output_dir, resume=None):
        trainer = make_sampling_trainer(
            make_tiny_model(num_hidden_layers=1), output_dir, batch=4, accumulation=2, **SAVING | options
        )
        data = Dataset.from_dict({"prompt": [f"w{n}" for n in range(2, 2 + prompt_count)]})
        trainer.train_dataset = data.to_iterable_dataset() if is_iterable else data
        trainer.accelerator.dataloader_config.dispatch_batches = False
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    uninterrupted = train_and_get_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(
        train_and_get_weights(tmp_path / "resumed", tmp_path / "uninterrupted/checkpoint-3"),
        uninterrupted,
        rtol=0,
        atol=0,
    )


def test_corrupt_file_is_named_and_can_be_deleted(tmp_path):
    options = TARGET | REPLAY | {"num_iterations": 2, "save_steps": 1}
    train_with_fixed_rollouts(tmp_path / "run", max_steps=1, **options)
    corruptions = [
        *((name, lambda data: data[: len(data) // 2]) for name in (checkpoint.REPLAY_FILE, checkpoint.STATE_FILE)),
        (checkpoint.ROLLOUTS_FILE.format(rank=0), lambda data: b""),
        (checkpoint.STATE_FILE, lambda data: b"[]"),
        (checkpoint.STATE_FILE, lambda data: data.replace(b"micro_step", b"mirco_step")),
        (checkpoint.STATE_FILE, lambda data: data.replace(b"signal_sum", b"singal_sum")),
    ]
    for index, (name, corrupt) in enumerate(corruptions):
        output_dir = shutil.copytree(tmp_path / "run", tmp_path / str(index))
        path = output_dir / "checkpoint-1" / name
        path.write_bytes(corrupt(path.read_bytes()))
        with pytest.raises(ValueError, match=rf"{index}.checkpoint-1.{name} is corrupt.*delete the file"):
            train_with_fixed_rollouts(output_dir, True, max_steps=2, **options)
        path.unlink()
        assert index > 2 or train_with_fixed_rollouts(output_dir, True, max_steps=2, **options).state.global_step == 2


def test_rollouts_round_trip_through_safetensors(tmp_path):
    batch = {
        "prompt_ids": np.array([[1, 5, 6], [7, 8, 9]]),
        "prompt_mask": np.array([[0, 1, 1], [1, 0, 1]]),
        "completion_ids": np.array([[3, 4, 1], [5, 6, 7]]),
        "completion_mask": np.array([[1, 1, 0], [1, 1, 1]]),
        "tool_mask": np.array([[1, 0.25, 1], [0, 1, 1]], np.float32),
        "advantages": np.array([[1, 2, 0], [3, 4, 5]], np.float32),
        "sampling_mask": np.array([[[3, -1], [4, 2], [-1, -1]], [[5, 2], [6, 2], [7, -1]]]),
        "difficulty": np.array([0.5, 0.25], np.float32),
    }
    save_rollouts(tmp_path / "rows", unpad_batch(batch, sampler_temperature=0.5))
    actual = pad_rollouts(load_rollouts(tmp_path / "rows"), 1, torch.device("cpu"))
    np.testing.assert_equal({key: actual[key].numpy() for key in batch}, batch)
    assert actual["sampler_temperature"].tolist() == [0.5, 0.5]
