"""Packed attention on a CPU: one masked call for a short pack, and batched matmuls in bfloat16.

PyTorch's fused CPU kernel runs at float32 speed on processors without AMX, where bfloat16 matmuls are four times
faster. Short sequences save their attention weights for backward. Long ones recompute them, so memory stays linear.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..packing.segments import Block, QueryChunk, Segment, build_blocks, merge_segments

# Up to this mean number of keys per query, the weights are smaller than a layer's other activations, and are saved.
MAX_SAVED_KEYS = 768


type _ChunkInputs = tuple[QueryChunk, slice, Tensor, Tensor, Tensor]


def _group_by_key_head(x: Tensor, key_head_count: int) -> Tensor:
    """Reshape `(1, heads, tokens, head_dim)` to `(key heads, tokens, group size, head_dim)`."""
    return x[0].unflatten(0, (key_head_count, -1)).transpose(1, 2).contiguous()


def _iterate_chunks(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Iterator[_ChunkInputs]:
    """Yield each chunk of `block` with its slice of the pack, and its queries, keys and values."""
    start = block.tokens.start
    keys, values = (x.index_select(1, torch.from_numpy(block.key_indices)) for x in (key, value))
    for chunk in block.chunks:
        tokens, start = slice(start, start + chunk.query_count), start + chunk.query_count
        queries = query[:, tokens].flatten(1, 2).contiguous()
        yield chunk, tokens, queries, keys[:, chunk.key_slice].contiguous(), values[:, chunk.key_slice].contiguous()


def _compute_weights(chunk: QueryChunk, queries: Tensor, keys: Tensor, scale: float, out: Tensor | None) -> Tensor:
    scores = torch.baddbmm(queries.new_empty(()), queries, keys.mT, beta=0, alpha=scale)
    scores.unflatten(1, (chunk.query_count, -1)).add_(chunk.mask[:, None])
    return torch.softmax(scores, -1, out=scores if out is None else out.view_as(scores))


class _MatmulAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, kernel: "MatmulAttention", scale: float) -> Tensor:
        # Subtracting a sequence's first key leaves the softmax unchanged, and keeps the bfloat16 scores small.
        key, value = key[0] - key[0].index_select(1, kernel.first_key_indices), value[0]
        saved = query.new_empty(query.size(1) * sum(kernel.saved_sizes))
        buffers = iter(saved.split([query.size(1) * size for size in kernel.saved_sizes]))
        query = _group_by_key_head(query, len(key))
        output = query.new_empty(query.size(1), len(key), query.size(2), value.size(-1))
        for block in kernel.blocks:
            for chunk, tokens, queries, keys, values in _iterate_chunks(block, query, key, value):
                weights = _compute_weights(chunk, queries, keys, scale, next(buffers, None))
                output[tokens] = (weights @ values).unflatten(1, (chunk.query_count, -1)).transpose(0, 1)
        ctx.save_for_backward(query, key, value, saved)
        ctx.kernel, ctx.scale = kernel, scale
        return output.flatten(1, 2)[None]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, saved = ctx.saved_tensors
        buffers = iter(saved.split([d_output.size(2) * size for size in ctx.kernel.saved_sizes]))
        d_output, d_query = _group_by_key_head(d_output.transpose(1, 2), len(key)), torch.empty_like(query)
        d_key, d_value = (torch.zeros(x.shape) for x in (key, value))
        for block in ctx.kernel.blocks:
            d_keys, d_values = (torch.zeros(len(x), len(block.key_indices), x.size(2)) for x in (key, value))
            for chunk, tokens, queries, keys, values in _iterate_chunks(block, query, key, value):
                weights = next(buffers) if len(saved) else _compute_weights(chunk, queries, keys, ctx.scale, None)
                weights = weights.view(*queries.shape[:2], -1)
                d_chunk = d_output[:, tokens].flatten(1, 2).contiguous()
                d_scores = torch._softmax_backward_data(d_chunk @ values.mT, weights, -1, weights.dtype)
                d_query[:, tokens] = (d_scores @ keys).unflatten(1, (chunk.query_count, -1))
                d_keys[:, chunk.key_slice] += d_scores.mT @ queries
                d_values[:, chunk.key_slice] += weights.mT @ d_chunk
            for total, part in ((d_key, d_keys), (d_value, d_values)):
                total.index_add_(1, torch.from_numpy(block.key_indices), part)
        d_query = d_query.mul_(ctx.scale).transpose(1, 2).flatten(0, 1)
        return d_query[None], d_key.mul_(ctx.scale)[None], d_value[None], None, None


class MatmulAttention:
    """Computes attention with batched matmuls on chunks of queries."""

    def __init__(self, segments: list[Segment], window: int | None, like: Tensor) -> None:
        self.blocks = list(build_blocks(segments, window, 192, like))
        first_keys = np.concatenate([np.full(len(segment.tokens), segment.key_indices[0]) for segment in segments])
        self.first_key_indices = torch.from_numpy(first_keys)
        sizes = [chunk.mask.numel() for block in self.blocks for chunk in block.chunks]
        self.saved_sizes = sizes if sum(sizes) <= MAX_SAVED_KEYS * len(first_keys) else []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        scale = query.size(-1) ** -0.5 if scale is None else scale
        return _MatmulAttentionFunction.apply(query, key, value, self, scale)


class MaskedSDPAAttention:
    """Makes one masked call, which is faster than splitting a short pack."""

    def __init__(self, segments: list[Segment], window: int | None, dropout: float, like: Tensor) -> None:
        self.mask = merge_segments(segments, window, like).chunks[0].mask
        self.dropout = dropout

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        output = scaled_dot_product_attention(query, key, value, self.mask, self.dropout, scale=scale, enable_gqa=True)
        return output.transpose(1, 2)
