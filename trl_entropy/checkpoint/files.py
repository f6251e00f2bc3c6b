"""The names of this package's checkpoint files, and the JSON state file. See docs/architecture.md. Imports no torch."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

VERSION = 2
STATE_FILE = "entropy_state.json"
REPLAY_FILE = "entropy_replay.safetensors"
ROLLOUTS_FILE = "entropy_rollouts_{rank}.safetensors"
# transformers writes this file last, so a checkpoint is complete once it parses.
TRAINER_STATE_FILE = "trainer_state.json"
# With `use_adaptive_entropy`, TRL writes this file after that one.
TRL_CONTROLLER_FILE = "entropy_ctrl_state.json"

type RunId = dict[str, Any]  # identifies one `train` call; see `create_run_id`


@contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Convert errors from parsing the file at `path` into a `ValueError` that names the file and the remedy."""
    try:
        yield
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError) as error:
        remedy = "Resume from another checkpoint, or delete the file to continue without its state."
        raise ValueError(f"{path} is corrupt. {remedy}") from error


def compute_fingerprint(trainer_state: dict[str, Any]) -> str:
    """Hash the progress and the last log entry of `trainer_state`, ignoring settings that users edit in that file."""
    progress = [trainer_state.get(name) for name in ("global_step", "num_input_tokens_seen")]
    text = json.dumps([progress, trainer_state["log_history"][-1:]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def save_state(directory: Path, state: dict[str, Any], trainer_state: dict[str, Any]) -> None:
    """Write `state` to `directory`, with the format version and the fingerprint of `trainer_state`."""
    state = {"version": VERSION, "beside": compute_fingerprint(trainer_state), **state}
    (directory / STATE_FILE).write_text(json.dumps(state, indent=1), encoding="utf-8")


def load_state(directory: Path, trainer_state: dict[str, Any]) -> dict[str, Any]:
    """Read the state in `directory`, converted to the current keys.

    The result is empty if the file is missing or was not saved with `trainer_state`, as when upstream TRL has
    overwritten the checkpoint.
    """
    if not (path := directory / STATE_FILE).exists():
        return {}
    with report_corruption(path):
        state = json.loads(path.read_bytes())
        is_newer_format = state["version"] > VERSION
    if is_newer_format:
        raise ValueError(f"{path} has format version {state['version']}. Upgrade trl_entropy to resume from it.")
    fingerprint = compute_fingerprint(trainer_state)
    with report_corruption(path):
        if state["beside"] != fingerprint:
            return {}
        return _upgrade_version_1(state) if state["version"] == 1 else state


def _upgrade_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Rename three keys of `state`, add the missing ones, and extract the temperature that all its rollouts share."""
    if target := state["controller"].get("target"):
        target |= {"advantage_scale": target.pop("force"), "signal_sum": target.pop("braked")}
    renamed = {"run_id": state.pop("stamp"), "temperature": state.pop("rollout_kind")[2]}
    return state | renamed | {"reward_scales": {}, "partial_rewards": []}
