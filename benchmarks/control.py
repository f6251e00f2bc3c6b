"""Compare the methods by held-out pass@1 and pass@8, over five seeds.

python -m benchmarks.control [--tasks NAME ...] [--methods NAME ...] [--seeds N ...] [--jobs N] [--no-training]

Each run's result is a file under `--output-directory`. A run that has one is skipped, so a comparison can resume.
Next to it is the run's output directory, for `trl-entropy report`. The results are printed as a table.
"""

import argparse
import functools
import json
import logging
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_entropy.tasks.task import Task

from .measure import print_row
from .tasks import TASKS

Result = dict[str, Any]

AUTO = {"entropy_control": "auto"}
# Four keys are not trainer options: `rate` and `steps` multiply the task's `learning_rate` and `max_steps`, and `floor`
# and `falls_to` are fractions of its starting entropy.
METHODS: dict[str, dict[str, Any]] = {
    "plain": {},
    "plain, rate x0.3": {"rate": 0.3},
    "plain, rate x3": {"rate": 3},
    **{f"floor {fraction}": {"use_adaptive_entropy": True, "floor": fraction} for fraction in (0.25, 0.5, 0.75)},
    "bonus": {"entropy_coef": 0.03},
    "target": {"entropy_control": "target"},
    "auto": AUTO,
    "quantile": {"top_entropy_quantile": 0.2},
    "clip-cov": {"clip_cov_ratio": 0.02},
    # Two updates per rollout, and twice the steps for the same number of samples.
    "kl-cov": {"kl_cov_ratio": 0.02, "num_iterations": 2, "steps": 2},
    "clip-higher": {"epsilon_high": 0.28, "num_iterations": 2, "steps": 2},
    "replay": {"replay_buffer_class": "SSRReplayBuffer"},
    "auto, no weights": AUTO | {"difficulty_weighting": 0.0},
    "weights alone": {"difficulty_weighting": 0.75},
    "falling target": {"entropy_control": "target", "falls_to": 0.05},
    "auto, rate x0.3": AUTO | {"rate": 0.3},
    "auto, rate x3": AUTO | {"rate": 3},
    **{f"plain, {steps} steps": {"max_steps": steps} for steps in (30, 3000)},
    **{f"auto, {steps} steps": AUTO | {"max_steps": steps} for steps in (30, 3000)},
    "plain, top-p": {"top_p": 0.9},
    "auto, top-p": AUTO | {"top_p": 0.9},
}
METRICS = ("pass@1", "pass@8")
SEEDS = (0, 1, 2, 3, 4)
# Seeds 0 to 9 were used to select the components of "auto", so its runs add this offset to their seeds.
AUTO_SEED_OFFSET = 10
# Student's t for a 95% interval over five values. It is wider than needed for more.
T_95 = 2.776


@functools.cache
def get_task(name: str) -> Task:
    return TASKS[name].build()


def get_result_path(directory: Path, task: str, method: str, seed: int) -> Path:
    return directory / f"{task}, {method}, seed {seed}.json"


def run_method(directory: Path, name: str, method: str, seed: int) -> None:
    path = get_result_path(directory, name, method, seed)
    if path.exists():
        return
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    task = get_task(name)
    options = dict(METHODS[method])
    options["learning_rate"] = task.settings["learning_rate"] * options.pop("rate", 1)
    options.setdefault("max_steps", task.settings["max_steps"] * options.pop("steps", 1))
    for fraction, option in (("floor", "entropy_target"), ("falls_to", "entropy_target_final")):
        if fraction in options:
            options[option] = options.pop(fraction) * TASKS[name].start_entropy
    if options.get("entropy_control") == "auto":
        seed += AUTO_SEED_OFFSET
    start_time = time.process_time()
    trainer = task.trainer(path.parent / path.stem, seed=seed, **options)
    trainer.train()
    history = trainer.state.log_history
    halfway, end = ({key: entry[f"eval_{key}"] for key in METRICS} for entry in history if "eval_pass@1" in entry)
    path.write_text(json.dumps(end | {"halfway": halfway, "seconds": time.process_time() - start_time}))


def format_mean_with_margin(values: list[float]) -> str:
    """Format the mean of `values` and the half-width of its 95% interval, in percentage points."""
    return f"{100 * np.mean(values):.0f} ± {100 * T_95 * np.std(values, ddof=1) / len(values) ** 0.5:.0f}"


def print_table(results: dict[tuple[str, str], list[Result]]) -> None:
    print_row("Task", "Method", "Seeds", "pass@1", "Worst seed", "pass@8", "pass@1 halfway", header=True)
    for (task, method), runs in results.items():
        if len(runs) >= len(SEEDS):
            pass_at_1 = [result["pass@1"] for result in runs]
            pass_at_8 = [result["pass@8"] for result in runs]
            halfway = [result["halfway"]["pass@1"] for result in runs]
            print_row(
                task,
                method,
                len(runs),
                format_mean_with_margin(pass_at_1),
                f"{100 * min(pass_at_1):.0f}",
                *map(format_mean_with_margin, (pass_at_8, halfway)),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one thread")
    parser.add_argument("--no-training", action="store_true", help="only show the results that exist")
    parser.add_argument("--output-directory", type=Path, default=Path("runs/control"))
    options = parser.parse_args()
    directory = options.output_directory
    directory.mkdir(parents=True, exist_ok=True)
    cases = [(task, method) for task in options.tasks for method in options.methods]
    if not options.no_training:
        with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
            for future in [pool.submit(run_method, directory, *case, seed) for case in cases for seed in options.seeds]:
                future.result()
    paths = {case: [get_result_path(directory, *case, seed) for seed in options.seeds] for case in cases}
    results = {case: [json.loads(path.read_text()) for path in paths[case] if path.exists()] for case in cases}
    print_table(results)


if __name__ == "__main__":
    main()
