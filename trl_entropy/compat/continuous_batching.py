"""Protects the model from TRL's continuous batching. Remove once TRL no longer casts the model that it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Restore the weights, buffers and mode of `model` on exit.

    Continuous batching casts the model to half precision and calls `train()` on it.
    """
    was_training = model.training
    weights = [(parameter, parameter.data) for parameter in model.parameters()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    forward = model.forward
    # Half-precision weights need no autocast, and accelerate's wrapper for it fails on the paged cache.
    model.forward = vars(model).get("_original_forward", forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        model.forward = forward  # type: ignore[method-assign]
        for parameter, data in weights:
            parameter.data = data
        for module, original_buffers in buffers:
            module._buffers.update(original_buffers)
        model.train(was_training)
