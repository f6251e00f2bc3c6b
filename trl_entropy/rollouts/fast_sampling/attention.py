"""The attention implementations of `StaticDecoder`: one for the prefill, and one for a decoding step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ...logprobs.packing.attention import UNSUPPORTED_ARGUMENTS, MaskSpec, describe_mask
from ...patching import patch_attributes
from .errors import UnsupportedError
from .kv_cache import NO_WINDOW, LayerBuffers, SlotRanges, StaticKVCache

_PREFILL = "trl_entropy_prefill"
_DECODING = "trl_entropy_decoding"
_active_attention: ContextVar[Callable[..., Tensor]] = ContextVar("active_attention")


def _get_attention_dtype(query: Tensor, value: Tensor) -> torch.dtype:
    """Return the dtype in which attention computes. Under autocast, RoPE leaves queries and keys in float32."""
    device_type = query.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype


class PrefillAttention:
    """Causal attention within each left-padded prompt. It collects the keys and values of each call in `layers`."""

    implementation = _PREFILL

    def __init__(self, prompt_lengths: list[int]) -> None:
        runs = [(length, len(list(run))) for length, run in groupby(prompt_lengths)]  # each takes one kernel call
        self._run_lengths, self._run_sizes = zip(*runs, strict=True)
        self.layers: list[LayerBuffers] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None) -> Tensor:
        dtype = _get_attention_dtype(query, value)
        self._collect_layer(key, value, window, dtype)
        prompt_count, head_count, width, _ = query.shape
        output = query.new_zeros(prompt_count, width, head_count, value.size(-1), dtype=dtype)
        runs = (tensor.split(self._run_sizes) for tensor in (output, query, key, value))
        for length, run_output, *inputs in zip(self._run_lengths, *runs, strict=True):
            queries, keys, values = (tensor[:, :, -length:].to(dtype) for tensor in inputs)
            keys, values = (tensor.repeat_interleave(head_count // key.size(1), 1) for tensor in (keys, values))
            mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window) if window < length else None
            attended = scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=scale)
            run_output[:, -length:] = attended.transpose(1, 2)
        return output

    def _collect_layer(self, key: Tensor, value: Tensor, window: int, dtype: torch.dtype) -> None:
        """Append the buffers of this call. A layer that reuses another layer's keys and values reuses its buffers."""
        source, layer = getattr(key, "_trl_entropy_source", (None, None))
        if layer is None or source != id(value) or layer.window != window:
            keys, values = (tensor.transpose(0, 1).to(dtype).contiguous().flatten(1, 2) for tensor in (key, value))
            layer = LayerBuffers(keys, values, window)
            vars(key)["_trl_entropy_source"] = (id(value), layer)
        self.layers.append(layer)


class SdpaAttention:
    """Stores the new token and attends to `ranges` with PyTorch's kernels, on any device. Valid for one step."""

    def __init__(self, ranges: SlotRanges, dtype: torch.dtype) -> None:
        self._ranges = ranges
        entries = torch.arange(ranges.max_length, device=ranges.own_starts.device)
        prefix_lengths = ranges.prefix_lengths[:, None]
        is_valid = entries <= prefix_lengths + ranges.own_positions[:, None].clamp(max=ranges.window - 1)
        self._mask = is_valid.to(dtype).log_().view(len(is_valid), 1, 1, -1)
        self._new_indices = ranges.own_starts + ranges.own_positions % ranges.window
        if not ranges.is_uniform:
            own_offsets = ranges.own_starts[:, None] - prefix_lengths
            offsets = torch.where(entries < prefix_lengths, ranges.prefix_starts[:, None], own_offsets)
            self._indices = ((entries + offsets) * is_valid).flatten()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, buffers: LayerBuffers, scale: float) -> Tensor:
        """Map `(slots, heads, 1, head_dim)` inputs to a `(slots, 1, heads, head_dim)` output."""
        slot_count, head_count, _, key_dim = query.shape
        # The query heads of one key head become a sequence of queries, so that its keys are read once.
        queries = query.to(buffers.keys.dtype).reshape(slot_count, key.size(1), -1, key_dim)
        keys, values = (
            self._store_and_read_entries(buffers.keys, key),
            self._store_and_read_entries(buffers.values, value),
        )
        output = scaled_dot_product_attention(queries, keys, values, self._mask, scale=scale)
        return output.reshape(slot_count, 1, head_count, -1)

    def _store_and_read_entries(self, buffer: Tensor, new_token: Tensor) -> Tensor:
        """Store `new_token` in `buffer`, and return the entries as `(slots, heads, max_length, head_dim)`."""
        slot_count, head_count, _, head_dim = new_token.shape
        new_entries = new_token.view(slot_count, head_count, head_dim).transpose(0, 1)
        buffer.index_copy_(1, self._new_indices, new_entries.to(buffer.dtype))
        entries = buffer if self._ranges.is_uniform else buffer.index_select(1, self._indices)
        return entries.view(head_count, slot_count, -1, head_dim).transpose(0, 1)


