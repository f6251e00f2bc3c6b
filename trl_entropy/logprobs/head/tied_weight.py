"""Allocates one gradient instead of two for a weight that the embedding and the output layer share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import to_device
from .fusion import call_uncompiled


class _TiedWeight(torch.autograd.Function):
    """Splits a tied weight into the rows that are looked up and a view of all rows for the head.

    Backward adds the few rows to the head's gradient. Autograd would first scatter them into a second dense gradient.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, unique_ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.ids = unique_ids
        ctx.padding_id = -1 if padding_id is None else padding_id
        return weight[unique_ids], weight.view_as(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_weight: Tensor) -> tuple[Tensor | None, ...]:
        return d_weight.index_add_(0, ctx.ids, d_rows.masked_fill((ctx.ids == ctx.padding_id)[:, None], 0)), None, None


def _has_plain_tied_weight(embedding: nn.Module, head: nn.Module) -> bool:
    if type(embedding) is not nn.Embedding or "forward" in vars(embedding) or embedding.scale_grad_by_freq:
        return False
    weight = embedding.weight
    is_unsharded = type(weight) is nn.Parameter and not hasattr(weight, "ds_id")
    return is_unsharded and weight is getattr(head, "weight", None)


@contextmanager
def share_tied_gradient(model: Any, input_ids: Tensor, host_ids: np.ndarray) -> Iterator[dict[Tensor, Tensor]]:
    """Yield a mapping, filled when the embedding runs, from a tied weight to the view that the head must use."""
    embedding = model.get_input_embeddings()
    views: dict[Tensor, Tensor] = {}

    def look_up_rows(module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not args or args[0] is not input_ids or not output.requires_grad:
            return output
        # `torch.unique` would cause a host synchronization.
        ids, inverse = (to_device(x, output.device) for x in np.unique(host_ids, return_inverse=True))
        rows, views[module.weight] = _TiedWeight.apply(module.weight, ids, module.padding_idx)
        return nn.functional.embedding(inverse.view_as(input_ids), rows)

    is_tied = _has_plain_tied_weight(embedding, model.get_output_embeddings())
    with (
        embedding.register_forward_hook(partial(call_uncompiled, look_up_rows), prepend=True)
        if is_tied
        else nullcontext()
    ):
        yield views
