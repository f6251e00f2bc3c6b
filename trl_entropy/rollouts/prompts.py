"""Validation of the dataset's `prompt` column, before TRL reads it."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset


def require_prompt(example: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the dataset row `example` has no `prompt`."""
    if "prompt" not in example:
        columns = ", ".join(f"`{name}`" for name in example) or "none"
        raise ValueError(
            f"The dataset has no `prompt` column. Its columns are: {columns}. "
            'Rename the one that holds the prompts, as in `dataset.rename_column("question", "prompt")`.'
        )


def require_prompt_columns(*datasets: Any) -> None:
    """Check the first row of each dataset, or dict of datasets. Streams may be slow, so they are skipped."""
    for dataset in datasets:
        if isinstance(dataset, dict):
            require_prompt_columns(*dataset.values())
        elif isinstance(dataset, Dataset) and len(dataset):
            require_prompt(dataset[0])
