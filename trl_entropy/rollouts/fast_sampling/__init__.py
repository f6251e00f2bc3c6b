"""Faster forward passes for transformers' `generate`, which keeps its loop, logits processors and random stream.

`context.py` selects a decoder for each call of `generate`. `StaticDecoder` runs on a preallocated cache and is replayed
from a CUDA graph. `DynamicDecoder` runs on transformers' cache, for the models that `StaticDecoder` does not support.
"""

from .context import fast_sampling

__all__ = ["fast_sampling"]
