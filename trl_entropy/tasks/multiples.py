"""The multiples task: generate a multiple of `k` in a range. Baseline GRPO collapses to a few numbers."""

import random
import re
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM, AutoTokenizer  # type: ignore[attr-defined]

from .rewards import Completion, get_completion_text
from .task import Policy, Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model generates one digit per token, so the prompt ends with the space that comes before the number.
PROMPT_TEMPLATE = "Between {low} and {high}, one multiple of {k} is "
TEST_SIZE = 96
SETTINGS: dict[str, Any] = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "constant",
    "max_steps": 100,
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": 2,
}


def multiples_reward(
    completions: list[Completion], low: list[int], high: list[int], k: list[int], **_: Any
) -> list[float]:
    """Return 1 for each completion that starts with a multiple of its `k` from `low` to `high` inclusive, else 0."""
    matches = [re.match("[0-9]+", get_completion_text(completion)) for completion in completions]
    return [
        float(match is not None and first <= int(match[0]) <= last and int(match[0]) % divisor == 0)
        for match, first, last, divisor in zip(matches, low, high, k, strict=True)
    ]


def _load_policy() -> Policy:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokenizer


def multiples_task() -> Task:
    """Build the task with 490 prompts: ranges of 21 numbers that start at 10 to 79, and `k` from 3 to 9."""
    cases = [{"low": low, "high": low + 20, "k": k} for low in range(10, 80) for k in range(3, 10)]
    rows = [{"prompt": PROMPT_TEMPLATE.format(**case), **case} for case in cases]
    random.Random(0).shuffle(rows)
    dataset = DatasetDict(train=Dataset.from_list(rows[TEST_SIZE:]), test=Dataset.from_list(rows[:TEST_SIZE]))
    return Task(_load_policy, dataset, multiples_reward, SETTINGS)
