"""Computes log-probs with any of a trainer's models, using the optimizations that pass that model's parity check."""

import logging
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from ..compat.copied_model import find_stale_forward_patches, suspend_forward_patches
from .compilation.layers import COMPILER_ERRORS, call_compiled_layer, call_eager_layer
from .data import ForwardPath, LogProbOptions, LogProbOutput, TokenSequence
from .forward import ModelForward
from .memory.activations import AllReduceMax
from .parity import check_compiled_layers, has_low_precision_weights, select_forward_path, summarize_error

logger = logging.getLogger(__name__)


@dataclass
class _ParityResult:
    """The outcome of the parity checks, valid while the model has this `structure`."""

    structure: Hashable
    path: ForwardPath
    head_hook_count: int  # forward hooks on the output layer that the tiled head passed the check with
    copied_modules: list[str]  # whose `forward` would run the model that this one was copied from
    can_compile: bool = True
    compiled_variants: set[Hashable] = field(default_factory=set)  # those that were checked


def _get_model_signature(model: Any, options: LogProbOptions) -> Hashable:
    """Return a value that changes when a layer or an adapter is added or replaced, or the vocabulary is resized."""
    config = model.config.get_text_config()
    out_features = getattr(model.get_output_embeddings(), "out_features", None)
    return tuple(map(id, model.modules())), out_features, config.vocab_size, config._attn_implementation, options.pack


def _count_head_hooks(model: Any) -> int:
    return sum(len(module._forward_hooks) for module in model.get_output_embeddings().modules())


