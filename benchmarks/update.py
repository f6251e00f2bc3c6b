"""Times the update (forward, backward, optimizer) beside upstream TRL's through `train()`, in separate processes.

python -m benchmarks.update [CASE ...] [--steps N] [--beside CHECKOUT] [--activation-memory-gb GB]
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from .measure import call_in_new_process, get_peak_megabytes, print_row
from .workloads import WARM_UP_STEPS, Case, build_trainer

TOY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


BONUS = {"entropy_coef": 0.01}
SHORT, MATH, LONG = Case((300, 400), (8, 64)), Case((100, 160), (32, 256)), Case((50, 80), (200, 800))
BRIEF = Case((40, 80), (16, 128))
CASES = {
    "short": SHORT,
    "math": MATH,
    "long": LONG,
    "no-zero-variance": replace(MATH, options={"entropy_coef": 0.0}),
    "half-zero-variance": replace(MATH, options={"entropy_coef": 0.0}, zero_variance_groups=1),
    "generation": Case((0, 0), (64, 64), {"generation_kwargs": {"min_new_tokens": 64}}, generate=True),
    "batch-of-1": replace(BRIEF, micro_batch=1),
    "unshared": replace(BRIEF, shared_prompts=False),
    "toy": Case((4, 12), (2, 16), shape=TOY, repeats=200),
    "lora": replace(BRIEF, lora=True),
    "float32": replace(BRIEF, options={"bf16": False}),
    "kl": replace(BRIEF, options={"beta": 0.04}),
    "large-vocabulary": replace(BRIEF, shape=_SMOL | {"num_hidden_layers": 30, "vocab_size": 151_936}),
    "shallow-math": replace(MATH, shape=_SMOL | {"num_hidden_layers": 2, "vocab_size": 4096}),
    "shallow-10x": Case((1000, 1600), (320, 2560), shape=_SMOL | {"num_hidden_layers": 2, "vocab_size": 4096}),
}


def _train_case(case: Case, upstream: bool, steps: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        trainer, recorder = build_trainer(case, upstream, steps, directory)
        trainer.train()
    return sum(recorder.seconds[WARM_UP_STEPS:]) / steps, get_peak_megabytes() / 1e3


def measure_case(case: Case, upstream: bool, steps: int, checkout: Path | None = None) -> tuple[float, float]:
    """Return the seconds per step and the peak GB, of the package in `checkout` if that is given."""
    with tempfile.TemporaryDirectory() as directory:
        if checkout:
            Path(directory, "trl_entropy").symlink_to(checkout.resolve() / "trl_entropy")
        sys.path.insert(0, directory)  # the new process inherits it
        try:
            return call_in_new_process(_train_case, case, upstream, steps * case.repeats)
        finally:
            sys.path.remove(directory)


def compare_cases(names: list[str], steps: int, checkout: Path | None, budget: float | None) -> None:
    baseline = str(checkout or "Upstream")
    print_row("Case", "Ours", baseline, "Speedup", f"Peak memory, ours / {baseline}", header=True)
    for name in names:
        case = replace(CASES[name], options=BONUS | CASES[name].options)
        limit = {} if budget is None else {"activation_memory_gb": budget}
        seconds, memory = measure_case(replace(case, options=case.options | limit), False, steps)
        baseline_seconds, baseline_memory = measure_case(case, not checkout, steps, checkout)
        times = (f"{seconds:.3g} s", f"{baseline_seconds:.3g} s", f"{baseline_seconds / seconds:.2f}x")
        print_row(name, *times, f"{memory:.1f} / {baseline_memory:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after the warm-up")
    parser.add_argument("--beside", type=Path, help="another checkout of this package, to time instead of upstream")
    parser.add_argument("--activation-memory-gb", type=float, help="our option of that name")
    arguments = parser.parse_args()
    compare_cases(arguments.cases, arguments.steps, arguments.beside, arguments.activation_memory_gb)
