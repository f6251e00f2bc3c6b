"""The code in the docs and the example run, and the docs name every option."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from trl import GRPOConfig

from trl_entropy import EntropyGRPOConfig
from trl_entropy.methods import control, selection
from trl_entropy.monitoring import runlog
from trl_entropy.rollouts.fast_sampling.selection import DecodingPath

from .rollouts.support import get_decoding_paths
from .support import reference
from .support.models import make_tiny_model
from .support.training import (
    compute_max_relative_error,
    get_logprob_path,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)

ROOT = Path(__file__).parents[1]


def read_step_metrics(output_directory):
    return [
        record["metrics"] for record in runlog.read(output_directory / runlog.FILE_NAME) if record["kind"] == "step"
    ]


def test_readme_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer_code, head_code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)
    exec(trainer_code.replace("max_steps=30", "max_steps=1").replace('["test"]', '["test"].take(2)'), {})
    assert 2 < read_step_metrics(tmp_path / "runs/mine")[0]["entropy"] < 4
    exec(head_code, names := {})
    assert names["entropy"].shape == names["targets"].shape and names["hidden"].grad.any()


def test_example_trains_pretrained_model(tmp_path, monkeypatch):
    flags = ["--config", str(ROOT / "configs/bonus.yaml"), "--max_steps", "1", "--output_dir", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["train_grpo.py", *flags])
    trainer = runpy.run_path(str(ROOT / "examples/train_grpo.py"))["trainer"]
    assert get_decoding_paths(trainer.model) == [DecodingPath.CAPTURED]
    (step,) = read_step_metrics(tmp_path)
    assert step["entropy_loss"] == pytest.approx(-0.01 * step["entropy"], rel=1e-4)
    assert get_logprob_path(trainer).supports_packing and get_logprob_path(trainer).logit_rule


def test_rule_and_controller_from_architecture_doc_match_reference(tmp_path, monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rule, controller = ({"__package__": package.__name__} for package in (selection, control))
    for code, names in zip(re.findall(r"```python\n(.*?)```", page, re.S), (rule, controller), strict=True):
        exec(code, names)
    monkeypatch.setattr(selection, "RULES", (*selection.RULES, rule["RareTokens"]))
    monkeypatch.setattr(EntropyGRPOConfig, "rare_token_ratio", 0.1, raising=False)
    monkeypatch.setitem(control.CONTROLLERS, "integral", controller["Integral"])
    options = {"entropy_control": "integral", "entropy_target": 4.5, "max_steps": 2, "learning_rate": 0.0}
    options |= {"batch": 4, "accumulation": 4, "save_strategy": "steps", "save_steps": 1}
    make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options).train()
    resumed = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options)
    (actual,) = train_and_record_gradients(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))

    float64_model = reference.copy_to_float64(make_tiny_model())
    baseline = reference.compute_objective(float64_model, make_rollouts())
    rare = baseline.logps <= baseline.logps.kthvalue(len(baseline.logps) // 10).values
    coef = 0.01 * (4.5 - baseline.metrics["entropy"])
    expected = reference.compute_objective(float64_model, make_rollouts(), entropy_coef=coef, dropped=rare).gradients
    assert compute_max_relative_error(actual, expected) < 1e-4
    assert read_step_metrics(tmp_path)[1]["rare_tokens/tokens"] == rare.sum()


def test_every_option_is_documented():
    names = {f.name for f in dataclasses.fields(EntropyGRPOConfig)} - {f.name for f in dataclasses.fields(GRPOConfig)}
    text = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_accelerate_configs_load():
    distributed_types = {
        path.stem: load_config_from_file(str(path)).distributed_type for path in (ROOT / "configs/accelerate").iterdir()
    }
    assert distributed_types == {
        "ddp": "MULTI_GPU",
        "tensor_parallel": "MULTI_GPU",
        "fsdp2": "FSDP",
        "zero2": "DEEPSPEED",
        "zero3": "DEEPSPEED",
    }
