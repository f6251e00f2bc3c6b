"""Controls autocast's cache of half-precision copies of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def keep_autocast_cache(device: torch.device) -> torch.autocast:
    """Return a context for generation, in which each weight is cast once per rollout instead of once per token.

    Autocast clears its cache when the outermost context exits. This context is disabled, so it changes no result.
    """
    return torch.autocast(device.type, enabled=False)


@contextmanager
def disable_autocast_cache(model: Any) -> Iterator[None]:
    """Disable the cache for one forward, which uses each weight once, so that it does not hold a copy of `model`."""
    was_enabled = torch.is_autocast_cache_enabled()
    # accelerate enables the cache when the forward starts, and the embedding is the first module to run after that.
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: torch.set_autocast_cache_enabled(False)):
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(was_enabled)
