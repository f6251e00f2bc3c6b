"""Selective activation checkpointing: only the layers whose activations do not fit are recomputed.

A layer gives the same bits whether it is kept or recomputed, so the choice may depend on free memory. The first layer
of each type is measured as it runs, and is kept if an upper bound on its size fits. Then the last layers that fit are
kept, because backward frees those first, before it allocates most gradients.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from ...compat.zero3 import get_unpartitioned_numel
from ...patching import patch_attributes
from ..data import ForwardPath
from ..packing.layout import Layout
from . import free
from .weights import count_pending_bytes

# Upper bounds on a layer's activations, in float32 hidden states per token. Qwen2 needs about 33.
MAX_HIDDEN_STATES_PACKABLE = 64
MAX_HIDDEN_STATES_OTHER = 512  # such as recurrent layers
# Backward needs memory for one recomputed layer and its gradients, whatever is kept.
WORKING_LAYERS = 2
# Up to this size everything is kept, because querying free memory would take longer than the layers do.
NEGLIGIBLE_BYTES = 2**25


def _get_storage_sizes(tensor: Tensor) -> dict[int, int]:
    """Return bytes by address. For a sharded or quantized tensor, return those of its inner tensors."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()}
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return dict(item for part in parts if isinstance(part, Tensor) for item in _get_storage_sizes(part).items())


