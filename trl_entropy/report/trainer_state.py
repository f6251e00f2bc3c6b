"""Convert a `trainer_state.json`, as upstream TRL writes it, to run log records."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..monitoring.runlog import Record

_EVAL_METRIC_PATTERN = re.compile(r"(eval[^/]*?)_(reward|entropy|pass@\d+|rewards/.+/pass@\d+)")


def read_trainer_state(path: Path) -> list[Record]:
    """Return the run log records equivalent to the trainer state at `path`. Raise `ValueError` if it is incomplete."""
    try:
        state = json.loads(path.read_bytes())
        if not (history := state["log_history"]):
            return []
        records = [record for entry in history for record in _convert_log_entry(entry)]
        step, max_steps = state.get("global_step", history[-1]["step"]), state.get("max_steps")
        header = {"kind": "run", "step": step, "version": 2, "model": "", "settings": {}, "max_steps": max_steps}
        if max_steps is None or step >= max_steps:
            records.append({"kind": "end", "step": step, "status": "finished"})
        elif any("train_runtime" in entry for entry in history[-3:]):  # logged when `train` returns
            records.append({"kind": "end", "step": step, "status": "stopped"})
        return [header, *records]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        remedy = "Pass the output_dir of a run, or an earlier checkpoint."
        raise ValueError(f"{path} is not a complete trainer_state.json. {remedy}") from error


def _convert_log_entry(entry: dict[str, Any]) -> Iterator[Record]:
    numbers = {name: value for name, value in entry.items() if isinstance(value, int | float)}
    if "reward" in entry or "entropy" in entry or "loss" in entry:
        yield _build_step_record(entry["step"], numbers)
    metrics_by_dataset: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in numbers.items():
        if match := _EVAL_METRIC_PATTERN.fullmatch(name):
            metrics_by_dataset[match[1]][match[2]] = value
    for name, metrics in metrics_by_dataset.items():
        yield {"kind": "eval", "step": entry["step"], "name": name, "metrics": metrics}


def _build_step_record(step: int, metrics: dict[str, float]) -> Record:
    record = {"kind": "step", "step": step, "metrics": metrics}
    # TRL excludes NaN from its means. An infinite gradient norm alone is normal in float16, which skips the step.
    has_entropy = math.isfinite(metrics.get("entropy", math.nan))
    if not has_entropy and not math.isfinite(metrics.get("grad_norm", 0)):
        record["non_finite"] = ["grad_norm"]
    elif metrics.get("completions/clipped_ratio") == 1 and not metrics.get("entropy"):
        metrics.pop("entropy", None)  # every token was masked, which upstream TRL logs as an entropy of 0
        record["masked"] = 1.0
    return record
