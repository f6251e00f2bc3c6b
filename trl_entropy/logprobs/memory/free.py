"""Queries how much memory a forward may still allocate."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil
import torch

# The remainder is a margin for fragmentation, and on the host for other processes.
GPU_FRACTION = 0.85
HOST_FRACTION = 0.5

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the controller, the limit file, the usage file, and the key of the reclaimable page cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _read_mapping(path: Path, split_line: Callable[[str], list[str]]) -> dict[str, str]:
    """Read a key and a value from each line of `path`. A missing file, as in some sandboxes, gives no entries."""
    return dict(map(split_line, path.read_text().splitlines())) if path.exists() else {}


def _read_cgroup_free_bytes() -> Iterator[int]:
    """Yield the free bytes under the memory limit of this process's cgroup, and of each of its ancestors."""
    cgroups = _read_mapping(_CGROUP_MEMBERSHIP, lambda line: line.split(":", 2)[1:])
    for controller, limit_file, usage_file, cache_key in _CGROUP_FILES:
        leaf = Path(cgroups.get(controller, "/")).relative_to("/")
        for cgroup in (leaf, *leaf.parents):
            directory = _CGROUP_ROOT / controller / cgroup
            with suppress(OSError, ValueError):  # not mounted, or the limit is "max"
                free_bytes = int((directory / limit_file).read_text()) - int((directory / usage_file).read_text())
                yield free_bytes + int(_read_mapping(directory / "memory.stat", str.split).get(cache_key, 0))


def _get_host_free_bytes() -> float:
    free_bytes = psutil.virtual_memory().available
    if psutil.LINUX:
        process = psutil.Process()
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        address_space = [address_limit - process.memory_info().vms] if address_limit != psutil.RLIM_INFINITY else []
        free_bytes = min([free_bytes, *address_space, *_read_cgroup_free_bytes()])
    return free_bytes / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@lru_cache(maxsize=16)
def _get_private_pool_free_bytes(device: torch.device, driver_call_count: int) -> int:
    """Return the free bytes that only CUDA graphs can use. A snapshot is slow, so `driver_call_count` keys a cache."""
    return sum(
        segment["total_size"] - segment["active_size"]
        for segment in torch.cuda.memory_snapshot(include_traces=False)
        if segment["device"] == device.index and any(segment["segment_pool_id"])
    )


def _get_gpu_free_bytes(device: torch.device) -> float:
    """Return the driver's free bytes, plus the bytes that PyTorch's caching allocator could release."""
    driver_free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_allocator_backend() != "native":  # other allocators do not report their cache
        return driver_free
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated, fragmented = (
        statistics[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "allocated", "inactive_split")
    )
    private = _get_private_pool_free_bytes(device, statistics["num_device_alloc"] + statistics["num_device_free"])
    free_bytes = driver_free + max(0, reserved - allocated - fragmented - private)
    # A sleeping vLLM still counts as allocated, so apply this bound only if a limit is set.
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    return min(free_bytes, total * fraction - allocated) if fraction < 1 else free_bytes


def get_usable_bytes(device: torch.device) -> float:
    """Return a safe fraction of the free bytes on `device`, without host synchronization, or 0 if it is unknown."""
    if device.type == "cuda":
        return GPU_FRACTION * _get_gpu_free_bytes(device)
    return HOST_FRACTION * _get_host_free_bytes() if device.type == "cpu" else 0.0
