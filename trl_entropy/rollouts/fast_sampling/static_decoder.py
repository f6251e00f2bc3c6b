"""`StaticDecoder`: a decoding step that is a function of fixed tensors, so that a CUDA graph can replay it."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from .attention import DecodingAttention, PrefillAttention, use_attention
from .capture import Step, capture_step
from .decoder import DynamicDecoder, ModelInputs, disable_cudnn_attention, find_cache, list_cache_tensors
from .errors import UnsupportedError
from .kv_cache import NO_WINDOW, LayerBuffers, StaticKVCache
from .layer_patches import cache_weight_casts, compile_decoder_layers, pad_expert_groups
from .policy import DecodingPolicy

_NO_ATTENTION_INTERFACE = "it does not use transformers' attention interface"


class _CacheBypass:
    """Replaces `DynamicCache.update`, so that attention gets only the new keys and values, and stores them itself."""

    def __init__(self, cache: DynamicCache) -> None:
        self._cache_layers = cache.layers
        self.element_counts: dict[int, int] = {}  # that upstream's cache would store, by layer index

    def __call__(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.element_counts[layer_idx] = key.numel() + value.numel()
        return key, value

    def check_layers(self, layers: list[LayerBuffers]) -> None:
        """Raise `UnsupportedError` unless `layers` hold what upstream's cache would, in no more memory."""
        if self.element_counts and not layers:
            raise UnsupportedError(_NO_ATTENTION_INTERFACE)
        element_counts = {id(layer): layer.keys.numel() + layer.values.numel() for layer in layers}
        if sum(element_counts.values()) > sum(self.element_counts.values()):
            raise UnsupportedError("its cache is smaller than the keys and values that its attention reads")
        cache_layers = [layer for index, layer in enumerate(self._cache_layers) if index in self.element_counts]
        cache_windows = {getattr(layer, "sliding_window", None) or NO_WINDOW for layer in cache_layers}
        if not cache_windows <= {NO_WINDOW, *(layer.window for layer in layers)}:
            raise UnsupportedError("its cache has a sliding window that its attention mask lacks")


