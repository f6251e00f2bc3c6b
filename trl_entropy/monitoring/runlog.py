"""The run log: one JSON object per line, appended during training. Imports no torch.

Every record has a `kind` and the optimizer `step` that it belongs to, counted from 1 (0 is before training). This is
format version 2. It only adds to version 1, which lacks what is marked (2). Readers skip kinds and keys that they do
not know. Entropy is in nats.

run: the first record, repeated after each resume. The last one applies.
    version           The format version. A resumed log can hold records of both.
    model             The model's name or path.
    settings          The entropy options that differ from their defaults and take effect.
    stamp             The run id, which identifies this `train` call; see `checkpoint/discovery.py`.
    seed (2)          The run's `seed`.
    max_steps (2)     The step at which the run is to end.
    config (2)        Name -> JSON value, for everything but the seed that determines the trained model: every option
                      that differs from its default (`settings` among them), `model`, `reward_funcs`, `processes`,
                      `train_prompts`, `tools` and `peft.*`. Runs with equal `config` differ only in seed. It has no
                      credentials or addresses, and no options for logging, saving or evaluation.

step: one for each optimizer step.
    metrics           Name -> number; see docs/metrics.md. One that is undefined or not finite is omitted. Version 2
                      adds `completions/clipped_ratio`, `groups/all_wrong` and `groups/all_right`, and with several
                      reward functions `rewards/NAME/mean`, `rewards/NAME/all_wrong` and `rewards/NAME/all_right`.
    histogram         Token counts; see `ENTROPY_EDGES`. Absent, like `by_position`, in a step without tokens.
    by_position       Mean entropy or null; see `POSITION_EDGES`. Truncated after the last bin with tokens.
    best_reward (2)   The highest total reward of any training completion so far. Absent until there is one.
    non_finite (2)    The names of what was NaN or infinite, such as "policy_loss". Absent if nothing was.
    masked (2)        The fraction of this step's sampled tokens that `mask_truncated_completions` dropped, if any.
    reused (2)        True if the step sampled nothing, and trained on an earlier step's generation batch.
    prompts (2)       How many prompts the step's entropy comes from, counted up to 64, and its standard error over
    error (2)         them. Both are absent with fewer than two prompts.

eval: one for each evaluation of one dataset. It may follow `end`, and replaces an earlier one of equal step and name.
    name              The metric prefix, such as "eval" or "eval_hard".
    metrics           Without that prefix. Version 2 adds `pass@K`, and with several reward functions
                      `rewards/NAME/pass@K`; see `pass_at_k.py`.
    prompts (2)       A distinct key for each prompt, in sorted order. It is a hash, equal across runs and seeds.
    rewards (2)       For each of those prompts, its samples' weighted total rewards; null where there is none.
    by_function (2)   Only with several reward functions: name -> a table like `rewards`, unweighted.

sample: the best or the worst completion of a step.
    prompt
    advantage         Null if it is not finite.
    tokens, entropy   Text pieces, and a number for each; null where the token is not in the loss.

tokens (2): entropy by token and position, for the steps from `first_step` to `step`. These spans do not overlap.
They exclude steps in which TRL found a secret in a completion.
    first_step
    count, entropy    The number of tokens in the span, and the sum of their entropy.
    top               [text, count, sum of entropy] of the sampled tokens with the largest sums, largest first. The
                      entropy is that of the distribution that the token was drawn from. Two entries can share a text.
    positions         [count, sum of entropy] for each bin of `POSITION_EDGES`, up to the last with tokens.

alarm:
    alarm             "collapse", "runaway" (an entropy explosion), "truncation" (2) or "non_finite" (2).
    message           The diagnosis and the remedy.

end (2): the last record of a `train` call. Without one after the last `run`, the run is in progress or was killed.
    status            "finished" at `max_steps`, "stopped" before it by a callback, "interrupted" or "failed".
"""

import json
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

VERSION = 2
# `push_to_hub` skips names that start with an underscore, which keeps prompts and completions off the Hub.
FILE_NAME = "_entropy_log.jsonl"
# Lower edges of the bins. The last bin of each is open-ended.
ENTROPY_EDGES = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
POSITION_EDGES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)

Record = dict[str, Any]
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


class Alarm(StrEnum):
    """The values of an `alarm` record's `alarm` field."""

    COLLAPSE = "collapse"
    EXPLOSION = "runaway"
    TRUNCATION = "truncation"
    NON_FINITE = "non_finite"


class RunStatus(StrEnum):
    """The values of an `end` record's `status` field, and `RUNNING` for a run without that record."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


def _is_record(value: Any) -> bool:
    has_kind = isinstance(value, dict) and "kind" in value
    return has_kind and isinstance(value.get("step"), int) and isinstance(value.get("version", VERSION), int)


def read(path: Path, on_corrupt_line: Callable[[int], object] | None = None) -> list[Record]:
    """Read a run log of any version up to `VERSION`. A last line that a killed process left incomplete is dropped.

    Args:
        path: The log file.
        on_corrupt_line: Receives the number of each other corrupt line, from 1. Without it, one raises `ValueError`.

    Returns:
        The valid records, in file order.
    """
    lines = [(number, line) for number, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()]
    records: list[Record] = []
    for number, line in lines:
        try:
            record = json.loads(line)
        except ValueError:
            if number == lines[-1][0]:
                break
            record = None
        if _is_record(record):
            if record.get("version", VERSION) > VERSION:
                raise ValueError(f"{path} has format version {record['version']}. Upgrade trl_entropy to open it.")
            records.append(record)
        elif on_corrupt_line:
            on_corrupt_line(number)
        else:
            remedy = "Delete that line to open the rest." if records else "Give a run's `output_dir` instead."
            raise ValueError(f"Line {number} of {path} is not a run log record. {remedy}")
    return records


def get_status(records: Sequence[Record]) -> str | None:
    """Return the `RunStatus` value of the last `train` call in `records`, or None for version 1, which has none."""
    for record in reversed(records):
        if record["kind"] == "end":
            return str(record["status"])
        if record["kind"] == "run":
            return RunStatus.RUNNING if record.get("version", 1) >= 2 else None
    return None


def encode_records(records: Iterable[Record]) -> bytes:
    """Serialize `records` as JSON Lines."""
    return "".join(_ENCODER.encode(record) + "\n" for record in records).encode()


def append(path: Path, records: Iterable[Record]) -> None:
    """Append `records` to the log at `path`."""
    with path.open("ab") as file:
        file.write(encode_records(records))


def start(path: Path, header: Record) -> None:
    """Append a `run` record with the fields of `header` to `path`. This is for scripts; a trainer uses `LogWriter`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    append(path, [{"kind": "run", "version": VERSION, **header}])
