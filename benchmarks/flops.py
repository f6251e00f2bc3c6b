"""The ratio of upstream's matmul FLOPs to ours in one update, as PyTorch counts them through `train()`.

python -m benchmarks.flops

The ratio does not depend on the device or the layers' width. The head is negligible here, as TRL's CPU head also
projects prompts and padding, which its GPU head does not.
"""

import tempfile
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from .measure import print_row
from .workloads import Case, LastStepContext, build_trainer

SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"num_hidden_layers": 4, "vocab_size": 32}
# By default TRL pads to a multiple of 128 for SDPA. That would inflate the ratio.
OPTIONS = {"bf16": False, "pad_to_multiple_of": None}
REASONING = Case((8, 16), (100, 400), OPTIONS, SHAPE, groups=5, micro_batch=4)
CASES = {
    "40 sequences of 100 to 400 tokens, short prompts": REASONING,
    "The same with 40% zero-variance groups": replace(REASONING, zero_variance_groups=2),
    "Short questions and answers under a system prompt of 240 tokens": replace(
        REASONING, system_prompt=240, prompt=(8, 24), completion=(4, 24), groups=8, group_size=4, micro_batch=16
    ),
}
SEEDS = range(3)


def count_matmul_flops(case: Case, upstream: bool) -> int:
    counter = FlopCounterMode(display=False)
    with tempfile.TemporaryDirectory() as directory:
        trainer, _ = build_trainer(case, upstream, 0, directory)
        trainer.add_callback(LastStepContext(counter))
        trainer.train()
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)


if __name__ == "__main__":
    print_row("Case", "FLOP ratio", "Range over rollouts", header=True)
    for name, case in CASES.items():
        seeded = [replace(case, seed=seed) for seed in SEEDS]
        ratios = [count_matmul_flops(case, True) / count_matmul_flops(case, False) for case in seeded]
        print_row(name, f"{sum(ratios) / len(ratios):.2f}x", f"{min(ratios):.2f}x to {max(ratios):.2f}x")
