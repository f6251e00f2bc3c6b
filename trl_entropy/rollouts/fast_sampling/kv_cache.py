"""The preallocated key-value cache, whose size follows the tokens of the unfinished sequences."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_WINDOW = 2**30  # the window of a layer with full attention


class SlotRanges(NamedTuple):
    """The tokens that each slot attends to in one step. Each tensor is `(slots,)`, on the model's device.

    A slot reads a prefix that it may share with other slots, and a region of its own. That region is a ring buffer: the
    new token goes to `own_positions % window`, and `min(own_positions + 1, window)` entries are valid.
    """

    prefix_starts: Tensor
    prefix_lengths: Tensor
    own_starts: Tensor
    own_positions: Tensor
    window: int
    max_length: int  # an upper bound on the tokens of one slot
    is_uniform: bool  # whether the buffer is `max_length` tokens for each slot, without prefixes


@dataclass
class LayerBuffers:
    """The keys and values of one attention call, each `(key-value heads, tokens, head_dim)`."""

    keys: Tensor
    values: Tensor
    window: int


class CacheLayout:
    """The token indices of each slot, in the buffers of all layers with the same `window`."""

    def __init__(self, window: int, prompt_ends: np.ndarray, prompt_lengths: np.ndarray, is_ragged: bool) -> None:
        """Describe the buffers of the prefill, in which the prompt of each slot ends at `prompt_ends`."""
        self.window = window
        self._is_ragged = is_ragged
        kept_lengths = np.minimum(prompt_lengths, window)
        # A ring buffer overwrites its prompt, so it cannot share it.
        prefix_lengths = kept_lengths * (is_ragged and window == NO_WINDOW)
        starts = prompt_ends - kept_lengths
        self._table = np.stack([starts, prefix_lengths, starts, kept_lengths - prefix_lengths])
        self._token_count = int(prompt_ends.max())
        self._max_length = 0
        self._device_table = torch.empty(0)

    def count_tokens(self, slots: np.ndarray, generated_count: int) -> int:
        """Return the tokens that `slots` need after `generated_count` generated tokens."""
        prefix_starts, prefix_lengths, _, own_lengths = self._table[:, slots]
        first_users = np.unique(prefix_starts, return_index=True)[1]
        return int(prefix_lengths[first_users].sum() + np.minimum(own_lengths + generated_count, self.window).sum())

    def resize(self, slots: np.ndarray, capacity: int, device: torch.device) -> Tensor:
        """Keep only `slots`, each with space for `capacity` generated tokens. Return each new token's old index."""
        prefix_starts, prefix_lengths, own_starts, own_lengths = self._table[:, slots]
        capacities = np.minimum(own_lengths + capacity, self.window)
        if not self._is_ragged:
            capacities[:] = capacities.max()
        _, first_users, prefix_indices = np.unique(prefix_starts, return_index=True, return_inverse=True)
        old_starts = np.concatenate([prefix_starts[first_users], own_starts])
        sizes = np.concatenate([prefix_lengths[first_users], capacities])
        new_starts = sizes.cumsum() - sizes
        # Reserved entries copy whatever follows their region. Attention masks them, so they only need to be finite.
        sources = np.minimum(np.arange(sizes.sum()) + np.repeat(old_starts - new_starts, sizes), self._token_count - 1)
        self._table = np.stack([new_starts[prefix_indices], prefix_lengths, new_starts[-len(slots) :], own_lengths])
        self._token_count = len(sources)
        self._max_length = int((prefix_lengths + capacities).max())
        self._device_table = torch.from_numpy(self._table).to(device)
        return torch.from_numpy(sources).to(device)

    def compute_ranges(self, generated_count: Tensor, is_unfinished: Tensor) -> SlotRanges:
        """Return the ranges of the step after `generated_count` tokens. A finished slot reads only its new token."""
        prefix_starts, prefix_lengths, own_starts, own_lengths = self._device_table
        own_positions = (own_lengths + generated_count) * is_unfinished
        ranges = (prefix_starts, prefix_lengths * is_unfinished, own_starts, own_positions)
        return SlotRanges(*ranges, self.window, self._max_length, not self._is_ragged)


class StaticKVCache:
    """The buffers of all attention calls of a forward pass, in call order. Their addresses change only in `resize`."""

    def __init__(
        self, layers: list[LayerBuffers], prompt_ends: np.ndarray, prompt_lengths: np.ndarray, is_ragged: bool
    ) -> None:
        self.layers = layers
        windows = {layer.window for layer in layers}
        self.layouts = {window: CacheLayout(window, prompt_ends, prompt_lengths, is_ragged) for window in windows}

    def count_tokens(self, slots: np.ndarray, generated_count: int) -> int:
        """Return the tokens that `slots` need in the largest layer, after `generated_count` generated tokens."""
        return max((layout.count_tokens(slots, generated_count) for layout in self.layouts.values()), default=0)

    def resize(self, slots: np.ndarray, capacity: int, device: torch.device) -> None:
        """Keep only `slots`, each with space for `capacity` generated tokens. One tensor at a time exists twice."""
        sources = {window: layout.resize(slots, capacity, device) for window, layout in self.layouts.items()}
        for layer in {id(layer): layer for layer in self.layers}.values():  # layers may share their keys and values
            layer.keys = layer.keys.index_select(1, sources[layer.window])
            layer.values = layer.values.index_select(1, sources[layer.window])
