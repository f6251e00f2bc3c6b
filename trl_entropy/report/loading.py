"""Load a `Run` from a run log of any format version, or from a trainer state."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..entropy_trend import StepMeasurement
from ..monitoring import runlog
from ..monitoring.runlog import ENTROPY_EDGES, POSITION_EDGES, Record
from .discovery import derive_run_names, find_run_files
from .runs import TOTAL_REWARD, Evaluation, Run, Sample, Series, TokenTotals
from .trainer_state import read_trainer_state

_CORRUPT_RECORD_ERRORS = (AttributeError, KeyError, TypeError, ValueError)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector. Parsed JSON has no cycles, and scanning its lists takes a sixth of the load time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def load_runs(paths: Sequence[str | Path]) -> list[Run]:
    """Load the runs at `paths`.

    Args:
        paths: Output directories, directories of those, run logs or trainer states.

    Returns:
        One uniquely named run for each distinct file, in the order of `paths`.
    """
    if isinstance(paths, str | Path) or not paths:
        raise ValueError("Pass a list of one or more runs: the output_dir of each.")
    try:
        files = list(
            dict.fromkeys(file.resolve() for path in paths for file in find_run_files(Path(path).expanduser()))
        )
        return list(map(_load_run, files, derive_run_names(files)))
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename}: {error.strerror}. Check the path and permissions.") from error


def _load_run(path: Path, name: str) -> Run:
    corrupt_lines: list[int] = []
    is_trainer_state = path.suffix == ".json"
    records = read_trainer_state(path) if is_trainer_state else runlog.read(path, on_corrupt_line=corrupt_lines.append)
    if not records and corrupt_lines:
        raise ValueError(f"{path} is not a run log. Pass the output_dir of a run instead.")
    if not records:
        raise ValueError(f"{path} contains no records. Train until a step is logged, then try again.")
    run = Run(name, str(path), from_trainer_state=is_trainer_state, corrupt_record_count=len(corrupt_lines))
    try:
        return add_records(run, records)
    except _CORRUPT_RECORD_ERRORS as error:
        raise ValueError(f"{path} is corrupt ({error}). Restore it from a backup, or omit this run.") from error


def add_records(run: Run, records: list[Record]) -> Run:
    """Add `records` to `run` and return it. The last record of a step wins. Corrupt records are counted and skipped."""
    step_records: dict[int, Record] = {}
    evaluations: dict[str, dict[int, Evaluation]] = defaultdict(dict)
    for record in records:
        try:
            step = int(record["step"])
            match record["kind"]:
                case "step":
                    run.readings[step] = StepMeasurement.from_record(record)
                    run.best_reward = record.get("best_reward", run.best_reward)
                    step_records[step] = record
                case "eval":
                    evaluations[str(record["name"])][step] = _parse_evaluation(step, record)
                case "run":
                    run.model = str(record["model"])
                    run.settings = dict(record["settings"])
                    run.config = dict(record["config"]) if "config" in record else None
                    run.seed, run.max_steps = record.get("seed"), record.get("max_steps")
                case "sample":
                    run.samples.append(_parse_sample(step, record))
                case "tokens":
                    run.token_totals.append(_parse_token_totals(step, record))
                case "alarm":
                    run.alarms.append((step, str(record["message"])))
                    if record["alarm"] == "non_finite":  # no step record shows the effect of the last update
                        run.readings[step] = run.readings.get(step, StepMeasurement(None))._replace(non_finite=True)
            run.last_step = max(run.last_step, step)
        except _CORRUPT_RECORD_ERRORS:
            run.corrupt_record_count += 1
    run.readings = dict(sorted(run.readings.items()))
    run.evaluations = {name: [by_step[step] for step in sorted(by_step)] for name, by_step in evaluations.items()}
    _add_step_metrics(run, dict(sorted(step_records.items())))
    run.status = runlog.get_status(records) or _infer_version_1_status(run)
    if run.status == "running" and run.max_steps and run.last_step >= run.max_steps:
        run.status = "finished"  # only the last evaluation or checkpoint remains
    return run


def _infer_version_1_status(run: Run) -> str:
    """Infer the status without an `end` record: format version 1 always logs sample completions at the final step."""
    last_reading = run.readings.get(run.last_step)
    has_tokens = last_reading is not None and last_reading.entropy is not None
    return "running" if has_tokens and run.samples and run.samples[-1].step < run.last_step else "finished"


def _add_step_metrics(run: Run, records: dict[int, Record]) -> None:
    """Convert the step `records` to arrays by column, which is several times faster than by value."""
    steps = np.array(list(records), dtype=int)
    rows = [record["metrics"] for record in records.values()]
    for name in sorted(set().union(*rows)):
        values = np.array([row.get(name) for row in rows], dtype=float)
        if (is_finite := np.isfinite(values)).any():
            run.train_metrics[name] = Series(steps[is_finite], values[is_finite])
    histograms = {step: record["histogram"] for step, record in records.items() if any(record.get("histogram", ()))}
    positions = {step: record["by_position"] for step, record in records.items() if record.get("by_position")}
    run.histograms = _pad_rows(histograms, len(ENTROPY_EDGES), 0) if histograms else None
    run.position_entropy = _pad_rows(positions, len(POSITION_EDGES), math.nan) if positions else None


def _pad_rows(rows_by_step: dict[int, list], width: int, padding_value: float) -> Series:
    padded = np.array([row + [padding_value] * (width - len(row)) for row in rows_by_step.values()], dtype=float)
    return Series(np.array(list(rows_by_step)), padded.reshape(len(rows_by_step), width))


def _parse_evaluation(step: int, record: Record) -> Evaluation:
    metrics = {name: value for name, value in record["metrics"].items() if math.isfinite(value)}
    prompts = record.get("prompts", [])
    tables = {TOTAL_REWARD: record["rewards"], **record.get("by_function", {})} if prompts else {}
    rewards = {name: np.array(table, dtype=float).reshape(len(prompts), -1) for name, table in tables.items()}
    return Evaluation(step, metrics, prompts, rewards)


def _parse_sample(step: int, record: Record) -> Sample:
    advantage, *entropies = (None if x is None else float(x) for x in (record.get("advantage"), *record["entropy"]))
    return Sample(step, str(record["prompt"]), advantage, list(zip(map(str, record["tokens"]), entropies, strict=True)))


def _parse_token_totals(step: int, record: Record) -> TokenTotals:
    top_tokens = [(str(text), int(count), float(entropy)) for text, count, entropy in record["top"]]
    by_position = [float(entropy) for _, entropy in record["positions"]]
    return TokenTotals(int(record["first_step"]), step, float(record["entropy"]), top_tokens, by_position)
