"""`trl-entropy train`: config files, flags, defaults and launcher options."""

import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import trl
import yaml

from trl_entropy import EntropyGRPOConfig, sentence_task
from trl_entropy.cli import main
from trl_entropy.cli.config_file import load_config
from trl_entropy.cli.reward_functions import BUILT_IN_REWARDS, load_rewards

from ..support.commands import parse_arguments

# `released_configs` is `configs/` as first released. Users have copied those files, so they stay as they are.
CONFIG_PATHS = sorted(
    [*Path(__file__).parents[2].glob("configs/*.yaml"), *Path(__file__).parent.glob("released_*/*.yaml")]
)


def test_help_lists_plugin_options_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "trl_entropy", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "trl_entropy.cli" in imported
    assert not imported & {"torch", "trl", "transformers", "datasets"}
    text = " ".join(result.stdout.split())
    for option in fields(EntropyGRPOConfig):
        if option.name not in trl.GRPOConfig.__dataclass_fields__:
            assert f"--{option.name} (default: " in text
            assert option.metadata["help"].replace("%%", "%") in text
    assert all(name in text for name in [*BUILT_IN_REWARDS, "--prompt_column", "--prompt_as_chat", "trl grpo --help"])


@pytest.mark.filterwarnings("error:.*has no effect")
@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_shipped_and_released_config_loads(path, caplog):
    args = parse_arguments(["--config", str(path)])
    assert load_rewards(args)
    assert "no effect" not in caplog.text
    for key, value in yaml.safe_load(path.read_text()).items():
        loaded = next(getattr(part, key) for part in args if hasattr(part, key))
        assert loaded == (float(value) if key == "learning_rate" else value), key  # PyYAML parses 1e-6 as a string


def test_flags_override_config_file_which_overrides_task_defaults(write_config):
    args = parse_arguments([*write_config("entropy_control: target\nmax_steps: 7\nseed: 3\n"), "--seed=4"])
    assert (args.model.model_name_or_path, args.script.reward_funcs) == (sentence_task.MODEL, ["sentence_reward"])
    assert (args.training.entropy_control, args.training.max_steps, args.training.seed) == ("target", 7, 4)
    assert args.training.learning_rate == sentence_task.SETTINGS["learning_rate"]
    assert args.training.output_dir == "runs/sentence"
    assert parse_arguments(["--num_train_epochs", "2"]).training.max_steps == -1


def test_custom_model_and_dataset_get_trl_defaults():
    args = parse_arguments(["--model_name_or_path", "m", "--dataset_name", "d"])
    assert (args.training.learning_rate, args.training.max_steps, args.script.reward_funcs) == (1e-6, -1, None)


@pytest.mark.parametrize(
    "transform_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")], ids=["clean", "windows"]
)
def test_yaml_values_are_converted_to_option_types(write_config, transform_text):
    text = (
        "entropy_coef: 1e-3\nreward_weights: [1e-1, 1]\nmax_steps: 1e3\nseed: 010\nrun_name: 007\nbeta: '0.5'\n"
        "save_strategy: no\nmax_completion_length: 4e3\n"
        "lr_scheduler_kwargs: {min_lr: 1e-7}\nreward_funcs: length_reward\noutput_dir: 運行\nscale_rewards: false\n"
    )
    script, training, *_ = parse_arguments(write_config(transform_text(text)))
    assert (training.entropy_coef, training.reward_weights, training.beta) == (0.001, [0.1, 1], 0.5)
    assert (repr(training.max_steps), training.seed, training.run_name) == ("1000", 10, "007")
    assert (training.save_strategy, training.scale_rewards, training.output_dir) == ("no", "none", "運行")
    assert (training.lr_scheduler_kwargs, repr(training.max_completion_length)) == ({"min_lr": 1e-7}, "4000")
    assert script.reward_funcs == ["length_reward"]


@pytest.mark.parametrize("text", ["1.10", "1234e56", "12:30", "0x1F", "1_000", "off", "no", "2024-01-01", "007"])
def test_string_option_keeps_numeric_looking_literal(write_config, text):
    argv = write_config(
        f"model_name_or_path: m\nrun_name: {text}\nmodel_revision: {text}\nenv:\n  NAME: {text}\nuse_peft: on\n"
        f"lora_modules_to_save:\n- {text}\ndatasets:\n- path: a\n  name: {text}\n  fraction: 1e-1\n"
    )
    _, training, model, mixture = parse_arguments(argv)
    (entry,) = mixture.datasets
    assert {training.run_name, model.model_revision, *model.lora_modules_to_save, entry.name} == {text}
    assert load_config(argv)[0].env == {"NAME": text}
    assert (model.use_peft, entry.fraction) == (True, 0.1)


def test_nested_values_get_yaml_scalar_types(write_config):
    text = "generation_kwargs: {n: 2, a: no, b: 'no', c: y, d: 010, e: 2024-01-01, f: .5e3, g: http://host:80/}"
    expected = {"n": 2, "a": False, "b": "no", "c": "y", "d": "010", "e": "2024-01-01", "f": 500.0}
    assert load_config(write_config(text))[0].options == {"generation_kwargs": expected | {"g": "http://host:80/"}}


def test_yaml_merge_key_can_be_overridden(write_config):
    text = "model_name_or_path: m\ndatasets:\n- &first {path: a, split: dev}\n- {<<: *first, path: b}\n"
    entries = parse_arguments(write_config(text)).mixture.datasets
    assert [(entry.path, entry.split) for entry in entries] == [("a", "dev"), ("b", "dev")]


