"""Packed attention on the FlashAttention package or Hub kernel that the model was loaded with."""

from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...patching import patch_attributes
from .cuda_kernels import VarlenMetadata


class ModelFlashAttention:
    """Makes one variable-length call through transformers' attention function, which knows each kernel's arguments.

    Any attention module can serve as `module`, because transformers reads only its config.
    """

    def __init__(
        self, metadata: VarlenMetadata, window: int | None, dropout: float, module: Any, implementation: str
    ) -> None:
        self.metadata = metadata
        self.module = module
        self.implementation = implementation
        self.kwargs = {"dropout": dropout, "sliding_window": window, "is_causal": True}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        lengths = self.metadata._asdict()
        key_indices = lengths.pop("key_indices")
        key, value = (x.index_select(2, key_indices) for x in (key, value))
        attend = ALL_ATTENTION_FUNCTIONS[self.implementation]
        with patch_attributes(
            self.module.config, _attn_implementation_internal=self.implementation
        ):  # selects the kernel
            return attend(self.module, query, key, value, None, scaling=scale, **self.kwargs, **lengths)[0]
