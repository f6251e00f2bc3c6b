"""`fast_sampling`: the wrapper around `model.generate`, and its fallback to slower decoders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from ...compat.zero3 import get_unpartitioned_numel
from ...patching import patch_attributes
from .checks import check_generation_config
from .decoder import DynamicDecoder
from .errors import UnsupportedError
from .installation import install_decoder
from .policy import POLICY_BY_DEVICE, DecodingPolicy
from .random_state import RandomState
from .selection import DecodingPath, DecodingPlan, bind_decoder, get_decoding_plan, log_fallback


@contextmanager
def fast_sampling(model: Any, policy: DecodingPolicy | None = None, compile_layers: bool = False) -> Iterator[None]:
    """Make `model.generate` return the same samples in less time.

    Sharded ranks must call `generate` equally often, as they must without this context.

    Args:
        model: A transformers model, with or without PEFT adapters.
        policy: The size thresholds. By default those for the device of the inputs.
        compile_layers: Whether to fuse the decoder layers of a decoding step with `torch.compile`.
    """
    model = getattr(model, "_orig_mod", model)  # the wrapper of `torch.compile` forwards `generate` to this
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    generate, initial_hooks = model.generate, _list_input_hooks(model)

    def generate_fast(*args: Any, **kwargs: Any) -> Any:
        try:
            if args or "input_ids" not in kwargs:
                raise UnsupportedError("`generate` is not given `input_ids` by name")
            device = kwargs["input_ids"].device  # the weights may be offloaded
            device_policy = policy or POLICY_BY_DEVICE.get(device.type)
            if device_policy is None:
                raise UnsupportedError(f"smaller batches are not known to be faster on {device.type}")
            if sum(map(get_unpartitioned_numel, model.parameters())) < device_policy.min_parameter_count:
                return generate(**kwargs)
            if _list_input_hooks(model) - initial_hooks:
                raise UnsupportedError("an adapter passes its layers arguments for each sequence")
            with _select_device(device):
                plan = get_decoding_plan(model, device_policy, compile_layers, device)
            # The inputs may differ between ranks, so they are checked after the parity check, which all ranks must run.
            tensor_names = {name for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
            if extra_names := tensor_names - {"input_ids", "attention_mask"}:
                raise UnsupportedError(f"`generate` is given more than text ({', '.join(sorted(extra_names))})")
        except UnsupportedError as error:
            log_fallback(model, DecodingPath.DYNAMIC, error)
            return generate(*args, **kwargs)
        with _select_device(device):
            return _generate_with_fallback(model, partial(generate, **kwargs), plan, device_policy, device)

    with patch_attributes(model, generate=generate_fast):
        yield


def _select_device(device: torch.device) -> torch.cuda.device:
    """Make `device` current, because captures and Triton launches use the current device. A CPU needs nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _list_input_hooks(model: nn.Module) -> set[int]:
    return {key for module in model.modules() for key in module._forward_pre_hooks_with_kwargs}


def _generate_with_fallback(
    model: nn.Module, generate: Callable[[], Any], plan: DecodingPlan, policy: DecodingPolicy, device: torch.device
) -> Any:
    """Call `generate` on `plan.path`. If that fails, restart on a lower path from the same random state."""
    path = plan.path

    def fall_back_from(failed_path: DecodingPath, error: Exception) -> None:
        nonlocal path
        log_fallback(model, failed_path, error)
        path = DecodingPath(failed_path - 1)
        if not isinstance(error, torch.OutOfMemoryError):  # the next batch may fit
            plan.path = path

    def create_decoder(forward: Callable[..., Any], config: GenerationConfig) -> DynamicDecoder | None:
        try:
            check_generation_config(config)
        except UnsupportedError as error:
            log_fallback(model, DecodingPath.DYNAMIC, error)
            return None
        create = bind_decoder(model, path, policy, partial(fall_back_from, DecodingPath.CAPTURED))
        return create(forward, is_stochastic=plan.is_stochastic, max_length=config.max_length)

    random_state = RandomState(device)
    while path > DecodingPath.UPSTREAM:
        try:
            with install_decoder(model, create_decoder):
                return generate()
        except (UnsupportedError, torch.OutOfMemoryError) as error:
            failed_path = min(path, DecodingPath.STATIC)
            if failed_path == DecodingPath.DYNAMIC and not isinstance(error, UnsupportedError):
                raise  # upstream's path needs at least as much memory
            fall_back_from(failed_path, error)
            random_state.restore()
    return generate()
