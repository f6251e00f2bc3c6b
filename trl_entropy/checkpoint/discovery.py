"""Finds the latest run in an output directory, without modification times, which copying a directory changes.

Each `train` call tags its checkpoints and its log with a run id: its start time, and the fingerprints of the untagged
trainer states that were already in the directory. An untagged state that is not among those is newer than the call.
"""

import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import files
from .files import RunId


class SavedState(NamedTuple):
    """A checkpoint or an output directory that contains a complete trainer state."""

    path: Path
    fingerprint: str
    is_from_upstream: bool
    run_id: RunId | None


def _read_saved_state(path: Path) -> SavedState | None:
    """Describe the trainer state in the directory `path`, or return None if it is missing, incomplete or invalid."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        trainer_state = json.loads((path / files.TRAINER_STATE_FILE).read_bytes())
        for file in path.glob(files.TRL_CONTROLLER_FILE):
            json.loads(file.read_bytes())
        run_id = None
        with suppress(ValueError):  # a corrupt state file is reported when its checkpoint is loaded
            run_id = files.load_state(path, trainer_state).get("run_id")
        entry = next((entry for entry in reversed(trainer_state["log_history"]) if "entropy" in entry), None)
        is_from_upstream = not run_id and entry is not None and not {"entropy/p50", "entropy/control"} & entry.keys()
        return SavedState(path, files.compute_fingerprint(trainer_state), is_from_upstream, run_id)
    return None


def is_complete_checkpoint(path: Path) -> bool:
    """Return whether the directory `path` contains a complete trainer state."""
    return _read_saved_state(path) is not None


def _list_checkpoints(output_dir: Path) -> list[SavedState]:
    """Return the complete checkpoints in `output_dir`: the latest run's first, then by descending step."""
    paths = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    states = [state for state in map(_read_saved_state, paths) if state]
    latest_id = max((state.run_id for state in states if state.run_id), key=lambda x: x["started_at"], default=None)

    def get_sort_key(state: SavedState) -> tuple[int, int]:
        is_current = state.run_id == latest_id if state.run_id else not predates_run(state, latest_id)
        return is_current * (1 + state.is_from_upstream), int(state.path.name.removeprefix("checkpoint-"))

    return sorted(states, key=get_sort_key, reverse=True)


def list_trainer_states(output_dir: Path) -> list[SavedState]:
    """Return the trainer state of `output_dir` itself, if any, and then those of its checkpoints, latest first."""
    return [state for state in (_read_saved_state(output_dir), *_list_checkpoints(output_dir)) if state]


def predates_run(state: SavedState, run_id: RunId | None) -> bool:
    """Return whether the untagged `state` already existed when the `train` call `run_id` started."""
    return run_id is not None and state.fingerprint in run_id["outdates"]


def create_run_id(output_dir: Path) -> RunId:
    """Return the id of a `train` call that is starting in `output_dir`."""
    untagged = {state.fingerprint for state in list_trainer_states(output_dir) if not state.run_id}
    return {"started_at": time.time(), "outdates": sorted(untagged)}


def find_last_checkpoint(output_dir: Path) -> Path:
    """Return the latest run's highest complete checkpoint in `output_dir`. Raise `ValueError` if there is none."""
    if not (checkpoints := _list_checkpoints(output_dir)):
        raise ValueError(f"{output_dir} has no complete checkpoint. Check `output_dir`, or start without resuming.")
    return checkpoints[0].path
