"""Workarounds that the parity check needs for quantized models."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..patching import patch_attributes


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def disable_4bit_cpu_repacking(model: Any) -> None:
    """Disable CPU weight repacking in the 4-bit layers of `model`.

    On a CPU with bf16, a forward in evaluation mode permanently repacks them for a kernel that has no backward. Remove
    once bitsandbytes unpacks them for training.
    """
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            module.support_avx512bf16_for_cpu = False


@contextmanager
def disable_int8_outlier_detection(model: Any) -> Iterator[None]:
    """Temporarily disable int8 outlier detection in `model`, so that each token is quantized independently.

    bitsandbytes leaves a column unquantized for the entire batch if any token has an outlier in it, which the parity
    check would report as a leak between sequences. Remove once bitsandbytes detects outliers per token.
    """
    states = [module.state for module in model.modules() if hasattr(vars(module).get("state"), "threshold")]
    with ExitStack() as stack:
        for state in states:
            stack.enter_context(patch_attributes(state, threshold=0.0))
        yield
