"""DeepSpeed ZeRO-3 replaces each parameter's data with an empty tensor. Remove once `numel` reports the full size."""

from torch import Tensor


def get_unpartitioned_numel(weight: Tensor) -> int:
    """Return the number of elements of `weight` before ZeRO-3 partitioning."""
    return getattr(weight, "ds_numel", weight.numel())
