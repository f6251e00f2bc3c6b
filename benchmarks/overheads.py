"""Time the methods, evaluation, checkpoints and commands, at a typical size and at ten times that size.

python -m benchmarks.overheads

The model has two layers of SmolLM2's width, so fixed costs count fifteen times as much as with the full model.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_entropy.methods.control.target import TargetController
from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.monitor import Monitor
from trl_entropy.state import EntropyState
from trl_entropy.update.step import OptimizerStep

from .measure import call_in_new_process, get_peak_megabytes, get_synchronized_time, print_row
from .update import CASES
from .workloads import WARM_UP_STEPS, Case, build_trainer

TYPICAL_CASE = Case((40, 80), (16, 128), {"entropy_coef": 0.0}, CASES["shallow-math"].shape)
SIZES = (TYPICAL_CASE, replace(TYPICAL_CASE, prompt=(400, 800), completion=(160, 1280)))
METHODS: dict[str, dict[str, Any]] = {
    "no control": {},
    "bonus": {"entropy_coef": 0.01},
    "TRL's rule": {"use_adaptive_entropy": True, "entropy_target": 8.3},
    "target": {"entropy_control": "target", "entropy_target": 8.3},
    "auto": {"entropy_control": "auto", "entropy_target": 8.3},
    "entropy quantile": {"top_entropy_quantile": 0.2},
    "Clip-Cov": {"clip_cov_ratio": 2e-4},
    "KL-Cov, two updates per rollout": {"kl_cov_ratio": 2e-3, "num_iterations": 2},
    "replay": {"replay_buffer_class": "SSRReplayBuffer"},
}


def record_call_times(owner: Any, name: str) -> list[float]:
    """Patch the method `name` of `owner`, and return a list that receives the duration of each call."""
    method, seconds = getattr(owner, name), []

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start, result = get_synchronized_time(), method(*args, **kwargs)
        seconds.append(get_synchronized_time() - start)
        return result

    setattr(owner, name, wrapper)
    return seconds


def measure_seconds(function: Callable[[], object]) -> float:
    start = get_synchronized_time()
    function()
    return get_synchronized_time() - start


def measure_step_time(case: Case, options: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as directory:
        trainer, gauges = build_trainer(replace(case, options=case.options | options), False, 4, directory)
        trainer.train()
    return f"{statistics.mean(gauges.seconds[WARM_UP_STEPS:]):.3g} s"


def measure_run_phases(case: Case) -> dict[str, str]:
    options = case.options | METHODS["target"] | METHODS["replay"] | {"per_device_eval_batch_size": 16}
    with tempfile.TemporaryDirectory() as directory:
        start = get_synchronized_time()
        trainer, gauges = build_trainer(replace(case, options=options), False, 4, directory)
        build_seconds = get_synchronized_time() - start
        finalization_times = [
            record_call_times(OptimizerStep, "finish_step"),
            record_call_times(EntropyState, "update_controller"),
            record_call_times(Monitor, "add_step"),
        ]
        controller_times = record_call_times(TargetController, "observe")
        trainer.train()
        save_seconds = measure_seconds(lambda: trainer._save_checkpoint(trainer.model, None))
        eval_seconds = measure_seconds(lambda: trainer.evaluate(trainer.train_dataset.take(2)))
    step = statistics.mean(gauges.seconds[WARM_UP_STEPS:])
    bookkeeping = sum(statistics.mean(part[WARM_UP_STEPS:]) for part in finalization_times)
    return {
        "building the model and the trainer": f"{build_seconds:.2g} s",
        "metrics, log and replay buffer, of a step": f"{bookkeeping / step:.2%}",
        "the controller, of a step": f"{statistics.mean(controller_times[WARM_UP_STEPS:]) / step:.2%}",
        "checkpoint": f"{save_seconds:.2g} s",
        "evaluating 16 completions": f"{eval_seconds:.2g} s",
        "peak memory": f"{get_peak_megabytes() / 1e3:.1f} GB",
    }


def measure_command(*arguments: str) -> str:
    seconds = measure_seconds(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))
    return f"{seconds:.2g} s"


def measure_report_time(steps: int) -> str:
    """Time the report on a log of `steps` steps, made by repeating the records of a short real run."""
    with tempfile.TemporaryDirectory() as directory:
        build_trainer(replace(CASES["toy"], options=METHODS["replay"]), False, 10 - WARM_UP_STEPS, directory)[0].train()
        path = Path(directory) / runlog.FILE_NAME
        records = [record for record in runlog.read(path) if record["kind"] == "step"]
        runlog.append(path, [records[step % 10] | {"step": step} for step in range(11, steps + 1)])
        return measure_command("-m", "trl_entropy", "report", directory)


def main() -> None:
    print_row("What", "Typical", "Ten times", header=True)
    for name, options in METHODS.items():
        print_row(f"update, {name}", *(measure_step_time(case, options) for case in SIZES))
    typical, large = (call_in_new_process(measure_run_phases, case) for case in SIZES)
    for name in typical:
        print_row(name, typical[name], large[name])
    print_row("`trl-entropy report`, 1,000 steps", measure_report_time(1000), measure_report_time(10_000))
    print_row("`trl-entropy train --help`", measure_command("-m", "trl_entropy", "train", "--help"), "")
    for module, name in (("trl_entropy", "EntropyGRPOTrainer"), ("trl", "GRPOTrainer")):
        print_row(f"importing `{name}`", measure_command("-c", f"from {module} import {name}"), "")
    with tempfile.TemporaryDirectory() as directory:
        train = ("-m", "trl_entropy", "train", "--output_dir", directory, "--max_steps")
        print_row(
            "`trl-entropy train`, built-in task, 1 step", measure_command(*train, "1"), measure_command(*train, "10")
        )


if __name__ == "__main__":
    main()
