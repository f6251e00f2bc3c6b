"""The part of the GPU check that times the update with compiled layers, beside upstream with and without Liger."""

import importlib.util
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import patch

import torch
from torch._inductor.utils import fresh_cache
from torch.profiler import ProfilerActivity, profile

from ..measure import DEVICE, get_synchronized_time
from ..workloads import Case
from .full_step import SHAPES
from .results import ResultLog
from .runs import add_options, create_trainer, measure_run, resize_for_rehearsal, summarize_profile

WORKLOAD = Case((100, 200), (1000, 8000), {"bf16": True}, groups=4, group_size=4, micro_batch=4, zero_variance_groups=1)
CASES = {
    (model, weights): replace(
        WORKLOAD, shape=SHAPES[model] | ({} if weights == "float32" else {"dtype": "bfloat16"}), lora=weights == "LoRA"
    )
    for weights in ("float32", "LoRA", "bf16")
    for model in SHAPES
}


def _time_compilation(case: Case) -> float:
    """Return the seconds to build the layers' graphs, which the parity check does when the trainer is created."""
    torch._dynamo.utils.compilation_time_metrics.clear()
    with create_trainer(add_options(case, compile_layers=True), False, 0):
        return sum(torch._dynamo.utils.compilation_time_metrics.get("_compile.compile_inner", []))


def _compile_concurrently(log: ResultLog, cases: dict[tuple[str, str], Case]) -> None:
    """Fill the compiler's cache with one process per case. They share the cores, so each time is an upper bound."""
    thread_count = max(1, 2 * len(os.sched_getaffinity(0)) // len(cases))
    with (
        patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS=str(thread_count)),
        ProcessPoolExecutor(len(cases), get_context("spawn")) as pool,
    ):
        for (model, weights), seconds in zip(cases, pool.map(_time_compilation, cases.values()), strict=True):
            log.record(model=model, weights=weights, compile_seconds=seconds, concurrent_compilations=len(cases))


def _build_attention_plans(log: ResultLog, model: str, case: Case) -> None:
    """Run the steps with one layer, so that no timed step builds a cuDNN plan or compiles the head."""
    case = replace(case, shape=case.shape | {"num_hidden_layers": 1})
    seconds = []
    for upstream in (False, True):
        start = get_synchronized_time()
        measure_run(case if upstream else add_options(case, compile_layers=False), upstream, steps=2)
        seconds.append(get_synchronized_time() - start)
    log.record(model=model, warm_up_seconds=seconds[0], upstream_warm_up_seconds=seconds[1])


def _compare_case(log: ResultLog, model: str, weights: str, case: Case) -> None:
    conditions = {"model": model, "weights": weights}
    profiler = profile(activities=[ProfilerActivity.CUDA if DEVICE.type == "cuda" else ProfilerActivity.CPU])
    ours = measure_run(add_options(case, compile_layers=True), False, extra_step=profiler)
    log.record(**conditions, trainer="ours", **ours._asdict(), **summarize_profile(profiler))
    baselines = {"upstream": case}
    if DEVICE.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        baselines["upstream with Liger"] = add_options(case, use_liger_kernel=True)
    seconds = {}
    for name, baseline in baselines.items():
        seconds[name], peak_gb, *_ = measure_run(baseline, True)
        speedup = seconds[name] / ours.step_seconds
        log.record(**conditions, trainer=name, step_seconds=seconds[name], peak_gb=peak_gb, our_speedup=speedup)
    if weights == "float32":
        auto = measure_run(add_options(case, compile_layers=True, entropy_control="auto"), False)
        speedup = seconds["upstream"] / auto.step_seconds
        log.record(**conditions, trainer="ours with auto", **auto._asdict(), our_speedup=speedup)


def compare_updates(log: ResultLog) -> None:
    """Record compile times, then for each case the step times, and our kernel times in one further step."""
    cases = {key: resize_for_rehearsal(log, case) for key, case in CASES.items()}
    if log.is_rehearsal:  # one case, with the compiler's cache as it is
        (model, weights), case = next(iter(cases.items()))
        log.record(model=model, weights=weights, compile_seconds=_time_compilation(case))
        _build_attention_plans(log, model, case)
        _compare_case(log, model, weights, case)
        return
    torch.compiler.reset()
    with fresh_cache():
        _compile_concurrently(log, cases)
        for (model, weights), case in cases.items():
            if weights == "float32":
                _build_attention_plans(log, model, case)
            _compare_case(log, model, weights, case)
