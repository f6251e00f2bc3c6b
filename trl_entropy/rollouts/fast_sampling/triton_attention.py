"""Attention of one new token per slot over its own cached tokens, as Triton kernels.

PyTorch's variable-length FlashAttention takes neither a shared prefix in torch 2.11 nor float32, in which TRL samples
from a LoRA model by default. The tokens of a slot are split among several programs, so that few slots fill the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .kv_cache import LayerBuffers, SlotRanges

_MAX_SPLIT_COUNT = 32
_MIN_SPLIT_LENGTH = 64
_TARGET_PROGRAM_COUNT = 1024
_TILE_BYTES = 16_384  # of keys in one loop iteration


@triton.jit(do_not_specialize=["prefix_starts", "own_starts", "token_count", "window"])
def _attend_to_split(
    query: tl.tensor,
    new_key: tl.tensor,
    new_value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    prefix_starts: tl.tensor,
    prefix_lengths: tl.tensor,
    own_starts: tl.tensor,
    own_positions: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_sums: tl.tensor,
    scale: float,
    token_count: int,
    window: int,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> None:
    """Store the new token if this split holds it, and attend to the split with the query heads of one key head."""
    split, head, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    split_count = tl.num_programs(0)
    slot_head = slot * tl.num_programs(1) + head
    prefix_start, own_start = tl.load(prefix_starts + slot), tl.load(own_starts + slot)
    prefix_length = tl.load(prefix_lengths + slot).to(tl.int32)
    own_position = tl.load(own_positions + slot).to(tl.int32)
    length = prefix_length + tl.minimum(own_position + 1, window)
    split_length = tl.cdiv(tl.cdiv(length, split_count), TOKEN_BLOCK) * TOKEN_BLOCK
    start = split * split_length
    end = tl.minimum(start + split_length, length)

    key_dims, value_dims, group = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK), tl.arange(0, GROUP_BLOCK)
    key_mask, value_mask, group_mask = key_dims < KEY_DIM, value_dims < VALUE_DIM, group < GROUP_SIZE
    head_start = head.to(tl.int64) * token_count
    dtype = keys.dtype.element_ty

    new_entry = prefix_length + own_position % window
    if (start <= new_entry) & (new_entry < end):
        new_index = head_start + own_start + own_position % window
        key = tl.load(new_key + slot_head * KEY_DIM + key_dims, key_mask)
        value = tl.load(new_value + slot_head * VALUE_DIM + value_dims, value_mask)
        tl.store(keys + new_index * KEY_DIM + key_dims, key.to(dtype), key_mask)
        tl.store(values + new_index * VALUE_DIM + value_dims, value.to(dtype), value_mask)
    tl.debug_barrier()  # other threads of this program read the new token

    query_heads = slot_head * GROUP_SIZE + group
    query_mask = group_mask[:, None] & key_mask[None, :]
    queries = tl.load(query + query_heads[:, None] * KEY_DIM + key_dims[None, :], query_mask, 0.0).to(dtype)
    max_score = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    sum_exp = tl.zeros([GROUP_BLOCK], tl.float32)
    output = tl.zeros([GROUP_BLOCK, VALUE_BLOCK], tl.float32)
    for block_start in range(start, end, TOKEN_BLOCK):
        entries = block_start + tl.arange(0, TOKEN_BLOCK)
        is_valid = entries < end
        indices = head_start + entries + tl.where(entries < prefix_length, prefix_start, own_start - prefix_length)
        key_offsets = indices[:, None] * KEY_DIM + key_dims[None, :]
        value_offsets = indices[:, None] * VALUE_DIM + value_dims[None, :]
        key_tile = tl.load(keys + key_offsets, is_valid[:, None] & key_mask[None, :], 0.0)
        value_tile = tl.load(values + value_offsets, is_valid[:, None] & value_mask[None, :], 0.0)
        # Three TF32 products give float32 accuracy. The option has no effect in half precision.
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="tf32x3") * scale
        scores = tl.where(is_valid[None, :], scores, -1e30)
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        rescale = tl.exp(max_score - new_max_score)
        sum_exp = sum_exp * rescale + tl.sum(weights, 1)
        output = output * rescale[:, None] + tl.dot(weights.to(dtype), value_tile, input_precision="tf32x3")
        max_score = new_max_score

    sum_exp = tl.maximum(sum_exp, 1.0)  # only an empty split is below 1
    partials = query_heads * split_count + split
    output_mask = group_mask[:, None] & value_mask[None, :]
    tl.store(
        partial_outputs + partials[:, None] * VALUE_DIM + value_dims[None, :], output / sum_exp[:, None], output_mask
    )
    tl.store(partial_log_sums + partials, max_score + tl.log(sum_exp), group_mask)


@triton.jit(do_not_specialize=["split_count"])
def _merge_splits(
    partial_outputs: tl.tensor,
    partial_log_sums: tl.tensor,
    output: tl.tensor,
    split_count: int,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    """Average the partial outputs of one query head, weighted by their softmax mass."""
    query_head = tl.program_id(0)
    splits, dims = tl.arange(0, SPLIT_BLOCK), tl.arange(0, VALUE_BLOCK)
    partials = query_head * split_count + splits
    log_sums = tl.load(partial_log_sums + partials, splits < split_count, -1e30)
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    mask = (splits < split_count)[:, None] & (dims < VALUE_DIM)[None, :]
    parts = tl.load(partial_outputs + partials[:, None] * VALUE_DIM + dims[None, :], mask, 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + query_head * VALUE_DIM + dims, merged.to(output.dtype.element_ty), dims < VALUE_DIM)


def _pad_block_size(size: int) -> int:
    """Return the smallest size that `tl.dot` accepts for `size` elements."""
    return max(16, triton.next_power_of_2(size))


def attend_with_triton(
    query: Tensor, key: Tensor, value: Tensor, buffers: LayerBuffers, ranges: SlotRanges, scale: float
) -> Tensor:
    """Store `key` and `value` in `buffers`, and attend to `ranges`. The shapes are those of `SdpaAttention`."""
    slot_count, head_count, _, key_dim = query.shape
    key_head_count, token_count, value_dim = buffers.values.shape
    split_count = min(_TARGET_PROGRAM_COUNT // (slot_count * key_head_count), ranges.max_length // _MIN_SPLIT_LENGTH)
    split_count = min(max(split_count, 1), _MAX_SPLIT_COUNT)
    partial_outputs = query.new_empty(slot_count, head_count, split_count, value_dim, dtype=torch.float32)
    partial_log_sums = query.new_empty(slot_count, head_count, split_count, dtype=torch.float32)
    output = buffers.values.new_empty(slot_count, 1, head_count, value_dim)
    group_size, key_block, value_block = (
        head_count // key_head_count,
        _pad_block_size(key_dim),
        _pad_block_size(value_dim),
    )
    _attend_to_split[split_count, key_head_count, slot_count](
        *(query.contiguous(), key.contiguous(), value.contiguous(), buffers.keys, buffers.values, *ranges[:4]),
        *(partial_outputs, partial_log_sums, scale, token_count, ranges.window),
        *(group_size, key_dim, value_dim, _pad_block_size(group_size), key_block, value_block),
        TOKEN_BLOCK=min(max(_TILE_BYTES // (key_block * buffers.keys.element_size()), 16), 64),
        num_stages=2,
    )
    merge_arguments = (partial_outputs, partial_log_sums, output, split_count, value_dim, value_block, _MAX_SPLIT_COUNT)
    _merge_splits[(slot_count * head_count,)](*merge_arguments)
    return output
