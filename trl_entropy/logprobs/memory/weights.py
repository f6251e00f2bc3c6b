"""The memory that a forward and backward will still allocate for gradients and gathered weights."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def _find_fsdp2_groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            # torch 2.11 has one parameter group per module, and later releases a list.
            yield from filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def _count_unsharded_bytes(group: Any) -> tuple[int, int]:
    """Return the bytes that an FSDP2 `group` will allocate and hold, and those that it needs only while it runs."""
    held = transient = 0
    for parameter in group.fsdp_params:
        weight, unsharded = parameter.sharded_param, getattr(parameter, "_unsharded_param", None)
        policy = parameter.mp_policy
        weight_bytes = weight.numel() * (policy.param_dtype or weight.dtype).itemsize
        gradient_bytes = weight.numel() * (policy.reduce_dtype or weight.dtype).itemsize * weight.requires_grad
        has_gradient = parameter.unsharded_accumulated_grad is not None or getattr(unsharded, "grad", None) is not None
        # Without gradient synchronization, as during accumulation, the unsharded gradient stays allocated.
        held += gradient_bytes * (not group.reduce_grads and not has_gradient)
        held += weight_bytes * (group.post_forward_mesh_info is None and not group.is_unsharded)
        transient += weight_bytes + gradient_bytes
    return held, transient


def count_pending_bytes(model: nn.Module) -> int:
    """Return the bytes of the gradients that `model` does not have yet, and of FSDP2's unsharded tensors."""
    pending = (weight for weight in model.parameters() if weight.requires_grad and weight.grad is None)
    total = sum((weight._local_tensor if isinstance(weight, DTensor) else weight).nbytes for weight in pending)
    sizes = [_count_unsharded_bytes(group) for group in _find_fsdp2_groups(model)]
    # Communication buffers double the tensors of the group that is running.
    return total + sum(held for held, _ in sizes) + 2 * max((transient for _, transient in sizes), default=0)
