"""Exact entropy, entropy control and a faster update for TRL's GRPO."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .trl_adapter import require_supported_trl

if TYPE_CHECKING:
    from .config import EntropyGRPOConfig
    from .logprobs.head.functions import linear_logprobs_and_entropy, logprobs_and_entropy
    from .trainer import EntropyGRPOTrainer

__all__ = ["EntropyGRPOConfig", "EntropyGRPOTrainer", "linear_logprobs_and_entropy", "logprobs_and_entropy"]

# Imported on first access, so that the report and `--help` do not import torch.
_MODULE_BY_NAME = {
    "EntropyGRPOConfig": ".config",
    "EntropyGRPOTrainer": ".trainer",
    "linear_logprobs_and_entropy": ".logprobs.head.functions",
    "logprobs_and_entropy": ".logprobs.head.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.startswith("EntropyGRPO"):
        require_supported_trl()
    return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)
