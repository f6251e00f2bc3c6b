"""`DynamicDecoder`: a shared prefill and a shrinking batch, on transformers' own cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from .errors import UnsupportedError
from .policy import DecodingPolicy
from .random_state import RandomState

ModelInputs = dict[str, Any]


def iterate_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among `values` and in their nested containers."""
    for value in values:
        if isinstance(value, (dict, list, tuple)):
            yield from iterate_tensors(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, Tensor):
            yield value


def list_cache_tensors(cache: DynamicCache) -> list[Tensor]:
    """Return every non-empty tensor that `cache` or one of its layers holds, whatever its attribute name."""
    values = [value for owner in (cache, *cache.layers) for value in vars(owner).values()]
    return [tensor for tensor in iterate_tensors(values) if tensor.numel()]


def find_cache(values: Iterable[Any]) -> DynamicCache | None:
    """Find the cache by type, because its argument name differs between models and versions of transformers."""
    return next((value for value in values if isinstance(value, DynamicCache)), None)


def select_cache_slots(cache: DynamicCache, slots: Tensor) -> None:
    cache.reorder_cache(slots)  # `batch_select_indices` would omit recurrent state
    if any(tensor.ndim and len(tensor) != len(slots) for tensor in list_cache_tensors(cache)):
        raise UnsupportedError("the cache holds state that `reorder_cache` does not move")


def _get_batch_dim(name: str, value: Any, batch_size: int) -> int | None:
    """Return the batch dimension of the model input `name`, or None if `value` applies to all sequences."""
    if not isinstance(value, Tensor) or value.ndim < 2:
        return None
    dim = 1 if name == "position_ids" and value.ndim == 3 else 0  # multimodal RoPE is (axes, sequences, tokens)
    if value.size(dim) not in (1, batch_size):
        raise UnsupportedError(f"the model input `{name}` does not have one entry per sequence")
    return dim if value.size(dim) == batch_size else None


def select_sequences(inputs: ModelInputs, indices: Tensor, batch_size: int) -> ModelInputs:
    """Return `inputs` for the sequences `indices` of a batch of `batch_size`."""
    selected = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, dict):  # a mask for each layer type
            selected[name] = select_sequences(value, indices, batch_size)
        elif (dim := _get_batch_dim(name, value, batch_size)) is not None:
            selected[name] = value.index_select(dim, indices.to(value.device))
    return selected


