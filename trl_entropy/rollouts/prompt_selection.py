"""Draws further training prompts, independently of the data loader, which runs ahead and differs between ranks."""

from typing import Any

import numpy as np
from transformers.trainer_utils import has_length

from ..distributed import DataParallelGroup
from ..methods import random_keys


def require_random_access(dataset: Any, option: str) -> None:
    """Raise `ValueError` if the rows of `dataset`, from which `option` draws, cannot be read by index."""
    if not (has_length(dataset) and hasattr(dataset, "__getitem__")):
        raise ValueError(f"`{option}` draws prompts from `train_dataset` by index. Pass a `Dataset`, not a stream.")


def draw_row_indices(dataset: Any, count: int, *keys: int) -> np.ndarray:
    """Return `count` uniform row indices of `dataset`, with replacement. They depend only on `keys`."""
    return (random_keys.hash_to_uniform(*keys, np.arange(count)) * len(dataset)).astype(np.int64)


def read_local_examples(
    dataset: Any, row_indices: np.ndarray, group_size: int, group: DataParallelGroup
) -> list[dict[str, Any]]:
    """Repeat each of `row_indices` `group_size` times, and return this rank's slice of those rows of `dataset`."""
    return [
        dict(dataset[index]) for index in row_indices.repeat(group_size).reshape(group.size, -1)[group.rank].tolist()
    ]
