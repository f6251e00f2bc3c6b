"""Synthetic run logs, built from entropy curves and reward tables."""

import numpy as np

from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.pass_at_k import compute_pass_at_k
from trl_entropy.report.loading import add_records
from trl_entropy.report.runs import Run

PROGRESS = np.linspace(0, 1, 30)
COLLAPSE = 0.05 + 2.55 * np.exp(-((PROGRESS / 0.25) ** 2))
STEADY = np.full(30, 2.0)
TARGET = {"entropy_control": "target"}
AUTO = {"entropy_control": "auto"}


def make_rewards(*parts):
    """Return rewards of shape (prompts, 8). Each of `parts` is a prompt count and the correct samples per prompt."""
    return np.array(
        [
            [1.0] * correct_count + [0.0] * (8 - correct_count)
            for prompts, correct_count in parts
            for _ in range(prompts)
        ]
    )


UNTRAINED = make_rewards((40, 1), (60, 0))  # pass@1 0.05, pass@8 0.4
DIVERSE = make_rewards((50, 8), (42, 4), (8, 0))  # 0.71, 0.92
SATURATED = make_rewards((44, 8), (4, 1), (52, 0))  # 0.445, 0.48
SOLVED = make_rewards((100, 8))


def make_eval_record(step, rewards, name="eval", prompts=None, **by_function):
    def to_json_list(values):
        return np.where(np.isnan(values), None, values).tolist()

    metrics = {"reward": float(np.nanmean(rewards))} | {
        f"pass@{k}": value for k, value in compute_pass_at_k(rewards).items()
    }
    for function, values in by_function.items():
        metrics |= {f"rewards/{function}/pass@{k}": value for k, value in compute_pass_at_k(values).items()}
    record = {"kind": "eval", "step": step, "name": name, "metrics": metrics, "rewards": to_json_list(rewards)}
    record["prompts"] = prompts or [f"{index:04}" for index in range(len(rewards))]
    return record | ({"by_function": {k: to_json_list(v) for k, v in by_function.items()}} if by_function else {})


def make_records(
    entropy=STEADY, reward=None, target=None, settings=None, *, held_out=(), metrics=None, extra=(), **header
):
    """Build a run log. `held_out` has the first and last evaluation's rewards. `status=None` omits the end record."""
    steps = len(entropy)
    status = header.pop("status", "finished")
    best = {"best_reward": header.pop("best_reward", 1.0)}
    settings = settings or {}
    config = settings | header.pop("config", {})
    defaults = {"model": "tiny", "settings": settings, "config": config, "seed": 0, "max_steps": steps}
    records = [{"kind": "run", "step": 0, "version": 2, **defaults, **header}]
    columns = {"entropy": entropy, "reward": reward, "entropy/target": target, **(metrics or {})}
    columns = {name: np.broadcast_to(values, steps).tolist() for name, values in columns.items() if values is not None}
    columns.setdefault("policy_loss", [0.0] * steps)
    for index in range(steps):
        values = {name: column[index] for name, column in columns.items()}
        noise = {"prompts": 8, "error": 0.05 * values["entropy"]} if values["entropy"] else {}
        records.append({"kind": "step", "step": index + 1, "metrics": values, **best, **noise})
    records += [make_eval_record(step, rewards) for step, rewards in zip((0, steps), held_out, strict=False)]
    return [*records, *extra, *([{"kind": "end", "step": steps, "status": status}] if status else [])]


def make_run(*args, name="run", **options):
    return add_records(Run(name, source=name), make_records(*args, **options))


def write_run(directory, *args, **options):
    directory.mkdir(parents=True)
    runlog.append(directory / runlog.FILE_NAME, make_records(*args, **options))
    return directory
