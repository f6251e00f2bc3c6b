"""Substitutes for the `recompile_limit` argument of `torch.compile`. Remove this once torch 2.12 is the minimum."""

from collections.abc import Callable
from typing import Any

import torch


def compile_with_limit(function: Callable[..., Any], recompile_limit: int, **kwargs: Any) -> Callable[..., Any]:
    """Call `torch.compile` with `kwargs`, and with a `recompile_limit` that leaves the global one unchanged."""
    return torch._dynamo.config.patch(recompile_limit=recompile_limit)(torch.compile(function, **kwargs))
