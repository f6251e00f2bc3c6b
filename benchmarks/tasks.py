"""The tasks on which the methods are compared."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from datasets import Dataset, DatasetDict

from trl_entropy.tasks import walks
from trl_entropy.tasks.multiples import multiples_task
from trl_entropy.tasks.task import Policy, Task
from trl_entropy.tasks.tiny import build_tiny_policy


def build_residue_task() -> Task:
    """Build a task that plain GRPO solves, so control cannot help. The reward is the fraction of correct tokens."""

    def same_remainder(completion_ids: list[list[int]], key: list[int], **_: Any) -> list[float]:
        pairs = zip(completion_ids, key, strict=True)
        return [sum(token < 30 and token % 3 == expected % 3 for token in ids) / 3 for ids, expected in pairs]

    def load_policy() -> Policy:
        torch.manual_seed(0)
        return build_tiny_policy([*map(str, range(30))])

    rows = [{"prompt": f"{prefix} {key}", "key": key} for prefix in range(30) for key in range(6)]
    random.Random(0).shuffle(rows)
    dataset = DatasetDict(train=Dataset.from_list(rows[32:]), test=Dataset.from_list(rows[:32]))
    settings = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "max_steps": 200, "max_completion_length": 3}
    return Task(load_policy, dataset, same_remainder, walks.SETTINGS | settings)


class BenchmarkTask(NamedTuple):
    build: Callable[[], Task]
    start_entropy: float  # in nats, because TRL's adaptive rule takes an absolute `entropy_target`


TASKS = {
    "multiples": BenchmarkTask(multiples_task, 2.2),
    "route": BenchmarkTask(walks.build_route_task, 1.1),
    "habit": BenchmarkTask(walks.build_habit_task, 0.5),
    "maze": BenchmarkTask(walks.build_maze_task, 1.0),
    "residue": BenchmarkTask(build_residue_task, 3.4),
}