def test_trl_grpo_config_parses_to_upstream_values(write_config):
    from trl.scripts.grpo import make_parser

    argv = write_config(
        "model_name_or_path: m\nreward_model_name_or_path: r\nreward_funcs: [think_format_reward]\nuse_cpu: true\n"
        "bf16: true\nuse_peft: true\nlora_r: 4\nlora_target_modules: all-linear\nload_in_4bit: true\ndtype: bfloat16\n"
        "report_to: []\nwarmup_steps: 5\nmodel_init_kwargs: {use_cache: false}\nstreaming: true\nepsilon_high: null\n"
        "datasets:\n- {path: a, split: dev, columns: [prompt]}\n- {path: b}\nnum_processes: 2\n"
    )
    upstream_args = make_parser().parse_args_and_config(argv, fail_with_unknown_args=False)
    for upstream, plugin in zip(upstream_args, parse_arguments(argv), strict=True):
        for name in {option.name for option in fields(upstream)} - {"entropy_target"}:
            assert getattr(plugin, name) == getattr(upstream, name), name


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_use_cpu_is_default_without_accelerator_except_with_deepspeed(monkeypatch):
    training = parse_arguments([]).training
    assert (training.use_cpu, training.bf16) == (True, torch.cpu.get_capabilities().get("avx512_bf16", False))
    assert [parse_arguments(["--bf16", flag]).training.bf16 for flag in ("true", "false")] == [True, False]
    assert not parse_arguments(["--use_cpu", "false"]).training.use_cpu

    from trl_entropy.cli.arguments import _get_device_defaults

    assert not _get_device_defaults({"deepspeed": "zero2.json"})["use_cpu"]
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert not _get_device_defaults({})["use_cpu"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("entropy_coeff: 0.1", [], "Unknown option `entropy_coeff`. Did you mean `entropy_coef`?"),
        ("seed: 1", ["--learning-rat=1"], "Did you mean `learning_rate`?"),
        ("seed: 1", ["other.yaml"], "write --config other.yaml"),
        ("seed: 1", ["--config", "other.yaml"], "more than once"),
        ("seed: 1", ["--max_steps", "many"], "--max_steps"),
        ("entropy_coef: .nan", [], "`entropy_coef` is nan"),
        ("entropy_coef: .inf", [], "`entropy_coef` is inf"),
        ("entropy_coef_min: 2\nentropy_coef_max: 1", [], "`entropy_coef_min` is above"),
        ("top_entropy_quantile: 1.5", [], "`top_entropy_quantile` is 1.5"),
        ("temperature: 0", [], "`temperature` is 0"),
        ("learning_rate: 0,001", [], "`learning_rate` must be a number"),
        ("learning_rate:", [], "`learning_rate` has no value"),
        ("max_steps: 2.5", [], "`max_steps` must be an integer"),
        ("dtype: half", [], "Choose from: auto, bfloat16"),
        ("datasets: [{path: a, splt: b}]", [], "argument 'splt'"),
        ("datasets: [{split: b}]", [], "argument: 'path'"),
        ("datasets: a.csv", [], "`datasets` is a list of `- path: ...` entries"),
        ("seed: 1\nbeta: 0\nseed: 2", [], "run.yaml sets `seed` twice, the second time on line 3"),
        ("seed: 1\n'seed': 1", [], "sets `seed` twice"),
        ("env:\n  A: 1\n  A: 2", [], "sets `A` twice, the second time on line 3"),
        ("datasets: [&first {path: a}, {<<: *first, split: b, split: c}]", [], "sets `split` twice"),
        ("datasets: [{path: a, path: b}]", [], "sets `path` twice"),
        pytest.param("generation_kwargs: " + "[" * 5000, [], "The limit is 32 levels", id="deep"),
        ("env: {A: [1, 2]}", [], "`NAME: value`"),
        ("env: {A=B: 1}", [], "Check `env`"),
        ("model_name_or_path: m", [], "`dataset_name` is not set"),
        ("dataset_name: d", [], "`model_name_or_path` is not set"),
        ("reward_funcs: [acuracy_reward]", [], "Did you mean `accuracy_reward`?"),
        ("reward_funcs: [absent_module.f]", [], "No module named 'absent_module'"),
        ("reward_funcs: [json.lods]", [], "Did you mean `loads`?"),
        ("reward_weights: [1, 2]", [], "2 `reward_weights` for 1 rewards"),
        ("resume_from_checkpoint: true", [], "runs/sentence has no complete checkpoint"),
        ("resume_from_checkpoint: nowhere", [], "nowhere is not a checkpoint"),
        ("seed: [1", [], "line 1"),
        ("# nothing", [], "contains no options"),
    ],
)
def test_invalid_config_exits_with_short_error(write_config, capsys, text, flags, message):
    assert main(["train", *write_config(text), *flags]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error) < 400


def test_missing_config_file_error_names_path(capsys):
    assert main(["train", "--config", "absent.yaml"]) == 2
    assert "no config file absent.yaml" in capsys.readouterr().err


def test_env_is_applied_before_unsupported_trl_is_rejected(write_config, capsys, monkeypatch):
    monkeypatch.setenv("CLI_TEST_VALUE", "old")
    monkeypatch.setattr("trl_entropy.trl_adapter.version", lambda _: "1.22.0")
    assert main(["train", *write_config("env: {CLI_TEST_VALUE: 3}")]) == 2
    assert "1.22.0 is installed" in capsys.readouterr().err
    assert os.environ["CLI_TEST_VALUE"] == "3"


def test_unused_option_logs_warning(write_config, caplog):
    parse_arguments(write_config("test_split_size: 4\neval_strategy: epoch"))
    assert "no effect" not in caplog.text
    parse_arguments(write_config("lora_r: 4\ntest_split_size: 4"))
    assert "`test_split_size` has no effect without `eval_strategy`, except to drop training rows" in caplog.text
    assert "`lora_r` has no effect without `use_peft: true`" in caplog.text