def _recomputation_runs_collectives(accelerator: Accelerator) -> bool:
    """Return False for DDP, ZeRO-2 and FSDP2, whose collectives are outside a layer's checkpoint."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return accelerator.state.deepspeed_plugin.zero_stage == 3
    parallelism = accelerator.parallelism_config
    is_fsdp1 = accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2
    return is_fsdp1 or bool(parallelism and parallelism.non_data_parallel_size > 1)


class LogProbComputer:
    """Caches each model's parity checks. `all_ranks_true` returns whether its argument is true on every rank."""

    def __init__(self, accelerator: Accelerator, all_ranks_true: Callable[[bool], bool]) -> None:
        self._accelerator = accelerator
        self._all_ranks_true = all_ranks_true
        self._parity_results: WeakKeyDictionary[nn.Module, _ParityResult] = WeakKeyDictionary()
        self._warnings: set[str] = set()
        self._is_model_compiled = accelerator.state.dynamo_plugin.backend.value != "NO"
        self._all_reduce_max = AllReduceMax(accelerator) if _recomputation_runs_collectives(accelerator) else None

    def _unwrap_model(self, wrapped: nn.Module) -> Any:
        if wrapped in self._parity_results:
            return wrapped
        return self._accelerator.unwrap_model(wrapped, keep_torch_compile=False)

    def _warn_once(self, message: str) -> None:
        if self._accelerator.is_main_process and message not in self._warnings:
            logger.warning(message)
        self._warnings.add(message)

    def get_forward_path(self, wrapped: nn.Module, options: LogProbOptions) -> ForwardPath:
        """Return the optimizations for `wrapped`, running the parity checks if it is new or has changed.

        All ranks must call this together, before each step or pass: `compute_logprobs` does not detect changes.
        """
        model = self._unwrap_model(wrapped)
        structure = _get_model_signature(model, options)
        forward = ModelForward(model, wrapped, self._accelerator.device, options, ForwardPath())
        if model not in self._parity_results or self._parity_results[model].structure != structure:
            copied_modules = find_stale_forward_patches(model)
            with suspend_forward_patches(model, copied_modules):
                path = self._select_forward_path(forward)
            self._parity_results[model] = _ParityResult(structure, path, _count_head_hooks(model), copied_modules)
        result = self._parity_results[model]
        if options.compile_layers:
            self._check_or_disable_compilation(replace(forward, path=result.path), result)
        return result.path

    def _select_forward_path(self, forward: ModelForward) -> ForwardPath:
        accelerator, model_type = self._accelerator, forward.model.config.model_type
        is_sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
        # The check is most sensitive in float32, and must also cover the kernels that run under autocast.
        has_float32 = accelerator.native_amp and not is_sharded and not has_low_precision_weights(forward.model)
        precisions = [nullcontext] * has_float32 + [accelerator.autocast]
        path, fallbacks = select_forward_path(forward, precisions, self._all_ranks_true)
        if fallbacks:
            self._warn_once(f"`{model_type}` falls back to {' and '.join(fallbacks)}. This only affects speed.")
        if path.supports_packing and self._is_model_compiled and not forward.options.compile_layers:
            self._warn_once("`torch_compile` skips packed layers. To compile them, set `compile_layers=True`.")
        if not path.supports_padding and accelerator.num_processes > 1:
            raise ValueError(
                f"Padding changes the logits of `{model_type}`, so it needs one forward per sequence. That is "
                f"unsupported with `num_processes={accelerator.num_processes}`; use 1."
            )
        return path

    def _check_or_disable_compilation(self, forward: ModelForward, result: _ParityResult) -> None:
        # Backward is checked in training mode only. Liger replaces the `forward` of modules when training starts.
        variant = (forward.model.training, sum("forward" in vars(module) for module in forward.model.modules()))
        if variant in result.compiled_variants:
            return
        result.compiled_variants.add(variant)
        error = None
        if result.can_compile:
            with suspend_forward_patches(forward.model, result.copied_modules), self._accelerator.autocast():
                error = check_compiled_layers(forward)
        if not self._all_ranks_true(result.can_compile and error is None) and result.can_compile:
            self._disable_compilation(forward.model, error or "compilation failed on another rank")

    def _disable_compilation(self, model: Any, reason: str) -> None:
        self._parity_results[model].can_compile = False
        self._warn_once(f"`{model.config.model_type}` falls back to eager layers ({reason}). This only affects speed.")

    def synchronize_fallbacks(self) -> None:
        """Make all ranks use eager layers if compiling has failed on one since its parity check. All must call this."""
        for model, result in self._parity_results.items():
            if result.compiled_variants and not self._all_ranks_true(result.can_compile) and result.can_compile:
                self._disable_compilation(model, "compilation failed on another rank")

    def _call_layer(self, model: Any, is_compiled: dict[nn.Module, bool], layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled `layer`, or the eager one if compiling fails. `is_compiled` makes backward repeat that."""
        if is_compiled.setdefault(layer, self._parity_results[model].can_compile):
            try:
                return call_compiled_layer(layer, *args, **kwargs)
            except COMPILER_ERRORS as error:
                self._disable_compilation(model, summarize_error(error))
                is_compiled[layer] = False
        return call_eager_layer(layer, *args, **kwargs)

    def compute_logprobs(
        self,
        wrapped: nn.Module,
        sequences: list[TokenSequence],
        options: LogProbOptions,
        *,
        support: Tensor | None = None,
        image_inputs: Callable[[slice, Tensor], dict[str, Tensor]] | None = None,
        **kwargs: bool,
    ) -> LogProbOutput:
        """Compute log-probs with one call of `wrapped`, or with one per sequence if padding changes its logits.

        Args:
            wrapped: the model with its distributed wrapper. It is called even if `sequences` have no target token.
            support: `(target tokens, k)` ids that the sampler could have drawn, padded with -1.
            image_inputs: returns the model's image inputs for a slice of `sequences` and their input ids.
            kwargs: `with_entropy`, `train_entropy` and `with_aux_loss`, as in `ModelForward.compute_logprobs`.
        """
        if not all(len(sequence.prompt) for sequence in sequences):
            raise ValueError("A prompt has no tokens, so nothing predicts its completion. Remove empty prompts.")
        model = self._unwrap_model(wrapped)
        if model not in self._parity_results:
            self.get_forward_path(wrapped, options)
        result = self._parity_results[model]
        forward = ModelForward(model, wrapped, self._accelerator.device, options, result.path, self._all_reduce_max)
        if _count_head_hooks(model) > result.head_hook_count:  # perhaps on this rank only, which rules out a new check
            self._warn_once("A hook was added to the output layer, which falls back to full logits.")
            forward.path = result.path._replace(logit_rule=None)
        if options.compile_layers and result.can_compile and result.compiled_variants:
            forward.layer_function = partial(self._call_layer, model, {})
        # `torch_compile` cannot trace the budget, and all ranks or none must join its all-reduce.
        if self._is_model_compiled and (self._all_reduce_max or image_inputs or not forward.layer_function):
            forward.options = replace(options, activation_memory_gb=0)
        offsets = np.cumsum([0, *(len(sequence.target_indices) for sequence in sequences)])
        batch_size = len(sequences) if result.path.supports_padding else 1
        parts = []
        with suspend_forward_patches(model, result.copied_modules), self._accelerator.autocast():
            for start in range(0, len(sequences), batch_size):
                batch = slice(start, start + batch_size)
                ids = None if support is None else support[offsets[batch.start] : offsets[batch.stop]]
                images = partial(image_inputs, batch) if image_inputs else None
                parts.append(forward.compute_logprobs(sequences[batch], support=ids, image_inputs=images, **kwargs))
        if len(parts) == 1:
            return parts[0]
        logps, entropy, aux_losses = zip(*parts, strict=True)
        aux_loss = None if aux_losses[0] is None else torch.stack(aux_losses).mean()
        return LogProbOutput(torch.cat(logps), torch.cat(entropy), aux_loss)
