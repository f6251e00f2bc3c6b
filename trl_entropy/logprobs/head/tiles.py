"""The online softmax on one tile of logits: a chunk of tokens by a block of the vocabulary.

A row of logits is reduced relative to its maximum, with `shifted = (logit - maximum) / temperature <= 0`. The
maximum's own term, 1, is excluded from the sum `rest`. Entropy is then a sum of non-negative terms, without
cancellation however peaked the distribution is:

    log Z = log1p(rest)        entropy = log Z + sum(-shifted * exp(shifted)) / (1 + rest)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .fusion import LazyCompiledFunction

# These replace -inf, for which `-inf - -inf` and `0 * -inf` would give NaN.
_MIN_LOGIT = -1e30
_MIN_SHIFTED_LOGIT = -1e4


class LogitTransform(NamedTuple):
    """Defines `softmax(gain * tanh(tanh_scale * logits))`, or `softmax(gain * logits)` without a soft cap."""

    gain: Tensor
    tanh_scale: Tensor | None

    @classmethod
    def from_options(
        cls, temperature: float, scale: float, softcap: float | None, device: torch.device
    ) -> "LogitTransform":
        # Tensors, so that a new temperature does not recompile the tile functions.
        def make_scalar(value: float) -> Tensor:
            return torch.full((), value, dtype=torch.float32, device=device)

        if softcap is None:
            return cls(make_scalar(scale / temperature), None)
        return cls(make_scalar(softcap / temperature), make_scalar(scale / softcap))

    def bound_logits(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return logits.clamp(min=_MIN_LOGIT) if self.tanh_scale is None else torch.tanh(logits * self.tanh_scale)

    def shift_logits(self, bounded: Tensor, max_logit: Tensor) -> Tensor:
        return ((bounded - max_logit) * self.gain).clamp(min=_MIN_SHIFTED_LOGIT)


class OnlineSoftmaxState(NamedTuple):
    """Per-token statistics of a part of the vocabulary."""

    max_logit: Tensor  # the largest bounded logit
    max_count: Tensor  # how many entries equal it
    sum_exp: Tensor  # sum of exp(shifted) over the other entries
    entropy_numerator: Tensor  # sum of -shifted * exp(shifted)

    @classmethod
    def create_empty(cls, tokens: int, device: torch.device) -> "OnlineSoftmaxState":
        max_logit = torch.full((tokens,), _MIN_LOGIT, dtype=torch.float32, device=device)
        return cls(max_logit, torch.zeros_like(max_logit), torch.zeros_like(max_logit), torch.zeros_like(max_logit))

    def _rescale(self, max_logit: Tensor, transform: LogitTransform) -> "OnlineSoftmaxState":
        shifted = transform.shift_logits(self.max_logit, max_logit)
        weight, mass, is_max = shifted.exp(), self.max_count + self.sum_exp, shifted == 0
        sum_exp = torch.where(is_max, self.sum_exp, weight * mass)
        return OnlineSoftmaxState(
            max_logit, self.max_count * is_max, sum_exp, weight * (self.entropy_numerator - shifted * mass)
        )

    def merge(self, other: "OnlineSoftmaxState", transform: LogitTransform) -> "OnlineSoftmaxState":
        """Return the state of the union of two disjoint parts: two tiles, or the vocabulary shards of two ranks."""
        max_logit = torch.maximum(self.max_logit, other.max_logit)
        a, b = self._rescale(max_logit, transform), other._rescale(max_logit, transform)
        return OnlineSoftmaxState(
            max_logit, a.max_count + b.max_count, a.sum_exp + b.sum_exp, a.entropy_numerator + b.entropy_numerator
        )

    def compute_log_z_and_entropy(self) -> tuple[Tensor, Tensor]:
        rest = self.sum_exp + (self.max_count - 1)
        log_z = rest.log1p()
        return log_z, log_z + self.entropy_numerator / (1 + rest)


class GradientCoefficients(NamedTuple):
    """Per-token terms of `d loss / d shifted = -exp(shifted) * (constant + linear * shifted)`, except at the target."""

    max_logit: Tensor
    constant: Tensor
    linear: Tensor | None  # None when entropy has no gradient
    at_target: Tensor

    @classmethod
    def from_outputs(
        cls, max_logit: Tensor, log_z: Tensor, entropy: Tensor, logps: Tensor, d_logps: Tensor, d_entropy: Tensor | None
    ) -> "GradientCoefficients":
        """Compute the coefficients. `logps` and `d_logps` have a column for each selected id, the target first."""
        logp, d_others, inverse_z = logps[:, 0], d_logps[:, 1:].sum(1), (-log_z).exp()
        d_all = d_logps[:, 0] + d_others
        at_target = -d_all * logp.expm1() - d_others  # expm1 keeps 1 - p exact for a confident target
        if d_entropy is None:
            return cls(max_logit, d_all * inverse_z, None, at_target)
        at_target = at_target - d_entropy * logp.exp() * (logp.clamp(min=_MIN_SHIFTED_LOGIT) + entropy)
        return cls(max_logit, (d_all + d_entropy * (entropy - log_z)) * inverse_z, d_entropy * inverse_z, at_target)

    def select_rows(self, rows: slice) -> "GradientCoefficients":
        linear = None if self.linear is None else self.linear[rows].clone()
        # Copy, because a compiled function specializes on whether a view starts at 0.
        return GradientCoefficients(
            self.max_logit[rows].clone(), self.constant[rows].clone(), linear, self.at_target[rows].clone()
        )


def clamp_to_tile(ids: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return `ids`, relative to a tile's first column, clamped to its `width`, and a mask of those inside it."""
    columns = ids.clamp(0, width - 1)
    return columns, columns == ids


