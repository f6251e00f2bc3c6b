"""Resolves the `compile_layers` option from sizes, so that a seeded or resumed run makes the same choice."""

from typing import TYPE_CHECKING

from torch import nn

from ...compat.zero3 import get_unpartitioned_numel

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig

# Parameters times maximum completion tokens of a run, from which the time saved exceeds the compile time. Fusing saves
# 11 kB or more of memory traffic per token and million layer parameters (`benchmarks.pointwise`), which is 4 fs per
# parameter and token at an H100's 2.7 TB/s. If completions average half their maximum, this repays 60 s of compiling.
MIN_PARAMETER_TOKENS = 3e16


def should_compile_layers(config: "EntropyGRPOConfig", model: nn.Module, max_steps: int) -> bool:
    """Return whether a run of `max_steps` optimizer steps compiles the decoder layers of `model`."""
    if config.compile_layers != "auto":
        return bool(config.compile_layers)
    if config.device.type != "cuda":
        return False
    sequence_count = max_steps * config.per_device_train_batch_size * config.gradient_accumulation_steps
    token_count = sequence_count * (config.max_completion_length or 1024)
    return token_count * sum(map(get_unpartitioned_numel, model.parameters())) >= MIN_PARAMETER_TOKENS
