"""Selecting the fastest decoder that passes the parity check on a model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from . import checks
from .decoder import DynamicDecoder
from .errors import UnsupportedError, describe_error
from .parity import ParityCheck
from .policy import DecodingPolicy
from .static_decoder import StaticDecoder

logger = logging.getLogger(__name__)


class DecodingPath(IntEnum):
    """The ways to decode. Each includes the savings of the lower ones."""

    UPSTREAM = 0
    DYNAMIC = 1
    STATIC = 2
    CAPTURED = 3  # equal to STATIC under a policy without a recorder
    COMPILED = 4


# By the path that a model cannot take.
_FALLBACK_MESSAGES = {
    DecodingPath.DYNAMIC: "Sampling runs every sequence to the end, as upstream TRL does, because %s.",
    DecodingPath.STATIC: "Sampling runs this model on transformers' cache, without a CUDA graph, because %s.",
    DecodingPath.CAPTURED: "Sampling runs this model without a CUDA graph, because %s.",
    DecodingPath.COMPILED: "Sampling runs this model without compiled layers, because %s.",
}
_MISMATCH_REASONS = {
    DecodingPath.DYNAMIC: "the logits of a sequence depend on the other sequences in the batch",
    DecodingPath.STATIC: "its logits differ on a preallocated cache",
    DecodingPath.CAPTURED: "its logits differ in a replay",
    DecodingPath.COMPILED: "its logits differ with compiled layers",
}


@dataclass
class DecodingPlan:
    """The fastest path that is known to work for one structure of a model."""

    path: DecodingPath = DecodingPath.UPSTREAM
    is_stochastic: bool = False


@dataclass
class _ModelRecord:
    plans: dict[tuple[Any, ...], DecodingPlan] = field(default_factory=dict)
    logged_messages: set[str] = field(default_factory=set)


_records: WeakKeyDictionary[nn.Module, _ModelRecord] = WeakKeyDictionary()


def log_fallback(model: nn.Module, failed_path: DecodingPath, error: Exception) -> None:
    """Log, once per model and on rank 0, that `error` rules out `failed_path`."""
    message = _FALLBACK_MESSAGES[failed_path] % describe_error(error)
    logged_messages = _records.setdefault(model, _ModelRecord()).logged_messages
    if message not in logged_messages and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        logger.warning(message)
    logged_messages.add(message)


def bind_decoder(
    model: nn.Module, path: DecodingPath, policy: DecodingPolicy, on_capture_error: Callable[[Exception], None]
) -> Callable[..., DynamicDecoder]:
    """Return the constructor of the decoder for `path`, which still takes `forward`, `is_stochastic`, `max_length`."""
    if path < DecodingPath.CAPTURED:
        policy = replace(policy, create_recorder=None)
    if path == DecodingPath.DYNAMIC:
        return partial(DynamicDecoder, policy=policy)
    options: dict[str, Any] = {"compile_layers": path == DecodingPath.COMPILED, "on_capture_error": on_capture_error}
    return partial(StaticDecoder, policy=policy, model=model, **options)


def get_decoding_plan(model: Any, policy: DecodingPolicy, compile_layers: bool, device: torch.device) -> DecodingPlan:
    """Return the plan for `model`. A new structure, training mode or precision runs the parity check first."""
    max_path = DecodingPath.COMPILED if compile_layers else DecodingPath.CAPTURED
    try:
        if compile_layers or policy.create_recorder:
            checks.check_no_user_hooks(model)
    except UnsupportedError as error:
        hook_error, max_path = error, DecodingPath.STATIC
    modules = tuple((type(module), module.training, vars(module).get("p")) for module in model.modules())
    precision = (model.dtype, device, torch.is_autocast_enabled(device.type), hasattr(model, "_original_forward"))
    key = (modules, precision, model.config._attn_implementation, policy, max_path)
    plans = _records.setdefault(model, _ModelRecord()).plans
    if key not in plans:
        plans[key] = _create_plan(model, policy, max_path, device)
    if plans[key].path == max_path == DecodingPath.STATIC:
        log_fallback(model, DecodingPath.CAPTURED if policy.create_recorder else DecodingPath.COMPILED, hook_error)
    return plans[key]


def _raise_error(error: Exception) -> None:
    raise error


def _create_plan(model: Any, policy: DecodingPolicy, max_path: DecodingPath, device: torch.device) -> DecodingPlan:
    """Check each path up to `max_path` in turn, and stop at the first that fails."""
    parity_check = ParityCheck(model, device)
    # The check must share its prefill and drop its finished sequences, whatever the thresholds are.
    policy = DecodingPolicy(ragged_cache=policy.ragged_cache, create_recorder=policy.create_recorder)
    plan = DecodingPlan()
    for path in map(DecodingPath, range(DecodingPath.DYNAMIC, max_path + 1)):
        try:
            if path == DecodingPath.DYNAMIC:
                checks.check_batch_can_shrink(model)
                parity_check.run_reference()
            if path == DecodingPath.STATIC:
                checks.check_weights_are_local(model)
            if path != DecodingPath.CAPTURED or policy.create_recorder:
                parity_check.check_decoder(bind_decoder(model, path, policy, _raise_error), _MISMATCH_REASONS[path])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that a decoder does not support may fail in any way
            log_fallback(model, path, error)
            break
        plan = DecodingPlan(path, parity_check.is_stochastic)
    return plan
