"""One measured run of either trainer. All runs share a process, because starting one takes longer than most runs."""

import gc
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from tests.support import flash_attention

from ..measure import DEVICE, get_peak_megabytes, reset_peak_memory
from ..workloads import WARM_UP_STEPS, Case, LastStepContext, build_trainer
from .results import ResultLog

TINY = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


class Run(NamedTuple):
    step_seconds: float  # the mean after the warm-up
    peak_gb: float
    retained_gb: float  # what cannot be released between steps, such as to a vLLM that wakes up
    late_compilations: int  # graphs built after the third step
    fallbacks: list[str]  # warnings that an optimization was disabled


def resize_for_rehearsal(log: ResultLog, case: Case) -> Case:
    if not log.is_rehearsal:
        return case
    lengths = {"prompt": (4, 8), "completion": (4, 24), "system_prompt": min(case.system_prompt, 16)}
    return replace(case, shape=(case.shape or {}) | TINY, **lengths)


def add_options(case: Case, **options: Any) -> Case:
    return replace(case, options=case.options | options)


def release_memory() -> None:
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()


@contextmanager
def create_trainer(case: Case, upstream: bool, steps: int, flash: bool = False) -> Iterator[Any]:
    """Yield a trainer, its `StepRecorder` and a live list of its fallbacks. `flash` selects FlashAttention 2."""
    release_memory()
    reset_peak_memory()
    logger, handler, fallbacks = logging.getLogger("trl_entropy.logprobs"), logging.Handler(), []
    handler.emit = lambda record: fallbacks.append(record.getMessage())
    model_type = case.shape["model_type"]
    modeling = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    with tempfile.TemporaryDirectory() as directory, flash_attention.install_substitute(), ExitStack() as stack:
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        if case.options.get("use_liger_kernel"):  # Liger replaces the module's classes and functions
            stack.enter_context(patch.dict(vars(modeling)))
        yield (
            *build_trainer(case, upstream, steps, directory, flash_attention.IMPLEMENTATION if flash else None),
            fallbacks,
        )


def measure_run(
    case: Case,
    upstream: bool,
    steps: int = 2,
    flash: bool = False,
    extra_step: AbstractContextManager[Any] | None = None,
) -> Run:
    """Time `steps` steps after the warm-up. With `extra_step`, run one more, untimed, inside that context."""
    with create_trainer(case, upstream, steps + (extra_step is not None), flash) as (trainer, recorder, fallbacks):
        if extra_step is not None:
            trainer.add_callback(LastStepContext(extra_step))
        trainer.train()
        release_memory()
        seconds = sum(recorder.seconds[WARM_UP_STEPS : WARM_UP_STEPS + steps]) / steps
        late_compilations = recorder.graph_counts[-1] - recorder.graph_counts[2]
        return Run(
            seconds, get_peak_megabytes() / 1e3, torch.cuda.memory_reserved() / 1e9, late_compilations, fallbacks
        )


def classify_kernel(name: str) -> str:
    """Return "attention", "matmul" or "other" for the name of a kernel."""
    if name.startswith("triton_"):  # a fused kernel is named after the operators around it
        return "other"
    if any(word in name.lower() for word in ("flash", "fmha", "sdpa", "cudnn", "attention")):
        return "attention"
    return "matmul" if any(word in name for word in ("nvjet", "gemm", "cutlass", "aten::mm")) else "other"


def summarize_profile(profiler: Any) -> dict[str, Any]:
    """Return the kernel milliseconds by class, and as `details` those of the slowest kernels."""
    kernels: Counter[str] = Counter()
    classes = dict.fromkeys(("matmul_ms", "attention_ms", "other_ms"), 0.0)
    for event in profiler.profiler.kineto_results.events():  # much faster than `key_averages`
        if event.device_type().name == DEVICE.type.upper():
            name = event.name().replace("at::native::", "").replace("(anonymous namespace)::", "")
            kernels[name[:150]] += event.duration_ns() / 1e6
            classes[f"{classify_kernel(name)}_ms"] += event.duration_ns() / 1e6
    return classes | {"details": dict(kernels.most_common(48))}
