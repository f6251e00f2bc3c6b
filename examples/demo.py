"""Baseline GRPO versus `entropy_control="auto"` on the multiples task, over several seeds, and a report on all runs.

python examples/demo.py                         # five seeds that were not used to tune the method
python examples/demo.py --seeds 15 16 17 18 19
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from trl_entropy.report import write_report
from trl_entropy.tasks.multiples import SETTINGS, multiples_task

# A run needs about 4 GB of memory.
MAX_CONCURRENT_RUNS = 2
# By default, glibc returns each large tensor's memory to the operating system, and page faults take a fifth of a run.
GLIBC_TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=20000000000"


def train_run(output_dir: Path, control: str | None, seed: int, overrides: dict[str, Any], thread_count: int) -> Path:
    """Train one run with `entropy_control=control`, print its held-out pass@k and return `output_dir`."""
    torch.set_num_threads(thread_count)
    trainer = multiples_task().trainer(output_dir, entropy_control=control, seed=seed, **overrides)
    trainer.train()
    metrics = [entry for entry in trainer.state.log_history if "eval_pass@1" in entry][-1]
    print(
        f"{output_dir}: held-out pass@1 {metrics['eval_pass@1']:.0%}, pass@8 {metrics['eval_pass@8']:.0%}", flush=True
    )
    return output_dir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12, 13, 14])
    parser.add_argument("--max_steps", type=int, default=SETTINGS["max_steps"])
    parser.add_argument("--output_dir", type=Path, default=Path("runs/demo"))
    parser.add_argument("--float32", action="store_true", help="disable bf16")
    options = parser.parse_args()
    overrides = {"max_steps": options.max_steps} | ({"bf16": False} if options.float32 else {})

    os.environ.setdefault("GLIBC_TUNABLES", GLIBC_TUNABLES)  # inherited by the worker processes
    cpu_count = os.cpu_count() or 1
    worker_count = min(MAX_CONCURRENT_RUNS, cpu_count)
    print(f"Training {2 * len(options.seeds)} runs, {worker_count} at a time.", flush=True)
    with ProcessPoolExecutor(worker_count, get_context("spawn")) as pool:
        thread_count = max(1, torch.get_num_threads() // worker_count)
        futures = [
            pool.submit(train_run, options.output_dir / f"{name}-{seed}", control, seed, overrides, thread_count)
            for seed in options.seeds
            for name, control in (("plain", None), ("auto", "auto"))
        ]
        run_directories = [future.result() for future in futures]
    print(write_report(run_directories, options.output_dir / "report.html"))


if __name__ == "__main__":
    main()
