"""Killed processes, non-finite steps and long runs."""

import gc
import math
import multiprocessing
import os
import signal

import pytest
import torch
from transformers import Trainer, TrainerCallback

from .checkpoint.test_resume import REPLAY, TARGET, read_step_records, train_with_sampling
from .support.models import make_tiny_model
from .support.scenarios import ALL_METHODS
from .support.training import make_rollouts, make_sampling_trainer, make_trainer


def train_until_killed(output_dir, method, step):
    original = getattr(Trainer, method)

    def call_then_kill(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        if self.state.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    torch.set_num_threads(1)
    setattr(Trainer, method, call_then_kill)
    train_with_sampling(output_dir, **TARGET, **REPLAY)


@pytest.mark.endurance
@pytest.mark.parametrize(("method", "step"), [("training_step", 5), ("_save_optimizer_and_scheduler", 6)])
def test_killed_run_resumes_bit_identically(method, step, tmp_path):
    child = multiprocessing.get_context("spawn").Process(
        target=train_until_killed, args=(tmp_path / "killed", method, step)
    )
    child.start()
    uninterrupted = train_with_sampling(tmp_path / "uninterrupted", **TARGET, **REPLAY)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    resumed = train_with_sampling(tmp_path / "killed", True, **TARGET, **REPLAY)
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert read_step_records(tmp_path / "killed") == read_step_records(tmp_path / "uninterrupted")


@pytest.mark.parametrize("control", [TARGET, {"use_adaptive_entropy": True}])
@pytest.mark.parametrize("non_finite", ["entropy", "loss"])
def test_non_finite_step_does_not_update_controller(non_finite, control, tmp_path):
    model = make_tiny_model()
    trainer = make_trainer(model, make_rollouts(), tmp_path, top_entropy_quantile=0.5, **control, **REPLAY)
    if non_finite == "entropy":
        model.lm_head.weight.data[3] = math.nan
    else:
        trainer.epsilon_low = math.nan
    before = trainer._entropy_state.controller.state_dict()
    trainer.train()
    assert trainer._entropy_state.controller.state_dict() == before
    assert len(trainer._entropy_state.replay.stored_rollouts) == (16 if non_finite == "loss" else 0)
    assert len(read_step_records(tmp_path)) == 1


class LiveObjectCounter(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (200, 2000):
            gc.collect()
            objects = gc.get_objects()
            tensors = [x for x in objects if type(x) is torch.Tensor]
            self.counts.append((len(objects), len(tensors), sum(x.nbytes for x in tensors)))


@pytest.mark.endurance
def test_memory_is_constant_over_2000_steps_with_all_features(tmp_path):
    options = ALL_METHODS | {"max_steps": 2000, "save_steps": 500, "eval_steps": 150, "logging_steps": 100}
    options |= {"learning_rate": 1e-4, "max_completion_length": 3, "gradient_checkpointing": False}
    trainer = make_sampling_trainer(make_tiny_model(num_hidden_layers=1), tmp_path, batch=4, accumulation=2, **options)
    trainer.add_callback(counter := LiveObjectCounter())
    trainer.train()
    early, late = counter.counts
    assert late[0] - early[0] < 1000 and late[1] - early[1] < 10 and late[2] - early[2] < 10_000
