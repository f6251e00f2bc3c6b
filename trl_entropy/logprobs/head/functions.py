"""Log-probabilities and exact entropy, from logits or directly from hidden states."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..data import to_device
from .projections import GivenLogits, LinearLogits, TileCache
from .tiles import GradientCoefficients, LogitTransform, OnlineSoftmaxState, accumulate_tile, compute_logit_gradient


@dataclass(frozen=True)
class VocabularyShard:
    """A tensor-parallel shard that begins at id `start` of a vocabulary of `size` ids, split over `group`."""

    start: int
    size: int
    group: dist.ProcessGroup

    def all_reduce(
        self, state: OnlineSoftmaxState, selected: Tensor, transform: LogitTransform
    ) -> tuple[OnlineSoftmaxState, Tensor]:
        local = torch.cat([torch.stack(state), selected.T])
        shards = [torch.empty_like(local) for _ in range(self.group.size())]
        dist.all_gather(shards, local, group=self.group)
        state = OnlineSoftmaxState(*shards[0][:4])
        for shard in shards[1:]:
            state = state.merge(OnlineSoftmaxState(*shard[:4]), transform)
        return state, torch.stack(shards)[:, 4:].amax(0).T


class _TiledSoftmax(torch.autograd.Function):
    """Computes entropy and the log-probs of `(tokens, k)` ids, padded with -1, over the tiles of a projection."""

    @staticmethod
    def forward(
        ctx: Any,
        project: Callable[..., GivenLogits | LinearLogits],
        ids: Tensor,
        transform: LogitTransform,
        with_entropy: bool,
        shard: VocabularyShard | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        source = project(*(None if tensor is None else tensor.detach() for tensor in inputs))
        accumulate = accumulate_tile.select_implementation(len(ids) * source.vocab_size, ids.device)
        ids = ids - shard.start if shard else ids
        # The first chunk is empty, so that an input without tokens needs no special case.
        states = [
            (
                OnlineSoftmaxState.create_empty(len(part), ids.device),
                torch.full_like(part, -math.inf, dtype=torch.float32),
            )
            for part in (ids[:0], *(ids[rows] for rows in source.chunks))
        ]
        with torch.autocast(ids.device.type, enabled=False):
            for index, start, logits in source.iterate_tiles():
                local_ids = ids[source.chunks[index]] - start
                states[index + 1] = accumulate(*states[index + 1], logits, local_ids, transform, with_entropy)
        state = OnlineSoftmaxState(*(torch.cat(parts) for parts in zip(*(x[0] for x in states), strict=True)))
        selected = torch.cat([x[1] for x in states])
        if shard:
            state, selected = shard.all_reduce(state, selected, transform)
        log_z, entropy = state.compute_log_z_and_entropy()
        bounded = selected if transform.tanh_scale is None else transform.bound_logits(selected)
        logps = (bounded - state.max_logit[:, None]) * transform.gain - log_z[:, None]

        ctx.set_materialize_grads(False)  # entropy that is only logged then costs nothing in backward
        ctx.save_for_backward(ids, state.max_logit, log_z, entropy, logps, *inputs)
        ctx.project, ctx.transform, ctx.shard = project, transform, shard
        return logps, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logps: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        ids, max_logit, log_z, entropy, logps, *inputs = ctx.saved_tensors
        source = ctx.project(*(None if tensor is None else tensor.detach() for tensor in inputs))
        d_selected = torch.zeros_like(logps) if d_logps is None else d_logps
        coefficients = GradientCoefficients.from_outputs(max_logit, log_z, entropy, logps, d_selected, d_entropy)
        chunks = [(ids[rows], d_selected[rows].clone(), coefficients.select_rows(rows)) for rows in source.chunks]
        tile_gradient = compute_logit_gradient.select_implementation(len(ids) * source.vocab_size, ids.device)

        def get_tile_gradient(index: int, start: int, logits: Tensor) -> Tensor:
            chunk_ids, *rest = chunks[index]
            return tile_gradient(logits, chunk_ids - start, *rest, ctx.transform)

        with torch.autocast(ids.device.type, enabled=False):
            gradients = source.backward(get_tile_gradient, ids[:, 0], ctx.needs_input_grad[5:])
        if ctx.shard and gradients[0] is not None:
            dist.all_reduce(gradients[0], group=ctx.shard.group)
        return (None,) * 5 + gradients


def _compute_logprobs(
    project: Callable[..., GivenLogits | LinearLogits],
    inputs: tuple[Any, ...],
    vocab_size: int,
    targets: Tensor,
    mask: Tensor | None,
    support: Tensor | None,
    transform: LogitTransform,
    with_entropy: bool,
    shard: VocabularyShard | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute log-probs and entropy for the unmasked `targets`. `inputs[0]` has one row per target."""
    shape = inputs[0].shape[:-1]
    for name, tensor in (("targets", targets), ("mask", mask)):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}; give it one entry per token, {tuple(shape)}.")
    if targets.is_floating_point():
        raise ValueError(f"`targets` has dtype {targets.dtype}; give integer token ids.")
    rows = inputs[0].reshape(-1, inputs[0].size(-1))
    ids = targets.reshape(-1, 1).long()
    is_outside = (ids < 0) | (ids >= vocab_size)
    if (is_outside if mask is None else is_outside & mask.reshape(-1, 1).bool().to(ids.device)).any():
        raise ValueError(f"`targets` has ids outside [0, {vocab_size}). Leave such tokens out with `mask`.")
    if ids.is_cpu:  # so the check above needed no host synchronization
        ids = to_device(ids.numpy(), rows.device)
    if support is not None:
        others = support.reshape(len(ids), support.size(-1))
        ids = torch.cat([ids, others.masked_fill(others == ids, -1)], dim=1)
    if mask is not None:
        unmasked = mask.reshape(-1).nonzero()[:, 0]
        rows, ids = rows.index_select(0, unmasked), ids[unmasked]
    # The trainer keeps its targets on the host to avoid synchronization, and its support comes from the sampler.
    if support is not None and support.device == targets.device and (ids >= vocab_size).any():
        raise ValueError(f"`support` has ids outside [0, {vocab_size}). Pad it with -1.")

    logps, entropy = _TiledSoftmax.apply(project, ids, transform, with_entropy, shard, rows, *inputs[1:])
    if support is None:
        logps = logps[:, 0]
    else:
        # -log1p(sum of p_other / p_target); the floor keeps the gradient finite if the support is the target alone.
        odds = (logps[:, 1:] - logps[:, :1]).masked_fill(ids[:, 1:] < 0, -math.inf).clamp(min=-1e4)
        logps = torch.nn.functional.logsigmoid(-odds.logsumexp(1))
    if mask is not None:
        logps, entropy = (x.new_zeros(shape.numel()).index_copy(0, unmasked, x) for x in (logps, entropy))
    return logps.view(shape), entropy.view(shape)