@LazyCompiledFunction
def accumulate_tile(
    state: OnlineSoftmaxState,
    selected: Tensor,
    logits: Tensor,
    ids: Tensor,
    transform: LogitTransform,
    with_entropy: bool,
) -> tuple[OnlineSoftmaxState, Tensor]:
    """Merge a tile of `logits` into `state`, and write the logits of the `ids` inside it to `selected`."""
    bounded = transform.bound_logits(logits)
    max_logit = bounded.amax(1)
    shifted = transform.shift_logits(bounded, max_logit[:, None])
    mass = shifted.exp()
    max_count = (shifted == 0).float().sum(1)
    sum_exp = torch.where(shifted == 0, 0.0, mass).sum(1)
    entropy_numerator = -(shifted * mass).sum(1) if with_entropy else torch.zeros_like(max_logit)
    columns, is_inside = clamp_to_tile(ids, logits.size(1))
    selected = torch.where(is_inside, logits.gather(1, columns).float(), selected)
    return state.merge(OnlineSoftmaxState(max_logit, max_count, sum_exp, entropy_numerator), transform), selected


@LazyCompiledFunction
def compute_logit_gradient(
    logits: Tensor, ids: Tensor, d_logps: Tensor, coefficients: GradientCoefficients, transform: LogitTransform
) -> Tensor:
    """Return the gradient of the loss with respect to a tile of `logits`, in their dtype."""
    bounded = transform.bound_logits(logits)
    shifted = transform.shift_logits(bounded, coefficients.max_logit[:, None])
    factor = coefficients.constant[:, None]
    if coefficients.linear is not None:
        factor = factor + coefficients.linear[:, None] * shifted
    is_target = torch.arange(logits.size(1), dtype=torch.int32, device=logits.device) == ids[:, :1].int()
    gradient = torch.where(is_target, coefficients.at_target[:, None], -shifted.exp() * factor)
    if ids.size(1) > 1:
        columns, is_inside = clamp_to_tile(ids[:, 1:], logits.size(1))
        gradient = gradient.scatter_add(1, columns, d_logps[:, 1:] * is_inside)
    if transform.tanh_scale is not None:
        gradient = gradient * transform.tanh_scale * (1 - bounded * bounded)
    return (gradient * transform.gain).to(logits.dtype)
