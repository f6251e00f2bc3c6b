"""TRL's padded batch on the device, and its conversion to and from `Rollout`s on the host."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from ..data.rollout import SAMPLER_CANDIDATES, Rollout
from ..logprobs import to_device

TEMPERATURE = "sampler_temperature"
# A selection rule's mask is stored in the batch under this prefix and its name, so a subclass's slicing applies to it.
SELECTION_PREFIX = "selected/"
# The fields of `Rollout` that a batch stores as `(sequences,)` tensors under the same names.
METADATA_DTYPES: dict[str, type] = {
    "row_id": np.int64,
    "sampled_at": np.int64,
    TEMPERATURE: np.float32,
    "is_replayed": bool,
}
_CORE_KEYS = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"}


class RolloutBatch(TypedDict):
    """TRL's batch. Prompts are left-padded, and all else is right-padded.

    This package adds the keys of `METADATA_DTYPES` and `Rollout.per_sequence`, and a subclass may add others.
    """

    prompt_ids: Tensor  # (sequences, prompt width)
    prompt_mask: Tensor  # (sequences, prompt width)
    completion_ids: Tensor  # (sequences, width)
    completion_mask: Tensor  # (sequences, width); all 0 in a sequence that `mask_truncated_completions` drops
    advantages: Tensor  # (sequences,), or (sequences, width) from a subclass
    num_items_in_batch: Tensor  # (), the loss token count of the generation batch over all processes
    tool_mask: NotRequired[Tensor]  # (sequences, width) loss weights
    old_per_token_logps: NotRequired[Tensor]  # (sequences, width); absent on-policy
    ref_per_token_logps: NotRequired[Tensor]  # (sequences, width)
    sampling_per_token_logps: NotRequired[Tensor]  # (sequences, width), from vLLM
    sampling_mask: NotRequired[Tensor]  # (sequences, width, k) ids that vLLM could have sampled, padded with -1
    images: NotRequired[list[Any]]  # the images of each sequence, or None
    row_id: NotRequired[Tensor]  # (sequences,)
    sampler_temperature: NotRequired[Tensor]  # (sequences,)


def merge_into_batch(batch: RolloutBatch, values: Mapping[str, Any]) -> RolloutBatch:
    """Return a shallow copy of `batch` with the keys of `values` added or replaced."""
    return cast(RolloutBatch, {**batch, **values})


def get_selection_mask(batch: Mapping[str, Any], rule_name: str) -> Any:
    """Return the `(sequences, width)` mask of the selection rule `rule_name` in `batch`, or None if it has not run."""
    return batch.get(SELECTION_PREFIX + rule_name)


def get_loss_weights(batch: RolloutBatch) -> Tensor:
    """Return the `(sequences, width)` weight of each completion token of `batch` in TRL's loss."""
    return batch["completion_mask"] * batch["tool_mask"] if "tool_mask" in batch else batch["completion_mask"]


