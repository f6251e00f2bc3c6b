"""`Snapshot`, the state that this package adds to a checkpoint, and its serialization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.rollout import Rollout
from ..distributed import DataParallelGroup
from ..trl_adapter.batch_format import RolloutBatch, copy_batches_to_host, unpad_batch
from . import files
from .rollout_files import load_batches, load_rollouts, save_batches, save_rollouts


@dataclass(frozen=True)
class Snapshot:
    """The state between two optimizer steps. The defaults represent a checkpoint of upstream TRL."""

    global_step: int = -1
    run_id: files.RunId | None = None
    controller: dict[str, dict[str, Any]] = field(default_factory=dict)  # controller name -> its `state_dict`
    reward_scales: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # column name -> `RewardScale` fields
    partial_rewards: Sequence[int] = ()  # from `find_partial_reward_functions`
    alarms: dict[str, Any] = field(default_factory=dict)  # the monitor's `state_dict`
    rows_sampled: int = 0  # the number of rollouts sampled so far
    micro_step: int = 0  # TRL's micro-batch counter
    batching: list[int] | None = None  # the world size and batch sizes for which `micro_step` and `rollouts` are valid
    replay_rows: Sequence[Rollout] | None = None
    rollouts: Sequence[RolloutBatch] = ()  # this rank's micro-batches, if later steps reuse them


# The fields that are stored in the JSON state file, under their own names.
_JSON_FIELDS = "run_id controller reward_scales partial_rewards alarms rows_sampled micro_step batching"


def save_snapshot(
    snapshot: Snapshot, directory: Path, trainer_state: dict[str, Any], group: DataParallelGroup, is_writer: bool
) -> None:
    """Write a snapshot to a checkpoint. Every process must call this.

    Args:
        snapshot: The state to save.
        directory: The checkpoint directory.
        trainer_state: The fields of the `TrainerState` that transformers saves next.
        group: The data-parallel group. Each rank writes its own rollouts.
        is_writer: Whether this process writes the state that all ranks share; one does, or one per node.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if is_writer:
        (directory / files.TRAINER_STATE_FILE).unlink(missing_ok=True)  # marks an older checkpoint here as incomplete
        state = {name: getattr(snapshot, name) for name in _JSON_FIELDS.split()}
        state["replay_rows"] = None if snapshot.replay_rows is None else len(snapshot.replay_rows)
        files.save_state(directory, state, trainer_state)
        if snapshot.replay_rows:
            save_rollouts(directory / files.REPLAY_FILE, snapshot.replay_rows)
    if group.tensor_parallel_rank == 0:
        path = directory / files.ROLLOUTS_FILE.format(rank=group.rank)
        path.unlink(missing_ok=True)
        save_batches(path, snapshot.rollouts)


def load_snapshot(directory: Path, trainer_state: dict[str, Any], group: DataParallelGroup) -> Snapshot:
    """Read the snapshot of a checkpoint. A corrupt file raises a `ValueError` that names it.

    Args:
        directory: The checkpoint directory.
        trainer_state: The fields of the checkpoint's `TrainerState`.
        group: The data-parallel group, whose rank selects the rollouts file.

    Returns:
        The snapshot, with defaults for the fields whose files are missing.
    """
    if not (state := files.load_state(directory, trainer_state)):
        return Snapshot()
    with files.report_corruption(directory / files.STATE_FILE):
        values = {name: state[name] for name in _JSON_FIELDS.split()}
        replay_size = state["replay_rows"]
    temperature = state["temperature"] if state["version"] == 1 else None

    values["replay_rows"] = [] if replay_size == 0 else None
    if replay_size and (path := directory / files.REPLAY_FILE).exists():
        with files.report_corruption(path):
            if state["version"] == 1:  # it stores the replay buffer as one padded batch
                values["replay_rows"] = unpad_batch(*copy_batches_to_host(load_batches(path, "cpu", temperature)))
            else:
                values["replay_rows"] = load_rollouts(path)
    if (path := directory / files.ROLLOUTS_FILE.format(rank=group.rank)).exists():
        with files.report_corruption(path):
            values["rollouts"] = load_batches(path, group.device, temperature)
    return Snapshot(trainer_state["global_step"], **values)
