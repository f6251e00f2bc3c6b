"""Optional `torch.compile` for the tile functions, on inputs that are large enough to repay it."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from ...compat.old_torch import compile_with_limit
from .. import cpu

logger = logging.getLogger(__name__)

# Below this many logits per call, eager tiles finish long before the compiler would. The choice depends on the size
# alone, so that a resumed run rounds exactly as the uninterrupted one.
MIN_FUSED_LOGITS = 2**24
# On a GPU, eager tiles are bound by kernel launches, so the threshold is lower by this factor.
GPU_THRESHOLD_DIVISOR = 4


class LazyCompiledFunction:
    """Wraps a pure tensor function, and compiles it at the first call on a large input."""

    compiler_works = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.eager = function
        self._compiled: Callable[..., Any] | None = None

    def select_implementation(self, logit_count: int, device: torch.device) -> Callable[..., Any]:
        """Return the compiled function if `logit_count` repays compiling on `device`, and otherwise the eager one."""
        is_large = logit_count * (1 if device.type == "cpu" else GPU_THRESHOLD_DIVISOR) >= MIN_FUSED_LOGITS
        return self._call_compiled if is_large else self.eager

    def _call_compiled(self, *args: Any) -> Any:
        if LazyCompiledFunction.compiler_works:
            if self._compiled is None:
                # One graph serves every shape. The limit allows one per dtype, soft cap and entropy variant.
                self._compiled = compile_with_limit(self.eager, 64, dynamic=True, options=cpu.get_compiler_options())
            try:
                return self._compiled(*args)
            except torch._dynamo.exc.ShortenTraceback as error:  # the base class of the backend's failures
                LazyCompiledFunction.compiler_works = False
                logger.warning(
                    "torch.compile failed, so the head runs unfused, which only affects speed. It needs a C++ "
                    "compiler on a CPU and Triton on a GPU. %s",
                    str(error).strip().splitlines()[0],
                )
        return self.eager(*args)


@torch.compiler.disable
def call_uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` outside any graph that is being traced. This is much cheaper than decorating each closure."""
    return function(*args)
