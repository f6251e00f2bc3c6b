"""Finds the resume position in a streaming dataset of unknown length.

transformers treats such a dataset as one unbounded epoch, so it restarts the dataset if the run had passed its end.
Remove once transformers resumes a streaming dataset at the saved epoch.
"""

import json
import math
from pathlib import Path


def read_stream_position(trainer_state_file: Path, accumulation_steps: int) -> tuple[int, int]:
    """Return the epoch index and the number of batches consumed in it, from `trainer_state_file`.

    The saved `epoch` encodes both: its fraction counts batches as if an epoch lasted `max_steps * accumulation_steps`.
    """
    state = json.loads(trainer_state_file.read_bytes())
    progress = state["epoch"] or 0
    epoch = max(0, math.ceil(progress) - 1)
    return epoch, round((progress - epoch) * state["max_steps"] * accumulation_steps)