def _select_kernel(ranges: SlotRanges, buffer: Tensor) -> Callable[..., Tensor]:
    if buffer.is_cuda and buffer.dtype != torch.float64 and find_spec("triton"):
        from .triton_attention import attend_with_triton

        return partial(attend_with_triton, ranges=ranges)
    return SdpaAttention(ranges, buffer.dtype)


class DecodingAttention:
    """The attention calls of one decoding step, which must come in the order of the prefill's."""

    implementation = _DECODING

    def __init__(self, cache: StaticKVCache, generated_count: Tensor, is_unfinished: Tensor) -> None:
        self._layers = iter(cache.layers)
        buffers = {layer.window: layer.keys for layer in cache.layers}
        self._kernels = {
            window: _select_kernel(layout.compute_ranges(generated_count, is_unfinished), buffers[window])
            for window, layout in cache.layouts.items()
        }

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layer = next(self._layers)
        return self._kernels[layer.window](query, key, value, layer, scale=scale)


@contextmanager
def use_attention(configs: list[PreTrainedConfig], attention: PrefillAttention | DecodingAttention) -> Iterator[None]:
    """Route the attention calls of the modules that read `configs` to `attention`."""
    with ExitStack() as stack:
        stack.callback(_active_attention.reset, _active_attention.set(attention))
        for config in configs:
            stack.enter_context(patch_attributes(config, _attn_implementation_internal=attention.implementation))
        yield


def _run_prefill_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if not (isinstance(attention_mask, MaskSpec) and attention_mask.is_plain):
        raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    if extra_names := [name for name in UNSUPPORTED_ARGUMENTS if kwargs.get(name) is not None]:
        raise UnsupportedError(f"its attention takes `{extra_names[0]}`")
    if kwargs.get("dropout"):
        raise UnsupportedError("its attention has dropout")
    return _active_attention.get()(query, key, value, attention_mask.window or NO_WINDOW, kwargs.get("scaling")), None


def _run_decoding_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = float(kwargs.get("scaling") or query.size(-1) ** -0.5)
    if not torch.compiler.is_compiling():
        return _active_attention.get()(query, key, value, scale), None
    dtype = _get_attention_dtype(query, value)
    return torch.ops.trl_entropy.decoding_attention(query.to(dtype), key.to(dtype), value.to(dtype), scale), None


@torch.library.custom_op("trl_entropy::decoding_attention", mutates_args=())
def _call_active_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Hide the cache from the compiler, so that one compiled graph serves all layers and all cache sizes."""
    return _active_attention.get()(query, key, value, scale).contiguous()


@_call_active_attention.register_fake
def _create_fake_output(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return value.new_empty(query.size(0), 1, query.size(1), value.size(-1))


AttentionInterface.register(_PREFILL, _run_prefill_attention)
AttentionMaskInterface.register(_PREFILL, describe_mask)
AttentionInterface.register(_DECODING, _run_decoding_attention)  # without a mask function, no mask is built
