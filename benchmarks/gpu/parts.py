"""The parts of the GPU check on fixed rollouts: gradients, memory, other workloads, synchronizations and the head."""

import importlib.util
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from io import StringIO
from typing import Any
from unittest.mock import patch

import torch

from tests.support.training import GradientRecorder
from trl_entropy.logprobs.packing import operator

from .. import head
from ..measure import DEVICE
from ..workloads import Case, load_model, make_step_rollouts
from .full_step import SHAPES
from .host_synchronization import count_synchronizations
from .results import ResultLog
from .runs import add_options, create_trainer, measure_run, release_memory, resize_for_rehearsal
from .update import compare_updates

QWEN_1_5B = SHAPES["Qwen2.5-1.5B"]
QWEN_7B = QWEN_1_5B | {"hidden_size": 3584, "intermediate_size": 18_944, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4, "vocab_size": 152_064, "tie_word_embeddings": False, "dtype": "bfloat16"}

REASONING = Case(
    (100, 200), (2000, 8000), shape=QWEN_1_5B, groups=5, micro_batch=4, zero_variance_groups=2, same_lengths=True
)
OTHER_CASES = {
    "no zero-variance groups": replace(REASONING, groups=2, zero_variance_groups=0),
    "completions of 200 to 800": replace(REASONING, completion=(200, 800), micro_batch=8),
    "a system prompt of 1,000, completions of 16 to 64": replace(
        REASONING, system_prompt=1000, prompt=(20, 60), completion=(16, 64), micro_batch=8, zero_variance_groups=0
    ),
    "7B with LoRA, completions of 1,000 to 4,000": replace(
        REASONING, shape=QWEN_7B, lora=True, completion=(1000, 4000)
    ),
}
if DEVICE.type == "cuda" and importlib.util.find_spec("liger_kernel"):
    OTHER_CASES["both with Liger"] = add_options(
        replace(REASONING, groups=3, zero_variance_groups=1), use_liger_kernel=True
    )


def _compute_float64_gradients(case: Case, step: int) -> dict[str, torch.Tensor]:
    """Differentiate TRL's default loss in float64, with the model's own forward on one sequence at a time."""
    model = load_model(case)[0].double()
    batch = make_step_rollouts(case, step, model.config.vocab_size)
    rewards = torch.tensor(batch["given"], dtype=torch.float64).view(-1, case.group_size)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    token_count = sum(map(len, batch["completion_ids"]))
    for prompt, completion, advantage in zip(batch["prompt_ids"], batch["completion_ids"], advantages, strict=True):
        ids = torch.tensor([prompt + completion], device=DEVICE)
        logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        cross_entropy = torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="sum")
        (advantage.item() * cross_entropy / token_count).backward()
    return {name: weight.grad.to(DEVICE) for name, weight in model.named_parameters()}


def check_gradients(log: ResultLog) -> None:
    """Require that our gradient of four layers of the 1.5B model is as close to float64 as upstream's."""
    shape = QWEN_1_5B | {"num_hidden_layers": 4, "vocab_size": 32_000}
    case = replace(REASONING, shape=shape, completion=(200, 2000), groups=3, group_size=4, zero_variance_groups=1)
    case = resize_for_rehearsal(log, replace(case, system_prompt=100))
    case = add_options(case, learning_rate=0.0, max_grad_norm=0.0, optim="sgd")
    expected = _compute_float64_gradients(case, step=1)

    def measure_error(upstream: bool, flash: bool = False, cudnn: bool = False, **options: Any) -> tuple[float, Any]:
        with (
            patch.object(operator, "is_cudnn_faster", lambda *_: True) if cudnn else nullcontext(),
            create_trainer(add_options(case, **options), upstream, 0, flash) as (trainer, _, fallbacks),
        ):
            trainer.add_callback(actual := GradientRecorder())
            trainer.train()
        squares = sum((actual.steps[1][name].to(DEVICE) - value).square().sum() for name, value in expected.items())
        return (squares / sum(value.square().sum() for value in expected.values())).sqrt().item(), fallbacks

    upstream_errors = {bf16: measure_error(True, bf16=bf16)[0] for bf16 in (False, True)}
    variants: dict[str, dict[str, Any]] = {
        "float32": {"bf16": False},
        "bf16": {"bf16": True},
        "bf16, pack_sequences=False": {"bf16": True, "pack_sequences": False},
        "bf16, FlashAttention 2": {"bf16": True, "flash": True},
        "bf16, compiled": {"bf16": True, "compile_layers": True},
        "bf16, compiled, activation_memory_gb=0": {"bf16": True, "compile_layers": True, "activation_memory_gb": 0},
    }
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10):
        variants["bf16, compiled, cuDNN"] = {"bf16": True, "compile_layers": True, "cudnn": True}
    failures = []
    for name, options in variants.items():
        (error, fallbacks), upstream_error = measure_error(False, **options), upstream_errors[options["bf16"]]
        log.record(variant=name, gradient_error=error, upstream_gradient_error=upstream_error, fallbacks=fallbacks)
        if fallbacks or not error < (1.25 * upstream_error if options["bf16"] else 1e-4):
            failures.append(name)
    assert not failures, f"The gradient is inaccurate, or an optimization fell back: {'; '.join(failures)}"