class StaticDecoder(DynamicDecoder):
    """Keeps keys and values in a `StaticKVCache`. transformers' cache holds only recurrent and convolutional state.

    The step is captured again after each resize, and no capture outlives `close`, so none reads outdated weights.

    Args:
        model: The model of `forward`.
        compile_layers: Whether to fuse the decoder layers with `torch.compile`.
        on_capture_error: Called if a capture fails. If it returns, decoding continues eagerly.

    The other arguments are `DynamicDecoder`'s.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        policy: DecodingPolicy,
        is_stochastic: bool,
        max_length: int,
        *,
        model: Any,
        compile_layers: bool,
        on_capture_error: Callable[[Exception], None],
    ) -> None:
        super().__init__(forward, policy, is_stochastic, max_length)
        self._model = model
        self._compile_layers = compile_layers
        self._on_capture_error = on_capture_error
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list(
            {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values()
        )
        self._recorder = policy.create_recorder() if policy.create_recorder else None
        self._is_capturing = self._recorder is not None
        self._replay: Step | None = None
        self._static_inputs: ModelInputs = {}
        self._capacity = 0  # generated tokens that each slot has space for
        self._exit_stack = ExitStack()

    def close(self) -> None:
        super().close()
        self._replay = None
        self._static_inputs = {}
        vars(self).pop("_kv_cache", None)
        self._exit_stack.close()
        if self._recorder:
            self._recorder.close()

    def _run_prefill(self, inputs: ModelInputs, prompt_indices: np.ndarray) -> Any:
        cache = find_cache(inputs.values())
        if cache is None:
            raise UnsupportedError("`generate` does not give it a `DynamicCache`")
        if inputs.get("input_ids") is None or any(tensor.ndim for tensor in list_cache_tensors(cache)):
            raise UnsupportedError("its prompts start with virtual tokens")
        prompt_lengths = self._read_prompt_lengths(inputs.get("attention_mask"))
        attention = PrefillAttention(prompt_lengths[self._sequences].tolist())
        cache.update = bypass = _CacheBypass(cache)
        if self._is_capturing or self._compile_layers:
            self._exit_stack.enter_context(cache_weight_casts(self._model))
        try:
            with use_attention(self._configs, attention), disable_cudnn_attention():
                output = self._call_model_on_slots(inputs)
        except (TypeError, AttributeError, KeyError) as error:
            if self._model._can_set_attn_implementation():
                raise
            raise UnsupportedError(_NO_ATTENTION_INTERFACE) from error  # its own attention has received our mask
        bypass.check_layers(attention.layers)
        # A replay cannot follow the cache's length. A large constant makes a model that depends on it fail the parity
        # check, even if the dependence starts only in long sequences. It must still be a valid position.
        placeholder_length = (getattr(self._model.config.get_text_config(), "max_position_embeddings", 0) or 0) * 3 // 4
        cache.get_seq_length = lambda *_, **__: max(placeholder_length, 1)
        prompt_ends = (prompt_indices + 1) * self._prompt_width
        self._kv_cache = StaticKVCache(attention.layers, prompt_ends, prompt_lengths, self._policy.ragged_cache)
        self._generated_count = torch.zeros((), dtype=torch.long, device=self._device)
        self._output_type = type(output)
        self._cache_name = next((name for name, value in output.items() if value is cache), "")
        if not self._cache_name:
            raise UnsupportedError("it does not return the cache that it was given")
        return output

    def _read_prompt_lengths(self, attention_mask: Any) -> np.ndarray:
        if attention_mask is None:
            return np.full(self._batch_size, self._prompt_width)
        if isinstance(attention_mask, Tensor) and attention_mask.shape == (self._batch_size, self._prompt_width):
            mask = attention_mask.bool().cpu().numpy()
            if mask[:, -1].all() and (mask[:, 1:] >= mask[:, :-1]).all():
                return mask.sum(1)
        raise UnsupportedError("its attention mask is not that of left-padded prompts")

    def _run_decoding_step(self, inputs: ModelInputs) -> Any:
        generated_count = self.call_count - 1
        if (slots := self._choose_slots(force=generated_count >= self._capacity)) is not None:
            self._resize(slots, generated_count)
        self._copy_inputs(inputs)
        step = self._replay or (self._capture if self._is_capturing else self._compute_logits)
        return self._output_type(**{"logits": step(), self._cache_name: self._cache})

    def _resize(self, slots: np.ndarray, generated_count: int) -> None:
        """Keep only `slots`, and reserve space for more tokens. This moves the buffers, so it discards the replay."""
        self._replay = None
        upstream_token_count = self._batch_size * (self._prompt_width + generated_count)
        free_token_count = (upstream_token_count - self._kv_cache.count_tokens(slots, generated_count)) // len(slots)
        capacity = generated_count + self._policy.choose_growth(generated_count, free_token_count)
        max_capacity = self._max_length - self._prompt_width - 1  # the last token is never fed to the model
        self._capacity = max(min(capacity, max_capacity), generated_count + 1)
        self._drop_other_slots(slots)
        self._kv_cache.resize(slots, self._capacity, self._device)

    def _copy_inputs(self, inputs: ModelInputs) -> None:
        """Copy the tensors of `inputs` to fixed addresses. The cache's layout replaces the attention mask."""
        if not self._static_inputs:
            self._static_inputs = {
                name: value.clone() if isinstance(value, Tensor) else value
                for name, value in inputs.items()
                if name != "attention_mask"
            }
            return
        for name, static_value in self._static_inputs.items():
            value = inputs.get(name)
            if isinstance(value, Tensor) and isinstance(static_value, Tensor) and value.shape == static_value.shape:
                static_value.copy_(value)
            elif value is not static_value and (isinstance(value, Tensor) or value != static_value):
                raise UnsupportedError(f"its input `{name}` changes its shape or its Python value between steps")

    def _capture(self) -> Tensor:
        """Capture the step and return its logits. After a failure, return those of the eager step."""
        assert self._recorder
        try:
            state = [self._generated_count, *list_cache_tensors(self._cache)]
            logits, self._replay = capture_step(self._recorder, self._compute_logits, state)
        except Exception as error:
            self._on_capture_error(error)
            self._is_capturing = False
            self._policy = replace(self._policy, create_recorder=None)
            return self._compute_logits()
        return logits

    def _compute_logits(self) -> Tensor:
        """The captured function: feed one token per slot, and return `(sequences, 1, vocabulary)` logits."""
        inputs = self._static_inputs
        state = list_cache_tensors(self._cache)
        # Compiled layers must not see the cache: reading `layer_idx` would compile each layer separately.
        is_compiled = self._compile_layers and not any(tensor.ndim for tensor in state)
        if is_compiled:
            inputs = {name: value for name, value in inputs.items() if value is not self._cache} | {"use_cache": False}
        is_unfinished = ~self._is_finished[self._sequence_index]
        with (
            use_attention(self._configs, DecodingAttention(self._kv_cache, self._generated_count, is_unfinished)),
            compile_decoder_layers(self._model) if is_compiled else nullcontext(),
            pad_expert_groups(len(self._sequences)) if self._is_capturing or is_compiled else nullcontext(),
        ):
            logits = self._call_model_on_slots(inputs).logits
        self._generated_count += 1
        if list(map(id, list_cache_tensors(self._cache))) != list(map(id, state)):
            raise UnsupportedError("it replaces the tensors in its cache instead of updating them in place")
        return logits
