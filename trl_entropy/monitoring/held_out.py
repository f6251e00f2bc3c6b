"""Groups one evaluation's rewards by prompt, over all batches and ranks, and computes pass@k from them."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import batched, cycle, islice
from typing import Any, NamedTuple

import numpy as np

from .pass_at_k import compute_pass_at_k
from .rewards import TOTAL
from .runlog import Record

_PROMPT_COLUMNS = ("prompt", "image", "images")


class ExampleHashes(NamedTuple):
    prompt: str
    all_columns: str  # distinguishes equal prompts with different answers or environments


class HeldOutResults(NamedTuple):
    metrics: dict[str, float]
    record: Record  # the per-prompt fields of the run log's `eval` record
    completion_count: int  # of all ranks, without padding


def _serialize_value(value: Any) -> Any:
    """Return a JSON-serializable substitute for `value`, without memory addresses, which differ between runs."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):  # an image
        value = value.tobytes()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _hash_columns(row: Mapping[str, Any], columns: Sequence[str]) -> str:
    text = json.dumps([row[name] for name in columns if row.get(name) is not None], default=_serialize_value)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _infer_unpadded_length(hashes: list[ExampleHashes], batch_size: int, group_size: int) -> int:
    """Return the number of `hashes` that are not padding.

    accelerate pads an iterable dataset's last batch by repeating the first batch, and does not report the amount.
    """
    last_batch_start = len(hashes) - batch_size
    for length in range((last_batch_start // group_size + 1) * group_size, len(hashes), group_size):
        if hashes[length:] == list(islice(cycle(hashes[: min(length, batch_size)]), len(hashes) - length)):
            return length
    return len(hashes)


class HeldOutRewards:
    """Collects the rewards of `prompt_count` prompts (None if unknown) with `group_size` completions each."""

    def __init__(self, prompt_count: int | None, group_size: int) -> None:
        self._prompt_count = prompt_count
        self._group_size = group_size
        self._column_names: list[str] = []
        self.hashes: list[list[ExampleHashes]] = []  # of this rank, by batch
        self._rewards: list[dict[str, np.ndarray]] = []  # of all ranks, by batch

    def add_batch(self, examples: Sequence[Mapping[str, Any]], rewards: dict[str, np.ndarray]) -> None:
        """Record this rank's `examples` and all ranks' `rewards`, as returned by `get_reward_columns`."""
        # Padding reuses the first batch's objects, to which TRL has since added the outputs of a `rollout_func`.
        names = self._column_names = self._column_names or sorted(examples[0])
        hashes = [ExampleHashes(_hash_columns(row, _PROMPT_COLUMNS), _hash_columns(row, names)) for row in examples]
        self.hashes.append(hashes)
        self._rewards.append(rewards)

    def compute_results(self, gather: Callable[[Any], list[Any]]) -> HeldOutResults:
        """Return pass@k and the rewards by prompt. `gather` is an all-gather, so every rank must call this."""
        by_rank = gather(self.hashes)
        hashes = [entry for batch in zip(*by_rank, strict=True) for shard in batch for entry in shard]
        if not hashes:
            return HeldOutResults({}, {}, 0)
        if self._prompt_count is not None:
            hashes = hashes[: self._prompt_count * self._group_size]
        elif len(by_rank) > 1:
            hashes = hashes[: _infer_unpadded_length(hashes, len(self._rewards[-1][TOTAL]), self._group_size)]
        groups = self._group_by_prompt(hashes)

        metrics: dict[str, float] = {}
        tables = {}
        for name in self._rewards[0]:
            rewards = np.concatenate([*(batch[name] for batch in self._rewards), [np.nan]])  # index -1 selects NaN
            table = rewards[list(groups.values())]
            tables[name] = [list(map(_round_reward, samples)) for samples in table.tolist()]
            prefix, mean_name = ("", "reward") if name == TOTAL else (f"rewards/{name}/", f"rewards/{name}/mean")
            if by_k := compute_pass_at_k(table):
                metrics |= {mean_name: by_k[1]} | {f"{prefix}pass@{k}": value for k, value in by_k.items()}
        record: Record = {"prompts": list(groups), "rewards": tables.pop(TOTAL)}
        return HeldOutResults(metrics, record | ({"by_function": tables} if tables else {}), len(hashes))

    def _group_by_prompt(self, hashes: list[ExampleHashes]) -> dict[str, list[int]]:
        """Map each prompt's key to its completions' indices in `hashes`, padded to the group size with -1."""
        indices = defaultdict(list)
        for index, example in enumerate(hashes):
            indices[example].append(index)
        variant_counts = Counter(example.prompt for example in indices)
        groups = {}
        for example, occurrences in indices.items():
            key = example.prompt if variant_counts[example.prompt] == 1 else example.all_columns
            for repeat, group in enumerate(batched(occurrences, self._group_size)):  # the dataset may have duplicates
                groups[f"{key}-{repeat + 1}" if repeat else key] = [*group] + [-1] * (self._group_size - len(group))
        return dict(sorted(groups.items()))


def _round_reward(reward: float) -> float | None:
    """Return `reward` in its shortest JSON form at float32 precision, or None if it is not finite."""
    if not math.isfinite(reward):
        return None
    return int(reward) if reward.is_integer() else float(f"{reward:.7g}")
