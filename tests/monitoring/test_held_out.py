"""pass@k and the results by prompt, through the real `evaluate`."""

import json
import random

import numpy as np
import pytest
from datasets import Dataset
from PIL import Image

from tests.support.ranks import run_on_two_ranks
from trl_entropy.monitoring.held_out import HeldOutRewards
from trl_entropy.monitoring.rewards import TOTAL

from ..support.models import make_tiny_model
from ..support.training import get_logged_values, make_rollouts, make_sampling_trainer, make_trainer
from . import scenario
from .support import read_records


def test_metrics_of_each_dataset_equal_enumeration(tmp_path):
    trainer, batches = scenario.train_with_sampling(tmp_path)
    returned = trainer.evaluate()
    assert any(row[1] is None and row[2] is None for batch in batches for row in batch)
    scenario.assert_matches_enumeration(tmp_path, returned, [batches])
    assert get_logged_values(trainer, "eval_five_pass@4") == [returned["eval_five_pass@4"]]


def approx_nested(value):
    if isinstance(value, dict):
        return {key: approx_nested(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approx_nested, value))
    return pytest.approx(value, rel=3e-3, abs=2e-4) if isinstance(value, float) else value


@pytest.mark.engines
def test_two_ranks_match_enumeration_and_single_process_log(tmp_path):
    run_on_two_ranks(scenario.__name__, tmp_path)
    returned, batches = zip(*(json.loads((tmp_path / f"rank{r}.json").read_text()) for r in (0, 1)), strict=True)
    assert (
        sum(len(batch) for rank in batches for batch in rank) == (6 + 3 + 6 + 3) * scenario.SAMPLE_COUNT
    )  # with padding
    for metrics in returned:
        scenario.assert_matches_enumeration(tmp_path / "sampled", metrics, batches)

    scenario.train_with_fixed_rollouts(tmp_path / "single_process")
    two_rank_log, one_rank_log = (
        read_records(tmp_path / name, "step", "tokens", "eval") for name in ("fixed", "single_process")
    )
    for log in (two_rank_log, one_rank_log):  # TRL averages this over batches, so it depends on the split
        del log[-1]["metrics"]["policy_loss"]
    assert two_rank_log == approx_nested(one_rank_log) and one_rank_log[0]["masked"] and one_rank_log[0]["prompts"] == 3


def test_pass_at_k_selects_best_checkpoint(tmp_path):
    def reward_peaking_at_step_2(completion_ids, trainer_state, **_):
        return [ids[0] % 2 - abs(trainer_state.global_step - 2) for ids in completion_ids]

    steps = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"metric_for_best_model": "pass@4", "load_best_model_at_end": True, "eval_on_start": True}
    trainer = make_sampling_trainer(make_tiny_model(), tmp_path, reward_peaking_at_step_2, **steps, **best)
    trainer.train()
    assert trainer.state.best_global_step == 2 and trainer.state.best_metric == max(
        get_logged_values(trainer, "eval_pass@4")
    )
    assert [record["step"] for record in read_records(tmp_path, "eval")] == [0, 1, 2, 3]


def test_prompt_keys_are_equal_across_seeds_and_dataset_types(tmp_path):
    """The rollouts are fixed, and their `rollout_func` adds a field that differs within a group."""
    results = []
    for seed in (1, 2):
        trainer = make_trainer(make_tiny_model(), make_rollouts(groups=5), tmp_path, seed=seed, batch=4)
        trainer.train()
        trainer.evaluate(trainer.eval_dataset.to_iterable_dataset() if seed == 2 else None)
        results += [(record["prompts"], record["rewards"]) for record in read_records(tmp_path, "eval")]
    assert (
        results[0] == results[1]
        and len(set(results[0][0])) == 5
        and "by_function" not in read_records(tmp_path, "eval")[0]
    )


def test_dataset_without_rewards_has_no_pass_at_k(tmp_path):
    trainer = make_sampling_trainer(make_tiny_model(), tmp_path, lambda prompts, **_: [None] * len(prompts))
    metrics = trainer.evaluate(Dataset.from_dict({"prompt": ["w2"]}))
    assert "eval_entropy" in metrics and not any("pass@" in name for name in metrics)


def compute_split_results(rows, rewards, group_size, ranks=1, batch=None, prompts=None):
    """Split `rows` across ranks and batches, pad the last batch as accelerate does, and return the results."""
    batch = batch or len(rows)
    collectors, size = [HeldOutRewards(prompts, group_size) for _ in range(ranks)], batch * ranks
    padding = (rows[:size] * size)[: -len(rows) % size] if ranks > 1 else []
    rows, rewards = rows + padding, rewards + [99.0] * len(padding)
    for start in range(0, len(rows), size):
        for rank, collector in enumerate(collectors):
            collector.add_batch(rows[start + rank * batch :][:batch], {TOTAL: np.array(rewards[start : start + size])})
    return collectors[0].compute_results(lambda _: [collector.hashes for collector in collectors])


@pytest.mark.parametrize("seed", range(40))
def test_results_are_invariant_to_rank_and_batch_split(seed):
    rng = random.Random(seed)
    count, size = rng.randint(1, 9), rng.randint(1, 5)
    rows = [{"prompt": str(number)} for number in range(count) for _ in range(size)]
    rewards = [rng.random() for _ in rows]
    split = {"ranks": rng.randint(1, 4), "batch": rng.randint(1, 7), "prompts": rng.choice([count, None])}
    assert compute_split_results(rows, rewards, size, **split) == compute_split_results(rows, rewards, size)


def test_duplicate_prompts_get_distinct_order_independent_keys():
    images = [Image.new("L", (2, 2), shade) for shade in (0, 9)]
    rows = [{"prompt": "add", "answer": 1, "image": None}] * 2 + [{"prompt": "add", "answer": 2, "image": None}]
    rows += [{"prompt": "name it", "answer": 0, "image": image} for image in images]
    rewards = [0.0, 0.0, 1.0, 2.0, 3.0]
    forward, backward = compute_split_results(rows, rewards, 1), compute_split_results(rows[::-1], rewards[::-1], 1)
    assert forward == backward and len(set(forward.record["prompts"])) == 5 and forward.metrics["reward"] == 1.2
    other_columns = compute_split_results([rows[-1] | {"answer": 7}], [0.0], 1)
    assert other_columns.record["prompts"][0] in forward.record["prompts"]
