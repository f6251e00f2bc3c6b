"""Timing, memory measurement and tables for the benchmarks. Measuring CPU memory requires Linux."""

import ctypes
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")


def get_synchronized_time() -> float:
    """Return the time in seconds, after the GPU has finished its queued work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_min_seconds(function: Callable[[], object], seconds: float = 6.0, max_runs: int = 20) -> float:
    """Return the shortest time of the calls of `function` that start within `seconds`."""
    times: list[float] = []
    while sum(times) < seconds and len(times) < max_runs:
        start = get_synchronized_time()
        function()
        times.append(get_synchronized_time() - start)
    return min(times)


def get_peak_megabytes() -> float:
    """Return the peak MB: the process's resident size on a CPU, and PyTorch's allocation on a GPU."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def reset_peak_memory() -> float:
    """Reset the peak to the current usage, and return it in MB."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # otherwise freed memory stays resident, and hides allocations that reuse it
        Path("/proc/self/clear_refs").write_text("5")
    return get_peak_megabytes()


def measure_matmul_rate(dtype: torch.dtype = torch.bfloat16) -> float:
    """Return the FLOP/s of one large square matmul."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=DEVICE).to(dtype)
    return 2 * size**3 / measure_min_seconds(lambda: matrix @ matrix.T)


def call_in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a new process, so that its peak memory, allocator and caches are isolated."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def print_row(*cells: object, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
