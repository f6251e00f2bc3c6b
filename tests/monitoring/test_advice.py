"""Triggers each alarm in a real run, and repeats the run with the advice applied."""

import math
from statistics import fmean

import pytest
import torch

from trl_entropy.entropy_trend import StepMeasurement, estimate_trend
from trl_entropy.monitoring import runlog

from ..support.models import EOS_TOKEN_ID, make_tiny_model
from ..support.training import make_rollouts, make_sampling_trainer, make_trainer
from .support import RunAfterStep, make_low_entropy_model, read_records

TARGET = {"entropy_control": "target"}
AUTO = {"entropy_control": "auto"}
SET_AUTO = 'Set `entropy_control="auto"`'


def reward_low_token_ids(completion_ids, **_):
    return [sum(1 < token < 20 for token in ids) / 3 for ids in completion_ids]


def reward_odd_first_token(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]


def reward_unlikely_tokens(completion_ids, **_):
    return [sum(token > 4 for token in ids) / 3 for ids in completion_ids]


def reward_every_16th_completion(completion_ids, **_):
    return [float(index % 16 == 0) for index in range(len(completion_ids))]


def read_alarms_and_trend(output_dir):
    """Return the logged alarm messages by name, and the entropy trend estimated from the log."""
    alarms = read_records(output_dir, "alarm")
    assert len({record["alarm"] for record in alarms}) == len(alarms)
    trend = estimate_trend(StepMeasurement.from_record(record) for record in read_records(output_dir, "step"))
    return {record["alarm"]: record["message"] for record in alarms}, trend


def train_and_read_alarms(output_dir, model, reward, **options):
    if options.get("beta"):
        model.save_pretrained(output_dir / "reference")
        model.config.name_or_path = str(output_dir / "reference")
    defaults = {"batch": 32, "max_steps": 24, "max_completion_length": 3, "learning_rate": 0.01}
    make_sampling_trainer(model, output_dir, reward, activation_checkpointing=False, **defaults | options).train()
    return read_alarms_and_trend(output_dir)


CLIP_COV = {"clip_cov_lb": 0.0, "clip_cov_ub": 100.0}
KL_COV = {"kl_cov_ratio": 0.002, "num_iterations": 2, "max_steps": 40}
# Each case is (model factory, reward, alarm, remedy options) and a list of (failing options, expected advice).
CASES = {
    "auto against a collapse": (
        (make_tiny_model, reward_low_token_ids, "collapse", AUTO),
        [
            ({}, f"explore. {SET_AUTO}."),
            ({"entropy_coef": 0.01}, f"{SET_AUTO} in place of `entropy_coef`."),
            ({"use_adaptive_entropy": True}, f"{SET_AUTO} in place of `use_adaptive_entropy`"),
        ],
    ),
    "the default target against a collapse": (
        (make_tiny_model, reward_low_token_ids, "collapse", TARGET),
        [
            (TARGET | {"entropy_target": 0.3}, "Remove `entropy_target` to"),
            (TARGET | {"learning_rate": 0.1}, "a tenth of the `learning_rate`"),
        ],
    ),
    "auto with Clip-Cov": (
        (make_tiny_model, reward_low_token_ids, "collapse", AUTO | {"clip_cov_ratio": 0.005}),
        [({"clip_cov_ratio": 0.005}, f"Clip-Cov has no entropy target, and can stay enabled. {SET_AUTO}")],
    ),
    "auto with KL-Cov": (
        (make_tiny_model, reward_low_token_ids, "collapse", AUTO | KL_COV),
        [(KL_COV, f"KL-Cov has no entropy target, and can stay enabled. {SET_AUTO}")],
    ),
    "auto against an explosion": (
        (make_low_entropy_model, reward_odd_first_token, "runaway", AUTO),
        [
            ({"entropy_coef": 1.0}, f"{SET_AUTO} in place of `entropy_coef`."),
            ({"use_adaptive_entropy": True, "entropy_target": 4.5, "entropy_coef_delta": 0.3}, "in place of `use_adap"),
        ],
    ),
    "the default target against an explosion": (
        (make_low_entropy_model, reward_odd_first_token, "runaway", TARGET),
        [(TARGET | {"entropy_target": 4.3}, "Remove `entropy_target` to hold half")],
    ),
    "the default floors against an explosion": (
        (make_low_entropy_model, reward_every_16th_completion, "runaway", AUTO),
        [(AUTO | {"entropy_target": 4.5}, "Remove `entropy_target` to use the default")],
    ),
    "less Clip-Cov": (
        (make_low_entropy_model, reward_odd_first_token, "runaway", AUTO | CLIP_COV | {"clip_cov_ratio": 0.05}),
        [(CLIP_COV | {"clip_cov_ratio": 0.5}, f"a tenth of the `clip_cov_ratio`. {SET_AUTO}")],
    ),
    "a KL term": (
        (make_low_entropy_model, reward_unlikely_tokens, "runaway", {"beta": 1.0}),
        [({"max_steps": 12}, "raise `beta`")],
    ),
}


