"""Version 2 of the run log: the config, the end status, zero-variance groups, and entropy by token and position."""

import json
from collections import Counter, defaultdict
from statistics import fmean, stdev

import numpy as np
import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.rewards import TOTAL, RewardRange
from trl_entropy.monitoring.run_start import RunMetadata
from trl_entropy.monitoring.token_entropy import TOP_TOKEN_COUNT

from ..support import reference
from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import get_logged_values, make_rollouts, make_trainer
from .support import read_records


def train_and_read_header(output_dir, **options):
    lora = LoraConfig(r=options.pop("rank", 2), target_modules=["q_proj", "v_proj"])
    make_trainer(make_tiny_model(), make_rollouts(groups=1), output_dir, peft_config=lora, batch=4, **options).train()
    return read_records(output_dir, "run")[0]


def test_logged_config_ignores_seed_and_excludes_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "s3cret-in-a-value")
    private = {"hub_token": "s3cret", "vllm_server_base_url": "http://me:s3cret@localhost", "run_name": "s3cret"}
    first = train_and_read_header(tmp_path / "a", seed=1)
    second = train_and_read_header(
        tmp_path / "b", seed=2, data_seed=3, logging_steps=5, num_generations_eval=2, **private
    )
    assert first["config"] == second["config"] and (second["seed"], second["max_steps"]) == (2, 1)

    template = {"api_key": "s3cret", "note": "s3cret-in-a-value", "thinking": True}
    third = train_and_read_header(
        tmp_path / "c", rank=4, learning_rate=0.5, entropy_coef=np.float32(1), chat_template_kwargs=template
    )
    differences = {name for name, value in third["config"].items() if first["config"].get(name) != value}
    assert differences == {"peft.r", "learning_rate", "entropy_coef", "chat_template_kwargs"}
    assert "s3cret" not in json.dumps([second, third]) and str(tmp_path) not in json.dumps(first)


def test_logged_config_includes_tool_names(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(groups=1), tmp_path, batch=4)
    trainer.tools = [fmean]
    metadata = RunMetadata.from_trainer(trainer, trainer.args, {}, None, None)
    assert metadata.build_header(lambda value: value)["config"]["tools"] == ["fmean"]


@pytest.mark.parametrize("ending", ["finished", "stopped", KeyboardInterrupt, ZeroDivisionError])
def test_status_reflects_how_training_ended(ending, tmp_path):
    def read_status():
        return runlog.get_status(runlog.read(tmp_path / runlog.FILE_NAME))

    class EndTraining(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            assert read_status() == "running"
            control.should_training_stop |= ending == "stopped"
            if not isinstance(ending, str):
                raise ending

    trainer = make_trainer(make_tiny_model(), make_rollouts(groups=1), tmp_path, batch=4, max_steps=2)
    trainer.add_callback(EndTraining())
    if isinstance(ending, str):
        trainer.train()
    else:
        with pytest.raises(ending):
            trainer.train()
    assert read_status() == {KeyboardInterrupt: "interrupted", ZeroDivisionError: "failed"}.get(ending, ending)


def test_failure_before_training_starts_preserves_previous_log(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(groups=1), tmp_path, batch=4)
    trainer.train()
    with pytest.raises((ValueError, OSError)):
        trainer.train(resume_from_checkpoint=str(tmp_path / "missing"))
    assert [record["status"] for record in read_records(tmp_path, "end")] == ["finished"]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.1, -7), (3, 1000)])
def test_all_wrong_and_all_right_are_invariant_to_reward_scale_and_offset(scale, offset, tmp_path):
    groups = [[0, 0, 0, 0], [0, None, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0], [0.5] * 4, [None, None, None, 1]]
    rewards = [reward if reward is None else reward * scale + offset for group in groups for reward in group]
    rollouts = [rollout._replace(reward=reward) for rollout, reward in zip(make_rollouts(6), rewards, strict=True)]
    trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, batch=24)
    trainer.train()
    (step,) = read_records(tmp_path, "step")
    for name, fraction in {"groups/all_wrong": 3 / 5, "groups/all_right": 1 / 5}.items():
        assert get_logged_values(trainer, name) == [fraction] and step["metrics"][name] == fraction
    assert step["best_reward"] == pytest.approx(scale + offset)


def test_correct_means_highest_reward_so_far_per_function():
    reward_range = RewardRange()

    def classify_groups(total, accuracy):
        return list(
            reward_range.update_and_classify_groups(
                {TOTAL: np.array(total), "accuracy": np.array(accuracy)}, 2
            ).values()
        )

    assert classify_groups([0.3, 0.2], [0.0, 0.0]) == [0, 0, 1, 0]
    assert classify_groups([1.3, 1.2], [1.0, 1.0]) == [0, 0, 0, 1]
    assert classify_groups([0.3, 0.3], [0.0, 0.0]) == [1, 0, 1, 0]


def test_token_sums_and_standard_error_match_float64_reference(tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts(completion=(6, 6))
    entropy = reference.compute_objective(reference.copy_to_float64(model), rollouts).entropy.view(16, 6)
    make_trainer(model, rollouts, tmp_path, batch=8, accumulation=2, max_steps=4, learning_rate=0).train()
    totals, counts = defaultdict(float), Counter()
    for rollout, values in zip(rollouts, entropy.tolist(), strict=True):
        for token, value in zip(rollout.completion, values, strict=True):
            totals[make_tokenizer().decode([token])] += value
            counts[make_tokenizer().decode([token])] += 1
    top = sorted(totals, key=totals.get, reverse=True)[:TOP_TOKEN_COUNT]
    span = read_records(tmp_path, "tokens")[-1]
    assert [entry[:2] for entry in span["top"]] == [[text, counts[text]] for text in top]
    assert [entry[2] for entry in span["top"]] == pytest.approx([totals[text] for text in top], abs=1e-3)
    assert (span["count"], span["entropy"]) == (96, pytest.approx(entropy.sum().item(), rel=1e-5))
    assert span["positions"][-1] == [32, pytest.approx(entropy[:, 4:].sum().item(), rel=1e-5)]

    step, by_prompt = read_records(tmp_path, "step")[0], entropy.view(4, -1).mean(1).tolist()
    assert step["metrics"]["entropy"] == pytest.approx(fmean(by_prompt), rel=1e-5)
    assert (step["prompts"], step["error"]) == (4, pytest.approx(stdev(by_prompt) / 2, rel=1e-2))


def test_token_spans_partition_the_run_and_reused_batches_are_flagged(tmp_path):
    rollouts = make_rollouts(groups=1, completion=(3, 3))
    make_trainer(
        make_tiny_model(), rollouts, tmp_path, batch=4, max_steps=35, num_iterations=2, learning_rate=0
    ).train()
    spans = read_records(tmp_path, "tokens")
    assert [step for span in spans for step in range(span["first_step"], span["step"] + 1)] == list(range(1, 36))
    assert len(spans) < 20 and all(span["count"] == 12 * (span["step"] - span["first_step"] + 1) for span in spans)
    assert [step.get("reused", False) for step in read_records(tmp_path, "step")[:4]] == [False, True] * 2


def test_token_records_exclude_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", make_tokenizer().decode([80, 81, 82, 83]))
    rollouts = [rollout._replace(completion=[5, 80, 81, 82, 83, 6]) for rollout in make_rollouts(groups=1)]
    make_trainer(make_tiny_model(), rollouts, tmp_path, batch=4, max_steps=2, num_iterations=2).train()
    assert "w8" not in json.dumps(
        [read_records(tmp_path, "tokens"), [s["tokens"] for s in read_records(tmp_path, "sample")]]
    )
