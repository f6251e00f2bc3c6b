"""The speedup of the update on four ranks over upstream TRL, with device time simulated from FLOPs.

python -m benchmarks.ranks

Real DDP ranks train on CPUs. Each counts its matmul FLOPs between consecutive collectives, and the slowest rank sets
the time of each interval. Communication itself is free, and the head is negligible, as in `benchmarks.flops`.
"""

import os
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch.utils._python_dispatch import TorchDispatchMode

from trl_entropy.compat.gloo_exit import register_gloo_exit_delay

from .flops import REASONING
from .measure import print_row
from .workloads import Case, LastStepContext, build_trainer, make_step_rollouts

RANKS = 4
# The rollouts of all ranks together. The model is small, as its size does not change the ratio.
_UNEVEN = replace(REASONING, groups=16, group_size=4, zero_variance_groups=6)
_UNEVEN = replace(_UNEVEN, shape=REASONING.shape | {"num_hidden_layers": 2, "vocab_size": 8})
CASES = {
    "6 zero-variance groups of 16, 4 completions each, 100 to 400 tokens": _UNEVEN,
    "The same with 8 completions each": replace(_UNEVEN, group_size=8),
    "The same with 25 to 400 tokens": replace(_UNEVEN, completion=(25, 400)),
    "The same without zero-variance groups": replace(_UNEVEN, zero_variance_groups=0),
}
SEEDS = range(5)


class IntervalFlopCounter(TorchDispatchMode):
    """Counts this rank's matmul multiplications between consecutive collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = [0]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "c10d":
            self.counts.append(0)
        elif function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.counts[-1] += args[-2].numel() * args[-1].size(1)
        return function(*args, **kwargs or {})


def make_rank_rollouts(case: Case, step: int, rank: int) -> dict[str, Any]:
    """Return a random subset of the groups for `rank`, so that the zero-variance ones are distributed by chance."""
    batch = make_step_rollouts(case, step, case.shape["vocab_size"])
    groups = random.Random(case.seed).sample(range(case.groups), case.groups)[rank::RANKS]
    indices = [group * case.group_size + offset for group in groups for offset in range(case.group_size)]
    return {key: values and [values[index] for index in indices] for key, values in batch.items()}


def simulate_step_time(case: Case, upstream: bool) -> tuple[int, float]:
    """Return the simulated step time, and the fraction of it for which the average rank is idle."""
    rank = PartialState().process_index
    with tempfile.TemporaryDirectory() as directory:
        trainer, _ = build_trainer(replace(case, groups=case.groups // RANKS), upstream, 0, directory)
        trainer.train_dataset = trainer.train_dataset.repeat(RANKS)
        trainer.rollout_func = lambda *_: make_rank_rollouts(case, trainer.state.global_step, rank)
        trainer.add_callback(LastStepContext(counter := IntervalFlopCounter()))
        trainer.train()
    counts = np.array(gather_object([counter.counts]))
    time = counts.max(0).sum()
    return time, 1 - counts.mean(0).sum() / time


def main() -> None:
    is_main_process = PartialState(cpu=True).is_main_process
    if is_main_process:
        print_row("Case", "Speedup", "Range over rollouts", "Idle, upstream / ours", header=True)
    for name, case in CASES.items():
        runs = [
            [simulate_step_time(replace(case, seed=seed), upstream) for seed in SEEDS] for upstream in (True, False)
        ]
        (upstream_times, upstream_idle), (our_times, our_idle) = np.transpose(runs, (0, 2, 1))
        ratios = upstream_times / our_times
        if is_main_process:
            ratio_range = f"{ratios.min():.2f}x to {ratios.max():.2f}x"
            print_row(name, f"{ratios.mean():.2f}x", ratio_range, f"{upstream_idle.mean():.0%} / {our_idle.mean():.0%}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
        register_gloo_exit_delay()
    else:
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--rdzv-backend=c10d"]
        launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "benchmarks.ranks"]
        subprocess.run(launch, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}, check=True)