def _build_transform(
    temperature: float, logit_scale: float, softcap: float | None, device: torch.device
) -> LogitTransform:
    for name, value in (("temperature", temperature), ("logit_scale", logit_scale), ("softcap", softcap)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"`{name}` is {value}; it must be positive and finite.")
    return LogitTransform.from_options(temperature, logit_scale, softcap, device)


def logprobs_and_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    support: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the log-probability of each target, and the entropy in nats, under `softmax(logits / temperature)`.

    Args:
        logits: `(..., vocabulary)`, in any floating dtype. `-inf` excludes a token.
        targets: `(...)` token ids. On the CPU they are checked without host synchronization.
        mask: `(...)`. Where it is 0 both results are 0, and the target may be anything.
        temperature: the sampling temperature.
        support: `(..., k)` ids that the sampler could have drawn, padded with -1. The log-probability is normalized
            over these and the target. Entropy stays that of the whole vocabulary.

    Returns:
        `(logps, entropy)`, float32, shaped like `targets`, both differentiable.
    """
    transform = _build_transform(temperature, 1.0, None, logits.device)
    return _compute_logprobs(GivenLogits, (logits,), logits.size(-1), targets, mask, support, transform, True)


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    support: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    with_entropy: bool = True,
    keep_bytes: int = 0,
    shard: VocabularyShard | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `logprobs_and_entropy` of `hidden @ weight.T + bias`, by default without materializing the logits.

    Only unmasked tokens are projected. Matmuls use the autocast dtype if autocast is on, and otherwise the wider of
    the two inputs' dtypes.

    Args:
        hidden: `(..., width)`.
        weight: `(vocabulary, width)`.
        bias: `(vocabulary,)`.
        logit_scale: multiplies the logits, before the soft cap.
        softcap: bounds the logits to `softcap * tanh(logits / softcap)`, before the temperature.
        with_entropy: if false, entropy is skipped and returned as NaN.
        keep_bytes: save up to this many bytes of logits, which backward then does not recompute.
        shard: which part of the vocabulary `weight` and `bias` hold, under tensor parallelism.

    Returns:
        `(logps, entropy)`, float32, shaped like `targets`. The remaining arguments are as in `logprobs_and_entropy`.
    """
    if weight.dim() != 2 or weight.size(1) != hidden.size(-1):
        raise ValueError(f"`weight` has shape {tuple(weight.shape)}; give (vocabulary, {hidden.size(-1)}).")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"`bias` has shape {tuple(bias.shape)}; give ({len(weight)},).")
    device = hidden.device
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    logps, entropy = _compute_logprobs(
        partial(LinearLogits, dtype=dtype, cache=TileCache(keep_bytes)),
        (hidden, weight, bias),
        shard.size if shard else len(weight),
        targets,
        mask,
        support,
        _build_transform(temperature, logit_scale, softcap, device),
        with_entropy,
        shard,
    )
    return logps, entropy if with_entropy else torch.full_like(logps, math.nan)
