"""Settings and kernels for CPUs."""

import numpy as np
import torch
from torch import Tensor


def get_length_multiple(device: torch.device) -> int:
    """Return the multiple to pad a pack to. A CPU builds and caches half-precision kernels for each new length."""
    return 16 if device.type == "cpu" and torch.is_autocast_enabled("cpu") else 1


def get_compiler_options() -> dict[str, int | None]:
    """Return Inductor options that add the vector width to its cache key. Code for another width is incorrect."""
    return {"cpp.simdlen": {"AVX2": 256, "AVX512": 512}.get(torch.backends.cpu.get_cpu_capability())}


def empty_like(like: Tensor) -> Tensor:
    """Allocate large CPU tensors through NumPy, which requests huge pages. Small-page faults cost a whole matmul."""
    if not like.is_cpu or like.nbytes < 2**25:
        return torch.empty_like(like)
    return torch.from_numpy(np.empty(like.nbytes, dtype=np.uint8)).view(like.dtype).view(like.shape)
