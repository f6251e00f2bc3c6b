"""Config options that depend on the hardware."""

from typing import Any

import torch
from transformers.utils import is_torch_bf16_gpu_available


def device_settings(use_cpu: bool | None = None) -> dict[str, Any]:
    """Return the `use_cpu` and `bf16` options for this machine.

    TRL enables `bf16` by default. transformers rejects it on older GPUs, and it is slow on a CPU that emulates it.

    Args:
        use_cpu: Whether to train on the CPU. With `None`, only if no accelerator is available.

    Returns:
        Keyword arguments for `EntropyGRPOConfig`. `bf16` is present only where it must be disabled.
    """
    use_cpu = not torch.accelerator.is_available() if use_cpu is None else use_cpu
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False) if use_cpu else is_torch_bf16_gpu_available()
    return {"use_cpu": use_cpu} | ({} if has_bf16 else {"bf16": False})
