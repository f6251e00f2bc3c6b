"""Sampling through the trainers: ours, upstream with `generate`, and upstream with transformers' continuous batching.

python -m benchmarks.sampling [flops] [overhead] [pretrained] [float32]
"""

import math
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from trl_entropy.compat.continuous_batching import preserve_model_state

from .measure import get_peak_megabytes, get_synchronized_time, print_row, reset_peak_memory
from .workloads import Case, build_trainer

GROUP_SIZE = 8
SAMPLERS = ("ours", "generate", "continuous batching")
SMALL = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3, "num_key_value_heads": 1}
SMALL |= {"num_hidden_layers": 4, "vocab_size": 256}
TOY = SMALL | {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
QUESTIONS = [
    "Why is the sky blue?",
    "A train leaves at nine and covers 120 km at 80 km an hour. When does it arrive, and why?",
    "Write a Python function that tests whether a number is prime.",
    "Give me one tip for sleeping better.",
]
# Space for every sequence. The default takes a fraction of all memory.
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 640, "page_size": 32, "max_batch_tokens": 512},
}


class SamplingResult(NamedTuple):
    completions: list[list[int]]
    seconds: float
    peak_megabytes: float  # above the memory in use before

    @property
    def mean_length(self) -> float:
        return statistics.mean(map(len, self.completions))


@contextmanager
def create_trainer(case: Case, sampler: str) -> Iterator[Any]:
    """Yield a trainer for one of `SAMPLERS`, whose model is prepared as `train()` prepares it."""
    options = case.options | (CONTINUOUS_BATCHING if sampler == "continuous batching" else {})
    with tempfile.TemporaryDirectory() as output_directory:
        trainer, _ = build_trainer(replace(case, options=options), sampler != "ours", 0, output_directory)
        trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True).train()
        # Without our guard, upstream's continuous batching returns empty completions under mixed precision.
        with preserve_model_state(trainer.model) if sampler == "continuous batching" else nullcontext():
            yield trainer


def measure_sampling(trainer: Any, prompts: list[list[int]], seed: int = 0) -> SamplingResult:
    torch.manual_seed(seed)
    initial_megabytes = reset_peak_memory()
    start = get_synchronized_time()
    completions = trainer._generate_single_turn(prompts, None, GROUP_SIZE)[0]
    return SamplingResult(completions, get_synchronized_time() - start, get_peak_megabytes() - initial_megabytes)


def make_random_prompts(case: Case, copy_count: int = GROUP_SIZE) -> list[list[int]]:
    rng = random.Random(case.seed)
    prompt_count = case.groups * GROUP_SIZE // copy_count
    prompts = [rng.choices(range(3, SMALL["vocab_size"]), k=rng.randint(*case.prompt)) for _ in range(prompt_count)]
    return [prompt for prompt in prompts for _ in range(copy_count)]


@torch.no_grad()
def set_mean_length(model: Any, mean_length: float) -> None:
    """Give a random model a constant probability of the EOS token, so that its completion lengths are geometric."""
    head = model.get_output_embeddings()
    eos_id = model.config.eos_token_id
    head.weight[eos_id] = 0
    head.bias = None
    log_partition = model(torch.arange(3, 67, device=model.device)[None]).logits.float().logsumexp(-1).mean()
    head.bias = torch.nn.Parameter(head.weight.new_zeros(len(head.weight)))
    head.bias[eos_id] = log_partition - math.log(mean_length - 1)


class _LinearFlopCounter:
    """Counts with hooks, because continuous batching runs in a thread that PyTorch's counter does not see."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.flop_count = 0
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(self._add_flops)

    def _add_flops(self, module: Any, _: Any, output: torch.Tensor) -> None:
        self.flop_count += 2 * output.numel() * module.in_features


def compare_flops() -> None:
    """Print the matmul FLOPs per sampled token over three seeds, because continuous batching draws other samples."""
    print_row("Prompt tokens", "`generate`'s FLOPs over ours", "Continuous batching's over ours", header=True)
    for prompt_bounds in ((16, 32), (300, 300)):
        case = Case(prompt_bounds, (1, 256), shape=SMALL, groups=4)
        flops_per_token = []
        for sampler in SAMPLERS:
            with create_trainer(case, sampler) as trainer:
                set_mean_length(trainer.model, 64)
                measure_sampling(trainer, [[3]] * GROUP_SIZE)  # ours runs its parity check
                counter = _LinearFlopCounter(trainer.model)
                runs = [measure_sampling(trainer, make_random_prompts(replace(case, seed=x)), x) for x in range(3)]
                flops_per_token.append(counter.flop_count / sum(run.mean_length for run in runs))
        print_row("{} to {}".format(*prompt_bounds), *(f"{x / flops_per_token[0]:.2f}x" for x in flops_per_token[1:]))


def compare_overhead() -> None:
    """Print the medians of 30 pairs of runs on small models, and the quartiles of the pairs' speedups."""
    print_row("Case", "Ours", "`generate`", "Speedup", header=True)
    cases = {
        "Nothing to share or drop, 8 sequences, 2M parameters": (SMALL, 1, 1, 1e9),
        "32 sequences in groups of 8, 2M parameters": (SMALL, 4, GROUP_SIZE, 16),
        "The same on a two-layer toy": (TOY, 4, GROUP_SIZE, 16),
    }
    for name, (shape, group_count, copy_count, mean_length) in cases.items():
        case = Case((16, 32), (1, 64), shape=shape, groups=group_count)
        prompts = make_random_prompts(case, copy_count)
        with create_trainer(case, "ours") as ours, create_trainer(case, "generate") as upstream:
            set_mean_length(ours.model, mean_length)
            upstream.model = upstream.model_wrapped = ours.model  # two copies differ in speed by their addresses
            pairs = [[measure_sampling(trainer, prompts).seconds for trainer in (ours, upstream)] for _ in range(30)]
        times = (f"{statistics.median(seconds) * 1e3:.0f} ms" for seconds in zip(*pairs, strict=True))
        low, median, high = statistics.quantiles(upstream_time / our_time for our_time, upstream_time in pairs)
        print_row(name, *times, f"{median:.2f}x ({low:.2f} to {high:.2f})")


def compare_pretrained(**options: Any) -> None:
    """Print the time of SmolLM2-135M-Instruct for 32 completions of up to 256 tokens, after a warm-up."""
    print_row("Sampler", "Time", "Over ours", "Mean length", "Completions equal to ours", "Peak memory", header=True)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS for _ in range(GROUP_SIZE)]
    results = []
    for sampler in SAMPLERS:
        with create_trainer(Case((1, 1), (1, 256), options, groups=4, generate=True), sampler) as trainer:
            prompts = trainer.processing_class.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
            for trainer.generation_config.max_new_tokens in (2, 256):
                result = measure_sampling(trainer, prompts)
        results.append(result)
        equal_count = sum(a == b for a, b in zip(result.completions, results[0].completions, strict=True))
        times = (f"{result.seconds:.1f} s", f"{result.seconds / results[0].seconds:.2f}x")
        print_row(sampler, *times, f"{result.mean_length:.0f}", equal_count, f"+{result.peak_megabytes:.0f} MB")


PARTS = {
    "flops": compare_flops,
    "overhead": compare_overhead,
    "pretrained": compare_pretrained,
    "float32": partial(compare_pretrained, bf16=False),
}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        PARTS[part_name]()
        print()
