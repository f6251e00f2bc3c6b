"""Counts host synchronizations with the GPU."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..measure import DEVICE


@contextmanager
def count_synchronizations(counts: Counter[str]) -> Iterator[None]:
    """Add the host synchronizations inside the context to `counts`, keyed by the source file that caused them."""
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else lambda mode: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            yield
        finally:
            set_mode("default")
    synchronizations = (entry for entry in caught if "synchronizing CUDA operation" in str(entry.message))
    counts.update("/".join(Path(entry.filename).parts[-2:]) for entry in synchronizations)
