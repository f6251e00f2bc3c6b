"""A run with real sampling, two rewards and several evaluation datasets, which records every reward.

On two ranks: torchrun --nproc-per-node 2 -m tests.monitoring.scenario OUTPUT_DIR
"""

import itertools
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest
from datasets import Dataset

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.compat.gloo_exit import register_gloo_exit_delay

from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import make_config, make_rollouts, make_trainer
from .support import read_records

SAMPLE_COUNT, REWARD_WEIGHTS = 6, [1.0, 0.5]


def make_prompts(first, count):
    return Dataset.from_list([{"prompt": f"w{number} w3", "number": number} for number in range(first, first + count)])


def make_eval_datasets():
    """On two ranks, all but "divisible" end in a padded batch, and each batch's middle group spans the ranks."""
    return {
        "five": make_prompts(10, 5),
        "divisible": make_prompts(20, 3),
        "stream": make_prompts(30, 4).to_iterable_dataset(),
        "short": make_prompts(40, 1).to_iterable_dataset(),
    }


def train_with_sampling(output_dir, ranks=1, **options):
    """Train two steps. Return the trainer and a list that collects this rank's [prompt number, even, short] rows."""
    batches = []

    def even(completion_ids, number, **_):
        rows = zip(number, completion_ids, strict=True)
        batches.append(
            [[n, None if ids[0] % 5 == 0 else ids[0] % 2, None if n == 11 else -(ids[-1] % 3)] for n, ids in rows]
        )
        return [row[1] for row in batches[-1]]

    def short(**_):
        return [row[2] for row in batches[-1]]

    defaults = {
        "batch": 12 // ranks,
        "max_steps": 2,
        "max_completion_length": 3,
        "learning_rate": 0.01,
        "reward_weights": REWARD_WEIGHTS,
        "num_generations_eval": SAMPLE_COUNT,
        "per_device_eval_batch_size": 18 // ranks,
    }
    config = make_config(output_dir, **defaults | options)
    trainer = EntropyGRPOTrainer(
        make_tiny_model(),
        [even, short],
        config,
        make_prompts(50, 12),
        make_eval_datasets(),
        processing_class=make_tokenizer(),
    )
    trainer.train()
    batches.clear()
    return trainer, batches


def enumerate_metrics(batches_by_rank, numbers):
    """Return the metrics by enumeration, and each prompt's total rewards. Samples after the sixth are padding."""
    samples = defaultdict(list)
    for batch in zip(*batches_by_rank, strict=True):
        for number, *rewards in itertools.chain(*batch):
            weighted = [
                weight * reward for weight, reward in zip(REWARD_WEIGHTS, rewards, strict=True) if reward is not None
            ]
            samples[number].append([sum(weighted) if weighted else None, *rewards])
    metrics = {}
    for column, prefix in enumerate(["", "rewards/even/", "rewards/short/"]):
        groups = [
            [row[column] for row in samples[number][:SAMPLE_COUNT] if row[column] is not None] for number in numbers
        ]
        for k in (1, 2, 4, 6):
            best = [fmean(map(max, itertools.combinations(group, min(k, len(group))))) for group in groups if group]
            metrics[f"{prefix}pass@{k}"] = fmean(best)
        metrics[f"{prefix}mean" if prefix else "reward"] = metrics[f"{prefix}pass@1"]
    return metrics, [[row[0] for row in samples[number][:SAMPLE_COUNT]] for number in numbers]


def assert_matches_enumeration(output_dir, returned, batches_by_rank):
    """Assert that the `returned` metrics and the run log equal the enumeration."""
    logged = {record["name"]: record for record in read_records(output_dir, "eval")}
    for name, rows in make_eval_datasets().items():
        metrics, totals = enumerate_metrics(batches_by_rank, [row["number"] for row in rows])
        record = logged[f"eval_{name}"]
        assert {key: returned[f"eval_{name}_{key}"] for key in metrics} == pytest.approx(metrics, abs=1e-12), name
        assert {key: record["metrics"][key] for key in metrics} == pytest.approx(metrics, abs=1e-5)
        assert sorted(map(json.dumps, record["rewards"])) == sorted(json.dumps(_to_logged_form(row)) for row in totals)
        assert record["by_function"].keys() == {"even", "short"}


def _to_logged_form(rewards):
    return [reward if reward is None or reward % 1 else int(reward) for reward in rewards]


def train_with_fixed_rollouts(output_dir, ranks=1):
    """Train on fixed rollouts, so that the log is equal for any `ranks`. The middle group spans two ranks."""
    rollouts = make_rollouts(groups=3, zero_variance_groups=[2])
    rollouts[11] = rollouts[11]._replace(completion=[5, 6, 7])  # truncated
    options = {"max_steps": 2, "learning_rate": 0.01, "mask_truncated_completions": True}
    trainer = make_trainer(
        make_tiny_model(), rollouts, output_dir, batch=12 // ranks, per_device_eval_batch_size=4, **options
    )
    trainer.train()
    trainer.evaluate(trainer.eval_dataset.to_iterable_dataset())


if __name__ == "__main__":
    root = Path(sys.argv[1])
    trainer, batches = train_with_sampling(root / "sampled", ranks=2)
    (root / f"rank{trainer.accelerator.process_index}.json").write_text(json.dumps([trainer.evaluate(), batches]))
    train_with_fixed_rollouts(root / "fixed", ranks=2)
    register_gloo_exit_delay()