@pytest.mark.parametrize(("case", "failing"), CASES.values(), ids=CASES)
def test_applying_advice_clears_alarm(case, failing, tmp_path, caplog):
    model, reward, name, remedy = case
    for options, advice in failing:
        alarms, trend = train_and_read_alarms(tmp_path, model(), reward, **options)
        assert alarms.keys() == {name} and advice in alarms[name] and alarms[name] in caplog.text, options
        assert trend.collapsed if name == "collapse" else trend.exploded
    alarms, trend = train_and_read_alarms(tmp_path, model(), reward, **remedy)
    assert not alarms and trend.level < 2 * trend.start
    if trend.level <= trend.start / 3:  # only "auto" may allow this, and only on a solved task
        steps = [record["metrics"] for record in read_records(tmp_path, "step")]
        assert remedy.get("entropy_control") == "auto"
        assert fmean([metrics["reward"] for metrics in steps if "reward" in metrics][-3:]) > 0.85


def test_truncation_alarm_is_cleared_by_either_remedy(tmp_path):
    def train_with_masking(**options):
        model = make_low_entropy_model(likely_tokens=(EOS_TOKEN_ID, *range(2, 8)))
        return train_and_read_alarms(
            tmp_path,
            model,
            reward_odd_first_token,
            **{"mask_truncated_completions": True, "max_steps": 5, "learning_rate": 0} | options,
        )

    alarms, trend = train_with_masking(max_completion_length=2)
    assert trend.truncated and "Raise `max_completion_length`, or set `mask_trunc" in alarms["truncation"]
    assert (
        train_with_masking(max_completion_length=16)[0] == train_with_masking(mask_truncated_completions=False)[0] == {}
    )


def test_truncation_alarm_fires_when_truncation_starts_mid_run(tmp_path):
    rollouts = make_rollouts(groups=1, completion=(2, 5))
    trainer = make_trainer(
        make_tiny_model(), rollouts, tmp_path, batch=4, max_steps=14, learning_rate=0, mask_truncated_completions=True
    )
    trainer.add_callback(RunAfterStep({8: lambda: [rollout.completion.append(5) for rollout in rollouts]}))
    trainer.train()
    alarms, trend = read_alarms_and_trend(tmp_path)
    assert alarms.keys() == {"truncation"} and alarms["truncation"].startswith("100%") and trend.truncated


def test_truncation_alarm_counts_tokens_not_completions(tmp_path):
    rollouts = make_rollouts(groups=1, completion=(4, 4))
    rollouts[0] = rollouts[0]._replace(completion=[5] * 48)
    options = {"batch": 4, "max_steps": 4, "learning_rate": 0, "mask_truncated_completions": True}
    make_trainer(make_tiny_model(), rollouts, tmp_path, **options).train()
    assert read_alarms_and_trend(tmp_path)[0]["truncation"].startswith("80% of the latest tokens")


@pytest.mark.parametrize("step", [3, 6])
def test_non_finite_alarm_fires_mid_run_and_after_last_step(step, tmp_path):
    model = make_tiny_model()
    trainer = make_trainer(model, make_rollouts(groups=1), tmp_path, batch=4, max_steps=6, learning_rate=0)
    trainer.add_callback(RunAfterStep({step: lambda: model.lm_head.weight.data.fill_(math.nan)}))
    trainer.train()
    alarms, trend = read_alarms_and_trend(tmp_path)
    assert alarms.keys() == {"non_finite"} and trend.non_finite == (step < 6)


def test_non_finite_alarm_recommends_float32_for_float16_weights(tmp_path):
    with pytest.raises(RuntimeError, match="probability tensor"):
        train_and_read_alarms(tmp_path, make_tiny_model().to(torch.float16), reward_odd_first_token, max_steps=3)
    assert "load them as float32" in read_alarms_and_trend(tmp_path)[0]["non_finite"]
    assert runlog.get_status(runlog.read(tmp_path / runlog.FILE_NAME)) == "failed"
    assert train_and_read_alarms(tmp_path, make_tiny_model(), reward_odd_first_token, max_steps=3)[0] == {}
