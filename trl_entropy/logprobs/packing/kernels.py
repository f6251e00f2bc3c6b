"""Packed attention for devices and dtypes without a fused variable-length kernel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..cpu.attention import MaskedSDPAAttention, MatmulAttention
from ..data import to_device
from .segments import BLOCK_TOKENS, Segment, build_blocks

# (query, key, value, scale), each tensor (1, heads, tokens, head_dim) -> (1, tokens, heads, head_dim)
Kernel = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


class BlockwiseSDPAAttention:
    """Calls `scaled_dot_product_attention` on each query chunk of each block, on any device and dtype."""

    def __init__(self, segments: list[Segment], window: int | None, dropout: float, like: Tensor) -> None:
        self.dropout = dropout
        self.blocks = list(build_blocks(segments, window, 256 if like.is_cpu else 2048, like))
        self.key_indices = to_device(np.concatenate([block.key_indices for block in self.blocks]), like.device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # The backward of `split` is one concatenation. That of slicing is one pass over the pack per slice.
        queries = iter(query.split([chunk.query_count for block in self.blocks for chunk in block.chunks], dim=2))
        sizes = [len(block.key_indices) for block in self.blocks]
        repeats = query.size(1) // key.size(1)
        keys, values = (
            x.index_select(2, self.key_indices).repeat_interleave(repeats, 1).split(sizes, 2) for x in (key, value)
        )
        outputs = []
        for block, k, v in zip(self.blocks, keys, values, strict=True):
            for _, key_slice, mask in block.chunks:
                mask = mask.clone() if mask.is_cuda else mask  # CUDA's kernels need aligned memory
                args = (next(queries), k[:, :, key_slice], v[:, :, key_slice], mask, self.dropout)
                outputs.append(scaled_dot_product_attention(*args, scale=scale).transpose(1, 2))
        return torch.cat(outputs, dim=1)


def select_sdpa_kernel(segments: list[Segment], window: int | None, dropout: float, key: Tensor) -> Kernel:
    """Return the fastest kernel for the device and dtype of `key`."""
    if key.is_cpu and segments[-1].tokens.stop <= BLOCK_TOKENS:
        return MaskedSDPAAttention(segments, window, dropout, key)
    if key.is_cpu and key.dtype == torch.bfloat16 and not dropout:
        return MatmulAttention(segments, window, key)
    return BlockwiseSDPAAttention(segments, window, dropout, key)
