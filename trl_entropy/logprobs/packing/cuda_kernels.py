"""PyTorch's fused CUDA attention kernels on a packed sequence, each as an explicit forward and backward.

Tensors are `(tokens, heads, head_dim)`, and `logsumexp` is `(heads, tokens)`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import to_device
from .segments import Segment

aten = torch.ops.aten

# The cost model's unit is FlashAttention 2's time for a sequence, divided by its squared length. These are estimates
# for 16 heads on an H100: 330 against 530 TFLOP/s, 72 kB of copies per token, and 0.1 ms of overhead per call.
CUDNN_SPEEDUP = 1.6
CUDNN_TOKEN_COST = 600
CUDNN_CALL_COST = 1500**2


class VarlenMetadata(NamedTuple):
    """Describes each segment as one sequence of a variable-length call, with its prefix as additional keys."""

    key_indices: Tensor  # (keys of all sequences,) indices into the pack
    cu_seq_lens_q: Tensor  # (sequences + 1,) int32
    cu_seq_lens_k: Tensor  # (sequences + 1,) int32
    max_length_q: int
    max_length_k: int

    @classmethod
    def from_segments(cls, segments: list[Segment], device: torch.device) -> "VarlenMetadata":
        keys = [segment.key_indices for segment in segments]
        lengths = np.array([[0, *(len(segment.tokens) for segment in segments)], [0, *map(len, keys)]])
        offsets_q, offsets_k = (to_device(offsets, device) for offsets in lengths.cumsum(1, dtype=np.int32))
        return cls(to_device(np.concatenate(keys), device), offsets_q, offsets_k, *lengths.max(1).tolist())


class VarlenFlashAttention:
    """One FlashAttention call. Its causal mask is aligned to the last key, so a prefix needs no queries."""

    def __init__(self, segments: list[Segment], window: int | None, device: torch.device) -> None:
        self.key_indices, *self.lengths = VarlenMetadata.from_segments(segments, device)
        self.window = {"window_size_left": -1 if window is None else window - 1, "window_size_right": 0}

    @staticmethod
    def is_supported(key: Tensor, value: Tensor) -> bool:
        head_dim = key.size(-1)
        return (
            key.is_cuda
            and key.element_size() == 2
            and head_dim == value.size(-1) <= 256
            and head_dim % 8 == 0
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(key.device)[0] >= 8
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        key, value = (x.index_select(0, self.key_indices) for x in (key, value))
        args = (query, key, value, *self.lengths, 0.0, True, False)
        return aten._flash_attention_forward(*args, scale=scale, **self.window)[:2]

    def backward(
        self, d_output: Tensor, inputs: list[Tensor], output: Tensor, logsumexp: Tensor, scale: float | None
    ) -> list[Tensor]:
        query, *keys_and_values = inputs
        key, value = (x.index_select(0, self.key_indices) for x in keys_and_values)
        rng_state = query.new_empty(2, dtype=torch.uint64)  # read with dropout only
        args = (d_output, query, key, value, output, logsumexp, *self.lengths, 0.0, True, rng_state, rng_state)
        d_query, *gradients = aten._flash_attention_backward(*args, scale=scale, **self.window)
        return [d_query, *(torch.zeros_like(inputs[1]).index_add_(0, self.key_indices, x) for x in gradients)]


def round_up_to_bucket(length: int) -> int:
    """Round `length` up to a multiple of 256, or of an eighth of the power of two below it if that is larger."""
    return length + -length % max(256, 2 ** (length.bit_length() - 4))


class CuDNNAttention:
    """One dense causal cuDNN call per segment, on its prefix and its tokens, right-padded to a bucket length.

    cuDNN builds an execution plan per shape, and PyTorch 2.11 caches the plans of dense calls only. The causal mask is
    aligned to the first key, so the prefix also gets queries. Their outputs are discarded, like those of the padding.
    """

    def __init__(self, segments: list[Segment], window: int | None, device: torch.device) -> None:
        assert window is None or window >= max(len(x.key_indices) for x in segments if not x.is_padding)
        if segments[-1].is_padding:  # its outputs are unused, so it can extend the last segment and save a call
            *segments, last, padding = segments
            segments.append(Segment(range(last.tokens.start, padding.tokens.stop), last.prefix))
        keys = [segment.key_indices for segment in segments]
        self.lengths = [round_up_to_bucket(len(indices)) for indices in keys]
        self.token_slices = [slice(len(x.prefix), len(x.prefix) + len(x.tokens)) for x in segments]
        indices = np.zeros((len(segments), max(self.lengths)), dtype=np.int64)
        is_query = np.zeros(indices.shape, dtype=bool)
        for row, key_indices in enumerate(keys):
            indices[row, : len(key_indices)] = key_indices
            is_query[row, self.token_slices[row]] = True
        is_used = np.arange(indices.shape[1]) < np.array(self.lengths)[:, None]
        self.indices, self.is_discarded = (to_device(x[is_used], device) for x in (indices, ~is_query))
        self.prefix_indices = to_device(np.concatenate([segment.prefix for segment in segments]), device)

    def _split_sequences(self, packed: Tensor) -> list[Tensor]:
        """Return a `(1, heads, bucket length, head_dim)` copy for each segment."""
        return [x[None].transpose(1, 2) for x in packed.index_select(0, self.indices).split(self.lengths)]

    def _join_tokens(self, sequences: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([x[0].transpose(0, 1)[s] for x, s in zip(sequences, self.token_slices, strict=True)])

    def _join_key_gradients(self, sequences: tuple[Tensor, ...]) -> Tensor:
        prefixes = [x[0].transpose(0, 1)[: s.start] for x, s in zip(sequences, self.token_slices, strict=True)]
        return self._join_tokens(sequences).index_add_(0, self.prefix_indices, torch.cat(prefixes))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        results = [
            aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, True, scale=scale)[:2]
            for inputs in zip(*map(self._split_sequences, (query, key, value)), strict=True)
        ]
        outputs, logsumexps = zip(*results, strict=True)
        logsumexp = [x.view(query.size(1), -1)[:, s] for x, s in zip(logsumexps, self.token_slices, strict=True)]
        return self._join_tokens(outputs), torch.cat(logsumexp, 1)

    def backward(
        self, d_output: Tensor, inputs: list[Tensor], output: Tensor, logsumexp: Tensor, scale: float | None
    ) -> list[Tensor]:
        # A huge normalizer zeroes the attention weights of the discarded queries, and with them their gradients.
        logsumexps = logsumexp.index_select(1, self.indices).masked_fill_(self.is_discarded, 1e9).split(self.lengths, 1)
        seed = output.new_empty((), dtype=torch.int64)  # read with dropout only
        results = [
            aten._scaled_dot_product_cudnn_attention_backward(
                *(*tensors, normalizer.contiguous()[None, ..., None], seed, seed, None, None, None),
                *(length, length, 0.0, True),
                scale=scale,
            )
            for length, normalizer, *tensors in zip(
                self.lengths, logsumexps, *map(self._split_sequences, (d_output, *inputs, output)), strict=True
            )
        ]
        d_query, d_key, d_value = zip(*results, strict=True)
        return [self._join_tokens(d_query), self._join_key_gradients(d_key), self._join_key_gradients(d_value)]


def is_cudnn_faster(segments: list[Segment], window: int | None, key: Tensor) -> bool:
    """Return whether `CuDNNAttention` is supported, and estimated from sizes to beat `VarlenFlashAttention`."""
    if (
        torch.version.hip
        or torch.cuda.get_device_capability(key.device)[0] not in (9, 10)
        or not torch.backends.cuda.cudnn_sdp_enabled()
        or torch.are_deterministic_algorithms_enabled()
        or key.size(-1) > 128
    ):
        return False
    lengths = [(len(x.prefix), len(x.prefix) + len(x.tokens)) for x in segments if not x.is_padding]
    if window is not None and window < max(length for _, length in lengths):
        return False
    flash_cost = sum(length**2 - prefix**2 for prefix, length in lengths)
    buckets = [round_up_to_bucket(length) for _, length in lengths]
    return sum(x**2 / CUDNN_SPEEDUP + x * CUDNN_TOKEN_COST + CUDNN_CALL_COST for x in buckets) < flash_cost
