"""The attention pattern of a packed sequence, as segments and as masked blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import to_device

# Consecutive short segments share a kernel call, up to this many tokens.
BLOCK_TOKENS = 128


class Segment(NamedTuple):
    """Indices into the pack. Each of `tokens` attends to all of `prefix`, and causally to `tokens`."""

    tokens: range
    prefix: np.ndarray
    is_padding: bool = False

    @property
    def key_indices(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.tokens.start, self.tokens.stop)])

    @property
    def position_ids(self) -> np.ndarray:
        """The positions of `tokens` in their sequence. Padding gets 0, which cannot exceed the model's maximum."""
        return (np.arange(len(self.tokens)) + len(self.prefix)) * (not self.is_padding)


class QueryChunk(NamedTuple):
    """One kernel call: a block's next `query_count` tokens on a slice of its keys, with an additive mask."""

    query_count: int
    key_slice: slice
    mask: Tensor


class Block(NamedTuple):
    """One long segment, or consecutive short ones."""

    tokens: range
    key_indices: np.ndarray
    chunks: list[QueryChunk]


def _group_short_segments(segments: list[Segment]) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    for segment in segments:
        if groups and segment.tokens.stop - groups[-1][0].tokens.start <= BLOCK_TOKENS:
            groups[-1].append(segment)
        else:
            groups.append([segment])
    return groups


def merge_segments(segments: list[Segment], window: int | None, like: Tensor) -> Block:
    """Put consecutive `segments` under one mask. In a prefix tree, the first one's prefix has all earlier keys."""
    tokens = range(segments[0].tokens.start, segments[-1].tokens.stop)
    keys = Segment(tokens, segments[0].prefix).key_indices
    mask = np.full((len(tokens), len(keys)), -np.inf, dtype=np.float32)
    for segment in segments:
        columns = np.searchsorted(keys, segment.key_indices)
        distance = np.arange(len(segment.prefix), len(columns))[:, None] - np.arange(len(columns))
        is_visible = (distance >= 0) & (distance < (window or len(columns)))
        start = segment.tokens.start - tokens.start
        mask[start : start + len(segment.tokens), columns] = np.where(is_visible, 0, -np.inf)
    chunk = QueryChunk(len(tokens), slice(0, len(keys)), to_device(mask, like.device).to(like.dtype))
    return Block(tokens, keys, [chunk])


def build_blocks(segments: list[Segment], window: int | None, max_queries: int, like: Tensor) -> Iterator[Block]:
    """Merge short segments, and split long ones into chunks that skip future keys and keys outside `window`.

    The masks of the chunks are views of one band matrix, so their memory is linear in the longest sequence.
    """
    max_length = max(len(segment.prefix) + len(segment.tokens) for segment in segments)
    height = min(max_queries, max_length)
    window = window if window and window < max_length else None
    band = like.new_full((height, max_length + height), -torch.inf)
    band = band.triu(max_length + 1) if window is None else band.triu(max_length + 1) + band.tril(max_length - window)
    for group in _group_short_segments(segments):
        if len(group) > 1:
            yield merge_segments(group, window, like)
            continue
        tokens, keys, chunks = group[0].tokens, group[0].key_indices, []
        chunk_size = math.ceil(len(tokens) / math.ceil(len(tokens) / max_queries))
        for start in range(len(keys) - len(tokens), len(keys), chunk_size):
            count = min(chunk_size, len(keys) - start)
            first_key = 0 if window is None else max(0, start - window + 1)
            mask = band[:count, max_length - start + first_key : max_length + count]
            chunks.append(QueryChunk(count, slice(first_key, start + count), mask))
        yield Block(tokens, keys, chunks)