def copy_to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copy `tensors` to NumPy arrays with one host synchronization, by concatenating their bytes."""
    tensors = [x.detach().float() if x.dtype == torch.bfloat16 else x.detach() for x in tensors]
    if len(tensors) == 1:
        return [tensors[0].cpu().numpy()]
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    # A view as bytes needs a stride of 1, which `contiguous` does not guarantee for fewer than two elements.
    byte_views = [x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8).to(device) for x in tensors]
    buffers = np.split(torch.cat(byte_views).cpu().numpy(), np.cumsum([x.nbytes for x in tensors[:-1]]))
    dtypes = [str(x.dtype).removeprefix("torch.") for x in tensors]
    return [buffer.view(dtype).reshape(x.shape) for buffer, dtype, x in zip(buffers, dtypes, tensors, strict=True)]


def copy_batches_to_host(batches: Sequence[RolloutBatch]) -> list[dict[str, Any]]:
    """Return `batches` with NumPy arrays in place of tensors, with one host synchronization."""
    arrays = iter(copy_to_host([x for batch in batches for x in batch.values() if isinstance(x, Tensor)]))
    return [{key: next(arrays) if isinstance(x, Tensor) else x for key, x in batch.items()} for batch in batches]


def is_per_sequence(value: Any, sequence_count: int) -> bool:
    """Return whether the batch entry `value` has one element for each sequence, unlike `num_items_in_batch`."""
    has_length = isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
    return has_length and len(value) == sequence_count


def unpad_batch(batch: dict[str, Any], **default_metadata: Any) -> list[Rollout]:
    """Split a batch into rollouts that share no memory with it.

    Args:
        batch: One result of `copy_batches_to_host`.
        **default_metadata: Values for the keys of `METADATA_DTYPES` that `batch` lacks.

    Returns:
        One rollout for each sequence, in order.
    """
    sequence_count, width = batch["completion_ids"].shape
    batch = {key: x for key, x in batch.items() if is_per_sequence(x, sequence_count)}
    extras = {key: x for key, x in batch.items() if key not in _CORE_KEYS and key not in METADATA_DTYPES}
    per_token = {key: x for key, x in extras.items() if isinstance(x, np.ndarray) and x.shape[1:2] == (width,)}
    per_sequence = {key: x for key, x in extras.items() if key not in per_token}
    masks = {key: per_token.pop(key) for key in list(per_token) if key.startswith(SELECTION_PREFIX)}
    metadata = {name: np.asarray(batch[name]).tolist() for name in METADATA_DTYPES if name in batch}

    prompt_mask = batch["prompt_mask"].astype(bool, copy=False)
    completion_mask = batch["completion_mask"].astype(bool, copy=False)
    starts = np.where(prompt_mask.any(1), prompt_mask.argmax(1), prompt_mask.shape[1])
    lengths = np.where(completion_mask.any(1), width - completion_mask[:, ::-1].argmax(1), 0)
    has_gaps = prompt_mask.sum(1) + completion_mask.sum(1) < prompt_mask.shape[1] - starts + lengths
    advantages = batch["advantages"].reshape(sequence_count, -1)

    rollouts = []
    for i, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        weights = batch["completion_mask"][i, :length]
        if "tool_mask" in batch:
            weights = weights * batch["tool_mask"][i, :length]
        rollout = Rollout(
            prompt=batch["prompt_ids"][i, start:].astype(np.int64),
            completion=batch["completion_ids"][i, :length].astype(np.int64),
            loss_positions=weights.nonzero()[0],
            weights=weights.astype(np.float32) if "tool_mask" in batch or (weights != 1).any() else None,
            advantages=advantages[i, : max(1, length)].copy(),
            attention_mask=np.r_[prompt_mask[i, start:], completion_mask[i, :length]] if has_gaps[i] else None,
            per_token={key: x[i, :length].copy() for key, x in per_token.items()},
            per_sequence={key: x[i].copy() if isinstance(x, np.ndarray) else x[i] for key, x in per_sequence.items()},
            selection_masks={key.removeprefix(SELECTION_PREFIX): x[i, :length].copy() for key, x in masks.items()},
            **default_metadata | {name: values[i] for name, values in metadata.items()},
        )
        rollouts.append(rollout)
    return rollouts


def pad_arrays(arrays: Sequence[Any], padding: float = 0, width: int | None = None, left: bool = False) -> np.ndarray:
    """Stack `arrays`, padded to the largest shape, or to `width` in their first dimension. None is all `padding`."""
    present = [array for array in arrays if array is not None]
    shape = [max(extents) for extents in zip(*(array.shape for array in present), strict=True)]
    if width is not None:
        shape[0] = width
    result = np.full((len(arrays), *shape), padding, present[0].dtype)
    for i, array in enumerate(arrays):
        if array is not None:
            result[i, ...][tuple(slice(shape[0] - n, None) if left else slice(n) for n in array.shape)] = array
    return result


def pad_selection_masks(rollouts: Sequence[Rollout], width: int, device: torch.device) -> dict[str, Tensor]:
    """Return the `(sequences, width)` mask of each selection rule, under its batch key."""
    return {
        SELECTION_PREFIX + name: to_device(pad_arrays([r.selection_masks[name] for r in rollouts], 0, width), device)
        for name in rollouts[0].selection_masks
    }


def pad_rollouts(rollouts: Sequence[Rollout], pad_id: int, device: torch.device) -> RolloutBatch:
    """Invert `unpad_batch`, with minimal padding. The caller adds batch-level keys such as `num_items_in_batch`."""
    prompt_lengths = np.array([len(r.prompt) for r in rollouts])
    lengths = np.array([len(r.completion) for r in rollouts])
    width = int(lengths.max(initial=1))
    arrays = {
        "prompt_ids": pad_arrays([r.prompt for r in rollouts], pad_id, left=True),
        "prompt_mask": (np.arange(prompt_lengths.max())[::-1] < prompt_lengths[:, None]).astype(np.int64),
        "completion_ids": pad_arrays([r.completion for r in rollouts], pad_id, width),
        "completion_mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
        **{name: np.array([getattr(r, name) for r in rollouts], dtype) for name, dtype in METADATA_DTYPES.items()},
    }
    for i, rollout in enumerate(rollouts):
        if rollout.attention_mask is not None:
            arrays["prompt_mask"][i, -prompt_lengths[i] :] = rollout.attention_mask[: prompt_lengths[i]]
            arrays["completion_mask"][i, : lengths[i]] = rollout.attention_mask[prompt_lengths[i] :]
    if any(r.weights is not None for r in rollouts):
        arrays["tool_mask"] = pad_arrays([r.weights for r in rollouts], 1, width)
    if all(len(r.advantages) == 1 for r in rollouts):
        arrays["advantages"] = np.concatenate([r.advantages for r in rollouts])
    else:
        arrays["advantages"] = pad_arrays([np.resize(r.advantages, len(r.completion)) for r in rollouts], 0, width)
    for key in dict.fromkeys(key for r in rollouts for key in r.per_token):
        arrays[key] = pad_arrays([r.per_token.get(key) for r in rollouts], -(key == SAMPLER_CANDIDATES), width)

    batch: dict[str, Any] = {key: to_device(array, device) for key, array in arrays.items()}
    for key in dict.fromkeys(key for r in rollouts for key in r.per_sequence):
        values = [r.per_sequence.get(key) for r in rollouts]
        is_numeric = any(isinstance(value, np.ndarray | np.generic) for value in values)
        batch[key] = to_device(pad_arrays(values), device) if is_numeric else values
    return cast(RolloutBatch, batch | pad_selection_masks(rollouts, width, device))


def get_loss_token_indices(rollouts: Sequence[Rollout], width: int, device: torch.device) -> Tensor:
    """Return the `(loss tokens,)` indices of the loss tokens of `rollouts` in a flattened `(sequences, width)`."""
    return to_device(np.concatenate([i * width + r.loss_positions for i, r in enumerate(rollouts)]), device)


def pad_token_values(rollouts: Sequence[Rollout], width: int, *values: Tensor) -> list[Tensor]:
    """Scatter each `(loss tokens,)` tensor of `values` to `(sequences, width)`, with 0 for the other tokens."""
    indices = get_loss_token_indices(rollouts, width, values[0].device)
    return [x.new_zeros(len(rollouts) * width).index_copy_(0, indices, x).view(len(rollouts), width) for x in values]