def _enable_compilation(log: ResultLog, case: Case) -> Case:
    return add_options(case, compile_layers=not log.is_rehearsal)


def compare_memory(log: ResultLog) -> None:
    """Time long completions with 40% zero-variance groups, also with only the memory that upstream needs."""
    case = resize_for_rehearsal(log, REASONING)
    log.record(trainer="upstream", **measure_run(case, True)._asdict())
    upstream_bytes = torch.cuda.max_memory_reserved() if DEVICE.type == "cuda" else 0
    log.record(trainer="upstream, FlashAttention 2", **measure_run(case, True, flash=True)._asdict())
    log.record(trainer="ours, eager", **measure_run(add_options(case, compile_layers=False), False)._asdict())
    case = _enable_compilation(log, case)
    log.record(trainer="ours", **measure_run(case, False)._asdict())
    recomputed = measure_run(add_options(case, activation_memory_gb=0), False)
    log.record(trainer="ours, activation_memory_gb=0", **recomputed._asdict())
    release_memory()
    # Occupy the rest of the device, as a colocated vLLM does.
    occupied_bytes = max(0, torch.cuda.mem_get_info()[0] - upstream_bytes - 2**28) if DEVICE.type == "cuda" else 0
    occupied = torch.empty(occupied_bytes, dtype=torch.uint8, device=DEVICE)
    run = measure_run(case, False)
    log.record(trainer="ours, in upstream's memory", **run._asdict(), occupied_gb=occupied.nbytes / 1e9)


def compare_other_cases(log: ResultLog) -> None:
    for name, case in OTHER_CASES.items():
        case = resize_for_rehearsal(log, case)
        ours, upstream = measure_run(_enable_compilation(log, case), False, 1), measure_run(case, True, 1)
        speedup = upstream.step_seconds / ours.step_seconds
        log.record(case=name, **ours._asdict(), upstream_peak_gb=upstream.peak_gb, speedup=speedup)


def compare_synchronizations(log: ResultLog) -> None:
    """Count the host synchronizations of one step."""
    for group_count in (2, 8):
        case = replace(
            REASONING, shape=QWEN_1_5B | {"num_hidden_layers": 2}, completion=(50, 200), zero_variance_groups=1
        )
        case = resize_for_rehearsal(log, replace(case, groups=group_count))
        for name, variant in (("ours", _enable_compilation(log, case)), ("upstream", case)):
            counts: Counter[str] = Counter()
            measure_run(variant, name == "upstream", steps=1, extra_step=count_synchronizations(counts))
            log.record(trainer=name, micro_batches=2 * group_count, total=counts.total(), by_file=dict(counts))


def compare_heads(log: ResultLog) -> None:
    shapes = ["8x16x128"] if log.is_rehearsal else ["512x1536x151936", "8192x1536x151936", "8192x3584x152064"]
    with redirect_stdout(StringIO()) as table:
        head.compare_heads(shapes, seconds=0.01 if log.is_rehearsal else 0.3)
    log.record(table=table.getvalue())


def run_cuda_tests(log: ResultLog) -> None:
    release_memory()
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    directories = ["tests/logprobs", "tests/update", "tests/rollouts", "tests/methods"]
    result = subprocess.run([*command, *directories], capture_output=True, text=True, check=False)
    log.record(output=result.stdout[-6000:])
    result.check_returncode()


PARTS: dict[str, Callable[[ResultLog], None]] = {
    "update": compare_updates,
    "gradients": check_gradients,
    "memory": compare_memory,
    "cases": compare_other_cases,
    "synchronizations": compare_synchronizations,
    "heads": compare_heads,
    "tests": run_cuda_tests,
}
