"""The transformers attention implementation for a packed sequence, and the switch to it for one forward."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from .cuda_kernels import VarlenFlashAttention, VarlenMetadata
from .kernels import Kernel, select_sdpa_kernel
from .model_flash import ModelFlashAttention
from .operator import call_packed_attention, register_segments
from .segments import Segment

IMPLEMENTATION = "trl_entropy_packed"
PACK_KEY = "trl_entropy_pack"
# Arguments with which a model asks for more than scaled dot-product attention.
UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias", "alibi", "indices", "head_mask")


class Pack:
    """The state of one packed forward. It is a forward argument, so activation checkpointing replays it."""

    def __init__(self, segments: list[Segment], model_implementation: str | None) -> None:
        self.segments = segments
        self.handle = register_segments(segments)
        self.model_implementation = model_implementation or ""
        self.kernels: dict[tuple[Any, ...], Kernel] = {}  # shared by the layers of equal window, dtype and head_dim
        self.in_compiled_layer = False
        self.was_used = False
        self.error: str | None = None  # raised after the forward: an exception inside it corrupts a sharded model
        self.saved_implementations: list[str] = []


class MaskSpec(NamedTuple):
    """Replaces a layer's attention mask. It `is_plain` if it is causal, with or without a sliding `window`."""

    window: int | None
    is_plain: bool


def describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskSpec:
    """Read the window from `mask_function`, because a short parity check cannot reach the edge of a long window."""
    if use_vmap:  # the model added a mask function of its own
        return MaskSpec(local_size, False)
    if local_size is None:
        return MaskSpec(None, True)
    # The query at `local_size` attends to key 1 under a sliding window, but not under chunked attention.
    zero, query, keys = torch.tensor(0), torch.tensor(local_size), torch.tensor([0, 1, local_size, local_size + 1])
    try:
        return MaskSpec(local_size, mask_function(zero, zero, query, keys).tolist() == [False, True, True, False])
    except (IndexError, RuntimeError):  # the mask function indexes per-token data
        return MaskSpec(local_size, False)


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    query, key, value = (x.to(dtype) for x in (query, key, value))
    if kwargs[PACK_KEY].in_compiled_layer:
        if dropout:
            raise ValueError("compiled attention does not support attention dropout")
        return call_packed_attention(kwargs[PACK_KEY].handle, attention_mask.window, query, key, value, scaling), None
    return _compute_eager_attention(module, query, key, value, attention_mask, dropout, scaling, kwargs), None


@torch.compiler.disable
def _compute_eager_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float,
    scale: float | None,
    kwargs: dict[str, Any],
) -> Tensor:
    pack: Pack = kwargs[PACK_KEY]
    pack.was_used = True
    if not (isinstance(mask, MaskSpec) and mask.is_plain):
        pack.error = "its attention mask is neither causal nor a sliding window"
    if not has_switch_hooks(module):
        pack.error = "its attention implementation cannot be switched again in backward"
    if unsupported := [name for name in UNSUPPORTED_ARGUMENTS if kwargs.get(name) is not None]:
        pack.error = f"its attention takes `{unsupported[0]}`"
    window = getattr(mask, "window", None)
    # transformers applies the same test, which also matches Hub kernels such as `kernels-community/flash-attn3`.
    uses_model_flash = "flash" in pack.model_implementation
    if not (uses_model_flash or dropout) and VarlenFlashAttention.is_supported(key, value):
        return call_packed_attention(pack.handle, window, query, key, value, scale)
    signature = (window, key.device, key.dtype, dropout, key.size(-1), value.size(-1))
    if signature not in pack.kernels and uses_model_flash:
        metadata = VarlenMetadata.from_segments(pack.segments, key.device)
        pack.kernels[signature] = ModelFlashAttention(metadata, window, dropout, module, pack.model_implementation)
    elif signature not in pack.kernels:
        pack.kernels[signature] = select_sdpa_kernel(pack.segments, window, dropout, key)
    return pack.kernels[signature](query, key, value, scale)


AttentionInterface.register(IMPLEMENTATION, _compute_attention)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


def _switch_to_packed(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if PACK_KEY in kwargs:
        kwargs[PACK_KEY].saved_implementations.append(module.config._attn_implementation_internal)
        module.config._attn_implementation_internal = IMPLEMENTATION


def _switch_from_packed(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if PACK_KEY in kwargs:
        module.config._attn_implementation_internal = kwargs[PACK_KEY].saved_implementations.pop()


SWITCH_HOOKS = (_switch_to_packed, _switch_from_packed)


def has_switch_hooks(module: nn.Module) -> bool:
    return "_has_switch_hooks" in vars(module)


def _may_be_attention(module: nn.Module) -> bool:
    """Return whether `module` has a config and accepts `**kwargs`, as attention modules of any name do."""
    is_layer = isinstance(vars(module).get("config"), PreTrainedConfig) and not isinstance(module, PreTrainedModel)
    return is_layer and any(x.kind is x.VAR_KEYWORD for x in inspect.signature(module.forward).parameters.values())


def register_switch_hooks(model: nn.Module) -> None:
    """Make each attention module use packed attention in calls that carry a `Pack`, such as its recomputation."""
    for module in model.modules():
        if _may_be_attention(module) and not has_switch_hooks(module):
            module.register_forward_pre_hook(_switch_to_packed, with_kwargs=True)
            module.register_forward_hook(_switch_from_packed, with_kwargs=True, always_call=True)
            vars(module)["_has_switch_hooks"] = True


@contextmanager
def restore_attention_implementation(model: Any) -> Iterator[Any]:
    """Yield the text config and restore its attention implementation, which the hooks do not after a Ctrl-C."""
    config = model.config.get_text_config()
    implementation = config._attn_implementation_internal
    try:
        yield config
    finally:
        if config._attn_implementation_internal == IMPLEMENTATION:
            config._attn_implementation_internal = implementation


@contextmanager
def use_packed_attention(model: Any, segments: list[Segment]) -> Iterator[dict[str, Pack]]:
    """Yield the keyword argument for one packed forward. Raise `ValueError` after it if packing is unsupported."""
    with restore_attention_implementation(model) as config:
        pack = Pack(segments, config._attn_implementation)
        config._attn_implementation_internal = IMPLEMENTATION
        yield {PACK_KEY: pack}
    if pack.error or not pack.was_used:
        raise ValueError(pack.error or "it does not use transformers' attention interface")
