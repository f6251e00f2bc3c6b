"""`trl-entropy train` and `report` from end to end, on a tiny random model."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerState

from trl_entropy import sentence_task
from trl_entropy.cli import main
from trl_entropy.cli.progress import EntropyProgress

DAPO_CONFIG = Path(__file__).parents[2] / "configs" / "dapo_math.yaml"
SMALL_RUN_FLAGS = [
    "--per_device_train_batch_size",
    "4",
    "--num_generations",
    "4",
    "--max_completion_length",
    "6",
    "--use_cpu",
]


@pytest.fixture(autouse=True)
def use_tiny_model_for_built_in_task(monkeypatch, model_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sentence_task, "MODEL", model_path)


def read_last_log_entry(checkpoint):
    return json.loads(Path(checkpoint, "trainer_state.json").read_text())["log_history"][-1]


def test_evaluation_line_shows_pass_at_largest_k(capsys):
    logs = {"eval_reward": 0.25, "eval_pass@1": 0.25, "eval_pass@8": 0.5, "eval_pass@16": 0.75}
    EntropyProgress().on_log(None, TrainerState(global_step=2, max_steps=4), None, logs)
    assert capsys.readouterr().out == "step 2/4  eval_reward 0.25  eval_pass@16 0.75\n"


def test_built_in_task_trains_resumes_and_prints_report_command(capsys):
    assert main(["train", *SMALL_RUN_FLAGS, "--max_steps", "1"]) == 0
    capsys.readouterr()
    assert main(["train", *SMALL_RUN_FLAGS, "--max_steps", "2", "--resume_from_checkpoint", "true"]) == 0
    lines = capsys.readouterr().out.splitlines()
    log = read_last_log_entry("runs/sentence/checkpoint-2")
    assert log["entropy"] == pytest.approx(5.55, abs=0.05)  # ln 257: the model is near uniform
    assert lines[:-2] == [f"step 2/2  entropy {log['entropy']:.4g}  reward 0"]
    assert Path("runs/sentence/model.safetensors").is_file()

    assert lines[-1].strip() == "trl-entropy report runs/sentence"
    assert main(shlex.split(lines[-1])[1:]) == 0
    assert capsys.readouterr().out.strip() == str(Path("runs/sentence/_report.html"))
    assert "</html>" in Path("runs/sentence/_report.html").read_text(encoding="utf-8")


def test_terminal_shows_progress_bar_with_entropy_and_reward(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["train", *SMALL_RUN_FLAGS, "--max_steps", "1", "--disable_tqdm", "false"]) == 0
    output = capsys.readouterr()
    assert re.search(r"1/1 \[.*entropy 5\.5\d*  reward 0\]", output.err)
    assert "entropy 5" not in output.out
    assert "grad_norm" not in output.out


@pytest.mark.parametrize("reward", ["accuracy_reward", "length_reward"])
def test_dapo_config_trains_on_dataset_with_dapo_schema(model_path, reward):
    rows = [
        {
            "prompt": f"What is {n} + {n}?",
            "solution": str(2 * n),
            "data_source": "math_dapo",
            "source_prompt": [{"content": f"Solve: what is {n} + {n}?", "role": "user"}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(2 * n), "style": "rule"},
            "extra_info": {"index": str(n)},
        }
        for n in range(8)
    ]
    datasets.Dataset.from_list(rows).to_parquet("dapo/all/train.parquet")
    Path("dapo/README.md").write_text("---\nconfigs:\n- config_name: all\n  data_files: all/train.parquet\n---\n")
    local_flags = [
        "--model_name_or_path",
        model_path,
        "--dataset_name",
        "dapo",
        "--gradient_accumulation_steps",
        "2",
        *SMALL_RUN_FLAGS,
    ]
    assert (
        main(["train", "--config", str(DAPO_CONFIG), *local_flags, "--max_steps", "2", "--reward_funcs", reward]) == 0
    )
    mean = read_last_log_entry("runs/dapo_math/checkpoint-2")[f"rewards/{reward}/mean"]
    initial_weight, trained_weight = (
        AutoModelForCausalLM.from_pretrained(path).lm_head.weight for path in (model_path, "runs/dapo_math")
    )
    if reward == "accuracy_reward":
        assert mean == 0  # None if the solutions had failed to parse
    else:
        assert -20 <= mean <= -14  # at most six characters
        assert not torch.equal(initial_weight, trained_weight)


def test_lora_trains_on_streaming_dataset_with_imported_reward(model_path):
    Path("prompts.csv").write_text("question,answer\nfirst,007\nsecond,007\n")
    source = "def exact_match(answer, **_):\n    return [float(a == '007') for a in answer]\n"
    Path("my_cli_rewards.py").write_text(source)
    Path("run.yaml").write_text(
        f"model_name_or_path: {model_path}\ndataset_name: prompts.csv\ndataset_streaming: true\n"
        "prompt_column: question\nreward_funcs: [my_cli_rewards.exact_match]\nreward_weights: [5e-1]\n"
        "use_peft: true\nlora_r: 2\noutput_dir: out\nlogging_steps: 1\nmax_steps: 1\n"
    )
    assert main(["train", "--config", "run.yaml", *SMALL_RUN_FLAGS]) == 0
    assert read_last_log_entry("out/checkpoint-1")["reward"] == 0.5
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2


def test_json_numbers_reach_reward_function_unchanged(model_path, capsys):
    Path("a.jsonl").write_text("".join(f'{{"prompt": "q", "answer": {answer}}}\n' for answer in (7, 2.5, 2**70)))
    Path("my_recorder.py").write_text("def reward(answer, **_):\n    print(*answer)\n    return [0] * len(answer)\n")
    flags = ["--model_name_or_path", model_path, "--dataset_name", "a.jsonl", "--reward_funcs", "my_recorder.reward"]
    assert main(["train", *flags, *SMALL_RUN_FLAGS, "--gradient_accumulation_steps", "3", "--max_steps", "1"]) == 0
    assert set(capsys.readouterr().out.splitlines()[0].split()) == {"7", "2.5", str(2**70)}


def test_exception_during_training_propagates():
    Path("my_broken_reward.py").write_text("def reward(**_):\n    raise ValueError('my bug')\n")
    with pytest.raises(ValueError, match="my bug"):
        main(["train", *SMALL_RUN_FLAGS, "--reward_funcs", "my_broken_reward.reward"])


def test_chat_prompts_require_chat_template(model_path, capsys, monkeypatch):
    shutil.copytree(model_path, "base")
    Path("base/chat_template.jinja").unlink()
    monkeypatch.setattr(sentence_task, "MODEL", "base")
    assert main(["train", *SMALL_RUN_FLAGS, "--prompt_as_chat"]) == 2
    assert "base has no chat template" in capsys.readouterr().err


def test_report_rejects_directory_without_run(capsys):
    Path("photos").mkdir()
    assert main(["report", "photos"]) == 2
    assert "photos" in capsys.readouterr().err
    assert not list(Path("photos").iterdir())
