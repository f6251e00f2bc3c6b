"""Times the head beside TRL's, Liger's and full logits: forward and backward, under bf16 autocast.

python -m benchmarks.head [--shapes 2048x896x151936 ...] [--costs]

Liger is included if `liger-kernel` and `triton` are installed.
"""

import argparse
import importlib.util
import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trl_entropy import linear_logprobs_and_entropy as ours

from .measure import (
    DEVICE,
    call_in_new_process,
    get_peak_megabytes,
    get_synchronized_time,
    measure_matmul_rate,
    measure_min_seconds,
    print_row,
    reset_peak_memory,
)

SHAPES = [
    "64x896x151936",
    "300x1536x50257",
    "1000x576x49152",
    "1000x2048x32000",
    "2048x896x151936",
    "32768x384x8192",
]
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]


def run_full_logits_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logps = (hidden @ weight.T).float().log_softmax(-1)
    return logps.gather(1, targets[:, None])[:, 0], -(logps.exp() * logps).sum(-1)


def run_trl_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, chunk, None, 1.0, ("log_probs", "entropy"))[
        :2
    ]


def run_liger_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    return Function.apply(hidden.bfloat16(), weight.bfloat16(), targets, 1.0, -100, 1, True)[:2]


def make_step(head: Head, shape: str, trained: bool, outputs: int = 2) -> tuple[Callable[[], None], float]:
    """Return a function that runs forward and backward through the first `outputs` results, and its gradient MB."""
    tokens, width, vocab_size = map(int, shape.split("x"))
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=DEVICE, requires_grad=True)
    weight = torch.randn(vocab_size, width, device=DEVICE).mul_(3 / math.sqrt(width)).requires_grad_(trained)
    targets = torch.randint(vocab_size, (tokens,), device=DEVICE)

    def run_step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            results = head(hidden, weight, targets)
        sum(result.float().sum() for result in results[:outputs]).backward()
        hidden.grad = weight.grad = None

    return run_step, 4 * (hidden.numel() + trained * weight.numel()) / 1e6


def _measure_peak_increase(head: Head, shape: str) -> float:
    make_step(head, f"{min(512, int(shape.split('x')[0]))}x8x{shape.split('x')[2]}", True)[0]()  # compiles
    step, gradients = make_step(head, shape, True)
    before = reset_peak_memory()
    step()
    return get_peak_megabytes() - before - gradients


def measure_working_memory(head: Head, shape: str) -> float:
    """Return the MB beyond inputs and gradients, in a new process, whose allocator has no cached blocks."""
    return call_in_new_process(_measure_peak_increase, head, shape)


def compare_heads(shapes: list[str], seconds: float = 4.0) -> None:
    baselines: dict[str, Head] = {"TRL": run_trl_head, "full logits": run_full_logits_head}
    if importlib.util.find_spec("liger_kernel") and importlib.util.find_spec("triton"):
        baselines["Liger"] = run_liger_head
    rate = measure_matmul_rate()
    print(f"bf16 matmul rate: {rate / 1e9:.0f} GFLOP/s\n")
    print_row("Tokens x width x vocabulary", "Head", "Ours", *baselines, "Fraction of matmul rate", header=True)
    for shape in shapes:
        for trained in (True, False):
            step = make_step(ours, shape, trained)[0]
            step()  # compiles
            our_seconds = measure_min_seconds(step, 1.5 * seconds)
            times = [
                measure_min_seconds(make_step(baseline, shape, trained)[0], seconds) for baseline in baselines.values()
            ]
            fraction = (6 + 2 * trained) * math.prod(map(int, shape.split("x"))) / our_seconds / rate
            cells = [f"{time:.3g} s ({time / our_seconds:.1f}x)" for time in times]
            print_row(shape, "trained" if trained else "frozen", f"{our_seconds:.3g} s", *cells, f"{fraction:.0%}")


def print_costs(shape: str, rounds: int = 5, length_factor: int = 10) -> None:
    """Print the time that entropy adds to log-probs alone, from interleaved runs, and the working memory."""
    without_entropy = partial(ours, with_entropy=False)
    steps = [make_step(head, shape, True, n)[0] for head, n in ((without_entropy, 1), *((ours, n) for n in (1, 2)))]
    times: list[list[float]] = [[], [], []]
    for _ in range(rounds + 1):
        for step, record in zip(steps, times, strict=True):
            start = get_synchronized_time()
            step()
            record.append(get_synchronized_time() - start)
    base, logged, trained = (statistics.median(record[1:]) for record in times)
    print(f"\nAt {shape}, entropy adds {logged / base - 1:+.1%} logged and {trained / base - 1:+.1%} trained.")
    tokens, rest = shape.split("x", 1)
    memory = [measure_working_memory(ours, f"{int(tokens) * k}x{rest}") for k in (1, length_factor)]
    print(f"Working memory: {memory[0]:.0f} MB, and {memory[1]:.0f} MB at {length_factor}x the tokens.")
    print(f"TRL's: {measure_working_memory(run_trl_head, shape):.0f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=SHAPES)
    parser.add_argument("--costs", action="store_true", help="also measure the cost of entropy, and memory")
    options = parser.parse_args()
    compare_heads(options.shapes)
    if options.costs:
        print_costs("2048x896x151936")
