"""The built-in tasks, and the benchmark that trains on them."""

import json
import sys

import pytest

from benchmarks import control
from trl_entropy.tasks import walks
from trl_entropy.tasks.multiples import multiples_reward, multiples_task


@pytest.mark.parametrize(
    "build_task", [multiples_task, walks.build_route_task, walks.build_habit_task, walks.build_maze_task]
)
def test_train_and_test_prompts_are_disjoint(build_task):
    train, test = (set(build_task().dataset[split]["prompt"]) for split in ("train", "test"))
    assert len(test) >= 80 and len(train) > 3 * len(test) and not train & test


def test_multiples_reward_accepts_only_multiples_in_range():
    expected = {"21": 1, "42": 1, "28.": 1, "14": 0, "49": 0, "22": 0, " 21": 0, "": 0, "2x": 0}
    count = len(expected)
    assert multiples_reward(list(expected), [21] * count, [42] * count, [7] * count) == list(expected.values())


def test_valid_walk_follows_edges_to_goal():
    ring = [{1: 1.0}, {2: 1.0}, {3: 1.0}, {0: 1.0}]
    expected = {(1, 2): True, (1, 2, 99): True, (2,): False, (1,): False, (1, 99, 2): False, (): False}
    assert {walk: walks._is_valid_walk(ring, walk, 0, 2) for walk in expected} == expected


def test_control_benchmark_trains_missing_runs_and_prints_only_complete_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(walks, "PRETRAINING_BATCHES", 20)
    monkeypatch.setitem(walks.SETTINGS, "max_steps", 2)
    monkeypatch.setattr(control.logging, "disable", lambda level: None)
    control.run_method(tmp_path, "route", "auto", 0)
    control.get_task.cache_clear()
    result = json.loads(control.get_result_path(tmp_path, "route", "auto", 0).read_text())
    assert 0 <= result["pass@1"] <= result["pass@8"] <= 1

    for seed, score in enumerate([0.5, 0.6, 0.7, 0.8, 0.9]):
        control.get_result_path(tmp_path, "route", "plain", seed).write_text(json.dumps(result | {"pass@1": score}))
    control.run_method(tmp_path, "route", "plain", 0)
    monkeypatch.setattr(
        sys, "argv", ["control", "--tasks", "route", "--no-training", "--output-directory", str(tmp_path)]
    )
    control.main()
    table = capsys.readouterr().out
    assert "| route | plain | 5 | 70 ± 20 | 50 |" in table and "auto" not in table
