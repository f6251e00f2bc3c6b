"""The metrics, the alarms and the run log."""

import fnmatch
import itertools
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trl_entropy.cli import main
from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.records import MAX_SAMPLE_TOKENS, decode_each_token, should_log_samples
from trl_entropy.report import write_report

from ..support import reference
from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import get_logged_values, make_rollouts, make_sampling_trainer, make_trainer
from .support import read_records


def make_confident_model():
    model = make_tiny_model()
    model.lm_head.weight.data *= 8
    return model


def test_tensorboard_metrics_match_float64_reference(tmp_path):
    model, rollouts = make_confident_model(), make_rollouts(zero_variance_groups=[3])
    rollouts[1] = rollouts[2] = rollouts[0]
    exact = reference.compute_objective(reference.copy_to_float64(model), rollouts)
    entropy = exact.entropy
    expected = {f"entropy/p{p}": entropy.quantile(p / 100) for p in (10, 50, 90, 99)} | {
        "entropy": entropy.mean(),
        "entropy/near_deterministic": (entropy < 0.01).double().mean(),
        "entropy/positive_advantage": entropy[exact.advantages > 0].mean(),
        "entropy/negative_advantage": entropy[exact.advantages < 0].mean(),
        "entropy/covariance": exact.cov.mean(),
        "completions/distinct_ratio": torch.tensor(14 / 16),
    }
    make_trainer(model, rollouts, tmp_path, batch=2, accumulation=8, report_to="tensorboard").train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    assert all(expected.values())
    for name, value in expected.items():
        assert events.Scalars(f"train/{name}")[0].value == pytest.approx(value.item(), rel=1e-3), name
    assert b"w%d w%d" % tuple(rollouts[0].prompt[:2]) not in next(tmp_path.rglob("events.out.*")).read_bytes()

    (step,) = read_records(tmp_path, "step")
    edges = [*runlog.ENTROPY_EDGES, math.inf]
    assert step["histogram"] == [((entropy >= low) & (entropy < high)).sum() for low, high in itertools.pairwise(edges)]
    first_token_indices = torch.tensor([0] + [len(row.completion) for row in rollouts[:-1]]).cumsum(0)
    assert step["by_position"][0] == pytest.approx(entropy[first_token_indices].mean().item(), abs=1e-3)
    best = int(reference.compute_advantages(rollouts).argmax())
    sample = read_records(tmp_path, "sample")[0]
    assert "".join(sample["tokens"]).split() == [*(f"w{token}" for token in rollouts[best].completion[:-1]), "<eos>"]
    assert sample["entropy"] == pytest.approx(
        entropy[first_token_indices[best] :][: len(sample["tokens"])].tolist(), rel=1e-2
    )


def test_metric_without_tokens_is_omitted(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(zero_variance_groups=range(4)), tmp_path)
    trainer.train()
    assert get_logged_values(trainer, "entropy") and not any(
        "_advantage" in name for name in trainer.state.log_history[0]
    )


def test_real_collapse_warns_once_and_appears_in_report(tmp_path, caplog):
    def count_token_5(completion_ids, **_):
        return [float(sum(token == 5 for token in ids)) for ids in completion_ids]

    options = {"max_steps": 24, "learning_rate": 0.03, "batch": 32, "eval_strategy": "steps", "eval_steps": 12}
    make_sampling_trainer(make_tiny_model(), tmp_path, count_token_5, **options).train()
    assert caplog.text.count("Entropy is collapsing") == len(read_records(tmp_path, "alarm")) == 1
    assert [record["step"] for record in read_records(tmp_path, "eval") if "reward" in record["metrics"]] == [12, 24]
    assert "collapsed" in write_report([tmp_path], tmp_path / "report.html").read_text(encoding="utf-8").lower()


def test_push_to_hub_excludes_log_and_report(tmp_path, monkeypatch):
    trainer, uploads = make_trainer(make_tiny_model(), make_rollouts(), tmp_path), []
    trainer.train()
    trainer.train()
    assert main(["report", str(tmp_path)]) == 0
    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", lambda self, **options: uploads.append(options))
    trainer.hub_model_id = "somebody/model"
    trainer.push_to_hub()
    private = [path.name for path in tmp_path.iterdir() if path.suffix in (".jsonl", ".html")]
    assert len(private) == 3  # the second run kept the first one's log
    assert all(any(fnmatch.fnmatch(name, pattern) for pattern in uploads[0]["ignore_patterns"]) for name in private)


def test_entropy_log_false_writes_no_log(tmp_path):
    make_trainer(make_tiny_model(), make_rollouts(), tmp_path, entropy_log=False).train()
    assert not (tmp_path / runlog.FILE_NAME).exists()


@pytest.mark.parametrize("max_steps", [1, 30, 1000, 100_000])
def test_sample_steps_are_bounded_and_span_the_run(max_steps):
    steps = [step for step in range(1, max_steps + 1) if should_log_samples(step, max_steps)]
    assert len(steps) <= 34 and (steps[0], steps[-1]) == (1, max_steps)


def test_multi_token_characters_are_decoded_intact():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    byte_tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(sorted(alphabet))}, []))
    byte_tokenizer.pre_tokenizer, byte_tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    texts = decode_each_token(byte_tokenizer.encode("a 😀熵<").ids, byte_tokenizer.decode)
    assert texts == ["a", " ", "", "", "", "😀", "", "", "熵", "<"]


def test_logged_reward_averages_all_generation_batches_of_step(tmp_path):
    rollouts = make_rollouts()
    make_trainer(make_tiny_model(), rollouts, tmp_path, batch=4, accumulation=4, steps_per_generation=1).train()
    assert read_records(tmp_path, "step")[0]["metrics"]["reward"] == pytest.approx(
        sum(row.reward for row in rollouts) / 16, rel=1e-5
    )


@pytest.mark.parametrize("position", [100, MAX_SAMPLE_TOKENS - 9])
def test_secret_is_redacted_even_across_token_limit(position, tmp_path, monkeypatch):
    secret = list(range(80, 90))
    monkeypatch.setenv("SOME_API_KEY", make_tokenizer().decode(secret))
    rollouts = [row._replace(completion=[5] * position + secret + [6] * 20) for row in make_rollouts(groups=1)]
    make_trainer(make_tiny_model(), rollouts, tmp_path, batch=4, max_completion_length=300).train()
    texts = ["".join(record["tokens"]) for record in read_records(tmp_path, "sample")]
    assert texts and all("w5 <REDACTED>" in text and "w80" not in text for text in texts)