def _find_first_copies(inputs: ModelInputs, batch_size: int) -> np.ndarray:
    """Return, for each sequence, the index of the first sequence with equal `inputs`."""
    columns = [
        value.movedim(dim, 0).flatten(1).cpu().contiguous().view(torch.uint8).numpy()
        for name, value in inputs.items()
        if (dim := _get_batch_dim(name, value, batch_size)) is not None
    ]
    first_indices: dict[bytes, int] = {}
    return np.array([first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(np.hstack(columns))])


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN's attention, which builds a plan for each new shape at more cost than a smaller batch saves."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class DynamicDecoder:
    """Replaces the model's `forward` for one call of `generate`, and returns logits for all of its sequences.

    A *sequence* is an index into `generate`'s batch, and a *slot* an index into the smaller batch that the model runs.

    Args:
        forward: The model's `forward`.
        policy: The thresholds for sharing the prefill and shrinking the batch.
        is_stochastic: Whether the model draws random numbers. Each sequence then needs a prefill of its own.
        max_length: The length of prompt and completion at which `generate` stops.
    """

    def __init__(
        self, forward: Callable[..., Any], policy: DecodingPolicy, is_stochastic: bool, max_length: int
    ) -> None:
        self._forward = forward
        self._policy = policy
        self._is_stochastic = is_stochastic
        self._max_length = max_length
        self._cache: Any = None
        self.call_count = 0

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if args:
            raise UnsupportedError("something other than `generate`'s loop calls the model")
        output = self._decode(inputs) if self.call_count else self._prefill(inputs)
        self.call_count += 1
        return output

    def mark_finished(self, is_finished: Tensor) -> None:
        """Record the `(sequences,)` result of the stopping criteria. `generate` discards what these draw later."""
        if self.call_count:
            self._is_finished |= is_finished

    def close(self) -> None:
        """Release the cache."""
        self._cache = None

    def _prefill(self, inputs: ModelInputs) -> Any:
        tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        self._batch_size, self._prompt_width = tokens.shape[:2]
        self._device = tokens.device
        self._is_finished = torch.zeros(self._batch_size, dtype=torch.bool, device=self._device)
        self._sequences = np.arange(self._batch_size)  # of each slot
        first_copies = self._sequences if self._is_stochastic else _find_first_copies(inputs, self._batch_size)
        prompts, prompt_indices = np.unique(first_copies, return_inverse=True)
        if not self._policy.should_share_prefill(len(prompts), self._batch_size, self._prompt_width):
            prompts = prompt_indices = self._sequences
        self._set_slots(prompts, prompt_indices)
        random_state = RandomState(self._device)
        output = self._run_prefill(inputs, prompt_indices)
        if random_state.has_changed() and not self._is_stochastic:  # even if nothing was shared: all ranks must restart
            raise UnsupportedError("the model has started to draw random numbers")
        self._cache = find_cache(output.values())
        if self._cache is None or self._cache.offloading:
            raise UnsupportedError("the model's state is not in a `DynamicCache` on its device")
        if len(prompts) < self._batch_size:
            select_cache_slots(self._cache, self._slot_index)
            self._set_slots(np.arange(self._batch_size))
        return output

    def _run_prefill(self, inputs: ModelInputs, prompt_indices: np.ndarray) -> Any:
        cache = find_cache(inputs.values())
        if cache is not None and len(self._sequences) < self._batch_size:  # prefix tuning has filled it already
            select_cache_slots(cache, self._sequence_index)
        return self._call_model_on_slots(inputs)

    def _decode(self, inputs: ModelInputs) -> Any:
        tokens = inputs.get("input_ids")
        if find_cache(inputs.values()) is not self._cache or tokens is None or tokens.shape != (self._batch_size, 1):
            raise UnsupportedError("the model is not fed one token per sequence on one cache")
        return self._run_decoding_step(inputs)

    def _run_decoding_step(self, inputs: ModelInputs) -> Any:
        if (slots := self._choose_slots()) is not None:
            self._drop_other_slots(slots)
        return self._call_model_on_slots(inputs)

    def _call_model_on_slots(self, inputs: ModelInputs) -> Any:
        """Run the model on the current slots, and expand the logits of the last token to all sequences."""
        is_reduced = len(self._sequences) < self._batch_size
        if is_reduced:
            inputs = select_sequences(inputs, self._sequence_index, self._batch_size)
        with disable_cudnn_attention() if is_reduced else nullcontext():
            output = self._forward(**inputs)
        if is_reduced:
            output.logits = output.logits[:, -1:].index_select(0, self._slot_index.to(output.logits.device))
        return output

    def _choose_slots(self, force: bool = False) -> np.ndarray | None:
        """Return the slots to keep, or None if shrinking does not pay. `force` skips that test and the interval."""
        if self.call_count % self._policy.check_interval and not force:
            return None
        is_finished = self._is_finished.cpu().numpy()[self._sequences]
        # A sharded rank without unfinished sequences keeps a slot, because the other ranks need its collectives.
        slot_count = max(int((~is_finished).sum()), self._policy.min_slot_count)
        if not (force or self._policy.should_shrink(slot_count, len(self._sequences))):
            return None
        return np.sort(np.argsort(is_finished, kind="stable")[:slot_count])

    def _drop_other_slots(self, slots: np.ndarray) -> None:
        if len(slots) < len(self._sequences):
            select_cache_slots(self._cache, torch.from_numpy(slots).to(self._device))
            self._set_slots(self._sequences[slots])

    def _set_slots(self, sequences: np.ndarray, slot_indices: np.ndarray | None = None) -> None:
        """Run only `sequences`. Each sequence gets the logits of its `slot_indices`; by default a dropped one, any."""
        if slot_indices is None:
            slot_indices = np.zeros(self._batch_size, dtype=np.int64)
            slot_indices[sequences] = np.arange(len(sequences))
        self._sequences = sequences
        self._sequence_index = torch.from_numpy(sequences).to(self._device)
        self._slot_index = torch.from_numpy(slot_indices).to(self._device)