def _measure_saved_bytes(layer: nn.Module, sizes: list[int], forward: Callable[..., Any], *args: Any) -> Any:
    """Return `forward(*args)`, and append to `sizes` the bytes that it saves apart from the weights of `layer`."""
    storages: dict[int, int] = {}
    saved: list[Tensor] = []  # held during the forward, so that no address is reused
    # Inside a checkpoint, its hooks must still receive the tensors.
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, lambda tensor: tensor)

    def record_size(tensor: Tensor) -> Any:
        storages.update(_get_storage_sizes(tensor))
        # A saved output would form a reference cycle. A weight must stay the same object, as ZeRO-3 swaps its data.
        saved.append(tensor if isinstance(tensor, nn.Parameter) else tensor.detach())
        return saved[-1] if pack is None else pack(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(record_size, unpack):
            result = forward(*args)
    finally:
        saved.clear()
    weight_addresses = {address for weight in layer.parameters() for address in _get_storage_sizes(weight)}
    sizes.append(sum(size for address, size in storages.items() if address not in weight_addresses))
    return result


def _get_layer_signature(layer: nn.Module) -> tuple[Any, ...]:
    """Return a value that is equal for layers that save equally much, and, unlike weight shapes, on all ranks."""
    modules = tuple((type(module), vars(module).get("out_features")) for module in layer.modules())
    return modules, tuple(weight.requires_grad for weight in layer.parameters())


class AllReduceMax:
    """Makes all ranks keep the same layers, for distributed backends whose recomputation runs collectives.

    Under DeepSpeed a value never decreases, because ZeRO-3 prefetches only while each pass repeats the previous one.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._maxima: dict[Hashable, float] = {}

    def __call__(self, name: Hashable, value: float) -> float:
        maximum = self._accelerator.gather(torch.full((1,), value, device=self._accelerator.device)).max().item()
        if self._accelerator.distributed_type == DistributedType.DEEPSPEED:
            maximum = self._maxima[name] = max(maximum, self._maxima.get(name, 0.0))
        return maximum


class ActivationBudget:
    """Selects the layers to keep in one forward. Sizes are fractions of the budget, so that ranks can compare them."""

    def __init__(
        self,
        model: Any,
        layout: Layout,
        path: ForwardPath,
        device: torch.device,
        max_gb: float | None,
        all_reduce_max: AllReduceMax | None,
    ) -> None:
        config = model.config.get_text_config()
        self._all_reduce_max = all_reduce_max
        self._layers = [
            module
            for module in model.modules()
            if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing and module.training
        ]
        signatures = list(map(_get_layer_signature, self._layers))
        self._layer_types = list(map(signatures.index, signatures))  # the index of the first equal layer
        self._fractions: dict[int, float] = {}  # of one layer, by type
        self._used_fraction = 0.0

        weights = list(model.parameters())
        token_count = layout.input_ids.size
        width = getattr(model.get_output_embeddings(), "in_features", None) or config.hidden_size
        hidden_bytes = 4 * token_count * width
        logit_bytes = 4 * len(layout.logit_indices) * config.vocab_size
        is_eager = config._attn_implementation == "eager" and not layout.segments
        score_copies = 4 * getattr(config, "num_attention_heads", 1) if is_eager else 1
        attention_bytes = 4 * token_count * layout.max_length * score_copies
        # Attention copies the keys and values of a shared prefix for each sequence.
        prefix_bytes = 2 * 4 * width * max(0, int(layout.multiplicity.sum()) - token_count)
        cast_bytes = 4 * sum(map(get_unpartitioned_numel, weights)) / max(1, len(self._layers))
        hidden_states = MAX_HIDDEN_STATES_PACKABLE if path.supports_packing else MAX_HIDDEN_STATES_OTHER
        self._max_layer_bytes = hidden_states * hidden_bytes + attention_bytes + prefix_bytes + cast_bytes
        max_total_bytes = (len(self._layers) + WORKING_LAYERS) * self._max_layer_bytes + logit_bytes
        self._is_negligible = max_total_bytes <= NEGLIGIBLE_BYTES

        # Offloaded weights are on the host, but their activations are on `device`.
        self._devices = {device, *(weight.device for weight in weights)}
        # Needed even if no layer is kept: the gradients, the inputs of the layers, and the head's buffers.
        self._reserved_bytes = count_pending_bytes(model) + prefix_bytes + (len(self._layers) + 8) * hidden_bytes
        self._reserved_bytes += (8 * width + (0 if path.logit_rule else 16 * token_count)) * config.vocab_size
        self._bytes = max(1.0, min(self._query_free_bytes(), math.inf if max_gb is None else max_gb * 1e9))
        self._keeps_all = max_total_bytes <= self._bytes and not all_reduce_max

    def _query_free_bytes(self) -> float:
        if self._is_negligible:
            return NEGLIGIBLE_BYTES
        return min(map(free.get_usable_bytes, self._devices)) - self._reserved_bytes

    def _convert_to_fraction(self, name: Hashable, size: float) -> float:
        return self._all_reduce_max(name, size / self._bytes) if self._all_reduce_max else size / self._bytes

    def _get_free_fraction(self) -> float:
        return 1 - self._used_fraction - WORKING_LAYERS * max(self._fractions.values(), default=0.0)

    def _run_layer(self, index: int, checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any) -> Any:
        layer_type = self._layer_types[index]
        if self._keeps_all:
            return forward(*args)
        if layer_type not in self._fractions:
            bound = self._convert_to_fraction("bound", self._max_layer_bytes)
            # Until a layer is measured, a second bound covers the working memory of backward.
            is_kept = bound * (1 if self._fractions else 2) <= self._get_free_fraction()
            sizes: list[int] = []
            measure = partial(_measure_saved_bytes, self._layers[index], sizes, forward)
            result = measure(*args) if is_kept else checkpoint(measure, *args)
            size = sizes[0] if is_kept or sizes[0] else self._max_layer_bytes  # a reentrant checkpoint saves nothing
            self._fractions[layer_type] = self._convert_to_fraction(layer_type, size)
            if not is_kept:
                return result
        elif sum(self._fractions.get(x, 0.0) for x in self._layer_types[index:]) <= self._get_free_fraction():
            result = forward(*args)
        else:
            return checkpoint(forward, *args)
        self._used_fraction += self._fractions[layer_type]
        return result

    @contextmanager
    def checkpoint_selectively(self) -> Iterator[None]:
        """Wrap each layer's checkpoint function for one forward. TRL resets these functions at every rollout."""
        with ExitStack() as stack:
            for index, layer in enumerate(self._layers):
                function = partial(self._run_layer, index, layer._gradient_checkpointing_func)
                stack.enter_context(patch_attributes(layer, _gradient_checkpointing_func=function))
            yield

    def get_free_bytes(self) -> int:
        """Return the bytes left for logits after the layers ran. Layers without checkpointing were not measured."""
        unused_bytes = self._get_free_fraction() * self._bytes
        return max(0, int(min(unused_bytes, self._query_free_bytes() - self._max_layer_bytes)))
