"""Packed attention as a custom operator, which `torch.compile` calls without tracing into it.

The graph therefore depends on the token count alone, not on the segments or on the kernel that is selected for them.
"""

import itertools
import logging
import weakref
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .cuda_kernels import CuDNNAttention, VarlenFlashAttention, is_cudnn_faster
from .kernels import select_sdpa_kernel
from .segments import Segment

logger = logging.getLogger(__name__)


class RecomputedAttention:
    """Adapts a kernel that relies on autograd to an explicit backward, which repeats the forward."""

    def __init__(self, segments: list[Segment], window: int | None, key: Tensor) -> None:
        self.kernel = select_sdpa_kernel(segments, window, 0.0, key)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        output = self.kernel(query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None], scale)
        return output[0], query.new_zeros(query.size(1), len(query), dtype=torch.float32)

    def backward(
        self, d_output: Tensor, inputs: list[Tensor], output: Tensor, logsumexp: Tensor, scale: float | None
    ) -> list[Tensor]:
        # The dispatcher excludes autograd inside a custom operator.
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
        # An enclosing activation checkpoint must not see the tensors that are saved here.
        with autograd, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            query, key, value = (x.detach().requires_grad_() for x in inputs)
            return list(torch.autograd.grad(self.forward(query, key, value, scale)[0], (query, key, value), d_output))


ExplicitKernel = CuDNNAttention | VarlenFlashAttention | RecomputedAttention
FusedKernelClass = type[CuDNNAttention] | type[VarlenFlashAttention]

_PACKS: dict[int, tuple[list[Segment], dict[tuple[Any, ...], ExplicitKernel]]] = {}
_PACK_IDS = itertools.count()


def register_segments(segments: list[Segment]) -> Tensor:
    """Return a CPU tensor that identifies `segments` to the operator, until its storage is freed after backward."""
    pack_id = next(_PACK_IDS)
    handle = torch.tensor([pack_id], device="cpu")
    _PACKS[pack_id] = segments, {}
    weakref.finalize(handle.untyped_storage(), _PACKS.pop, pack_id)
    return handle


def _run_kernel(kernel: ExplicitKernel, d_output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    output, logsumexp = kernel.forward(inputs[0], inputs[1], inputs[2], None)
    return [output, *kernel.backward(d_output, inputs, output, logsumexp, None)]


@cache
def _passes_parity_check(
    kernel_class: FusedKernelClass,
    device: torch.device,
    dtype: torch.dtype,
    head_count: int,
    key_shape: tuple[int, ...],
) -> bool:
    """Return whether the output and gradients of a CUDA kernel match float32 attention on a pack with a prefix."""
    prefix = np.arange(100)
    segments = [Segment(range(300), prefix[:0]), Segment(range(300, 410), prefix)]
    generator = torch.Generator(device).manual_seed(0)
    d_output, *inputs = (
        torch.randn(410, heads, key_shape[1], generator=generator, device=device, dtype=dtype)
        for heads in (head_count, head_count, key_shape[0], key_shape[0])
    )
    reference = RecomputedAttention(segments, None, inputs[1].float())
    expected = _run_kernel(reference, d_output.float(), [x.float() for x in inputs])
    try:
        actual = _run_kernel(kernel_class(segments, None, device), d_output, inputs)
        error = torch.stack([(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]).max().item()
        if not error < 0.05:
            raise RuntimeError(f"relative error of {error:.2g}")
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        logger.warning(
            "`%s` falls back to a slower kernel (%s). This only affects speed.", kernel_class.__name__, failure
        )
        return False
    return True


def _select_kernel(
    segments: list[Segment], window: int | None, query: Tensor, key: Tensor, value: Tensor
) -> ExplicitKernel:
    if VarlenFlashAttention.is_supported(key, value):
        candidates: list[FusedKernelClass] = [CuDNNAttention] if is_cudnn_faster(segments, window, key) else []
        for kernel_class in (*candidates, VarlenFlashAttention):
            if _passes_parity_check(kernel_class, key.device, key.dtype, query.size(1), key.shape[1:]):  # type: ignore[arg-type]
                return kernel_class(segments, window, key.device)
    return RecomputedAttention(segments, window, key)


def _get_kernel(handle: Tensor, window: int | None, *inputs: Tensor) -> ExplicitKernel:
    segments, kernels = _PACKS[int(handle)]
    signature = (window, inputs[0].device, inputs[0].dtype, *(x.shape for x in inputs))
    if signature not in kernels:
        kernels[signature] = _select_kernel(segments, window, *inputs)
    return kernels[signature]


@torch.library.custom_op("trl_entropy::packed_attention", mutates_args=())
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, handle: Tensor, window: int | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Attend over the segments that `handle` identifies.

    Args:
        query, key, value: `(tokens, heads, head_dim)`, contiguous and of one dtype.
        handle: from `register_segments`.
        window: how many keys a query attends to, itself included, or None for all.
        scale: multiplies the attention scores. None means `head_dim ** -0.5`.

    Returns:
        The output, `(tokens, heads, value head_dim)`, and the `(heads, tokens)` log-sum-exp that backward needs.
    """
    with torch.autocast(query.device.type, enabled=False):
        output, logsumexp = _get_kernel(handle, window, query, key, value).forward(query, key, value, scale)
    return output.contiguous(), logsumexp.contiguous()


@torch.library.custom_op("trl_entropy::packed_attention_backward", mutates_args=())
def _packed_attention_backward(
    d_output: Tensor,
    inputs: list[Tensor],
    output: Tensor,
    logsumexp: Tensor,
    handle: Tensor,
    window: int | None,
    scale: float | None,
) -> list[Tensor]:
    with torch.autocast(output.device.type, enabled=False):
        gradients = _get_kernel(handle, window, *inputs).backward(d_output, inputs, output, logsumexp, scale)
    return [gradient.contiguous() for gradient in gradients]


@packed_attention.register_fake
def _allocate_outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    token_count, head_count = query.shape[:2]
    logsumexp = query.new_empty(head_count, token_count, dtype=torch.float32)
    return query.new_empty(token_count, head_count, value.size(-1)), logsumexp


@_packed_attention_backward.register_fake
def _allocate_gradients(d_output: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, handle, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, handle)
    ctx.mark_non_differentiable(output[1])


def _compute_gradients(ctx: Any, d_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, output, logsumexp, handle = ctx.saved_tensors
    args = (d_output.contiguous(), inputs, output, logsumexp, handle, ctx.window, ctx.scale)
    return *_packed_attention_backward(*args), None, None, None


packed_attention.register_autograd(_compute_gradients, setup_context=_save_for_backward)


def call_packed_attention(
    handle: Tensor, window: int | None, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """Call the operator on `(1, heads, tokens, head_dim)` tensors, and return `(1, tokens, heads, head_dim)`."""
    query, key, value = (x.squeeze(0).transpose(0, 1).contiguous() for x in (query, key, value))
    return packed_attention(query, key, value, handle, window, scale)[0][None]
