"""Temporary changes to a model's layers that make a decoding step faster or capturable."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ...compat.old_torch import compile_with_limit
from ...logprobs.compilation.hooks import get_traceable_attributes
from ...logprobs.compilation.layers import INDUCTOR_OPTIONS, call_eager_layer, find_decoder_layers
from ...logprobs.cpu import get_compiler_options
from ...patching import patch_attributes
from .decoder import iterate_tensors

# Enough graphs for each layer type, training mode and dtype of a process. Beyond the limit a layer would run eagerly.
_RECOMPILE_LIMIT = 64
_max_group_size: ContextVar[int] = ContextVar("max_group_size")


def _run_linear_with_cast_weights(layer: Any, input: Tensor) -> Tensor:
    device_type = input.device.type
    if not torch.is_autocast_enabled(device_type):
        return nn.functional.linear(input, layer.weight, layer.bias)
    if layer.cast_weight is None:
        dtype = torch.get_autocast_dtype(device_type)
        layer.cast_weight = layer.weight.to(dtype)
        layer.cast_bias = None if layer.bias is None else layer.bias.to(dtype)
    return nn.functional.linear(input, layer.cast_weight, layer.cast_bias)


@contextmanager
def cache_weight_casts(model: nn.Module) -> Iterator[None]:
    """Keep the half-precision copies that autocast makes of trainable linear weights, and release them on exit.

    Autocast's own cache holds the same copies, but compiled code bypasses it, and a graph cannot keep it alive.
    """
    with ExitStack() as stack:
        for layer in model.modules():
            is_plain_linear = type(layer) is nn.Linear and "forward" not in vars(layer)
            if is_plain_linear and layer.weight.dtype == torch.float32 and layer.weight.requires_grad:
                forward = MethodType(_run_linear_with_cast_weights, layer)
                stack.enter_context(patch_attributes(layer, forward=forward, cast_weight=None, cast_bias=None))
        yield


def _run_decoder_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `layer`. The compiler caches graphs by code object, so the update's graphs stay separate from these."""
    return call_eager_layer(layer, *args, **kwargs)


@cache
def _get_compiled_layer_function() -> Callable[..., Any]:
    options = INDUCTOR_OPTIONS | get_compiler_options() | {"emulate_precision_casts": True}  # round as eager mode does
    return compile_with_limit(_run_decoder_layer, _RECOMPILE_LIMIT, dynamic=False, options=options)


def _run_compiled_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for tensor in iterate_tensors([args, kwargs]):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)  # the slot count
    return _get_compiled_layer_function()(layer, args, kwargs)


@contextmanager
def compile_decoder_layers(model: nn.Module) -> Iterator[None]:
    """Run the decoder layers of `model` through one shared compiled function."""
    with ExitStack() as stack:
        for layer in find_decoder_layers(model):
            attributes = get_traceable_attributes(layer) | {layer: {"forward": partial(_run_compiled_layer, layer)}}
            for module, values in attributes.items():
                stack.enter_context(patch_attributes(module, **values))
        yield


def _multiply_padded_groups(input: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    """Multiply the rows of `input` up to each of `group_ends` by that expert's `weight`, on the device alone."""
    rows = torch.arange(len(input), device=input.device)
    experts = torch.searchsorted(group_ends, rows, right=True)
    group_rows = rows - nn.functional.pad(group_ends, (1, 0))[experts]
    groups = weight.new_zeros(len(weight), _max_group_size.get(), input.size(1))
    groups[experts, group_rows] = input.to(weight.dtype)
    with torch.autocast(input.device.type, enabled=False):  # autocast does not cast `grouped_mm` either
        return torch.bmm(groups, weight)[experts, group_rows]


# As an operator, it hides the group size from the compiler, which would specialize on it.
_operator = torch.library.custom_op("trl_entropy::multiply_padded_groups", _multiply_padded_groups, mutates_args=())
_operator.register_fake(lambda input, weight, group_ends: weight.new_empty(input.size(0), weight.size(2)))


def _multiply_groups(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Replace transformers' `_grouped_mm`. PyTorch has a kernel for one case, and loops on the host in the others."""
    if weight.is_cuda and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10):
        return nn.functional.grouped_mm(input.to(weight.dtype), weight, offs=offs)
    return (_operator if torch.compiler.is_compiling() else _multiply_padded_groups)(input, weight, offs)


def _choose_grouped_mm(*_: Any) -> str:
    """Replace transformers' choice, which in a capture is to copy an expert's weights for each token."""
    return "grouped_mm"


@contextmanager
def pad_expert_groups(slot_count: int) -> Iterator[None]:
    """Give each expert of a mixture a fixed `slot_count` rows, which bounds the tokens routed to it in one step."""
    token = _max_group_size.set(slot_count)
    try:
        with patch_attributes(moe, _grouped_mm=_multiply_groups, get_best_experts_implementation=_choose_grouped_mm):
            yield
    finally:
        _max_group_size.reset(token)
