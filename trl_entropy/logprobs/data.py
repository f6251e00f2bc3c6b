"""The inputs and outputs of the log-prob computation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class TokenSequence(NamedTuple):
    """A prompt and its completion, on the host and without padding."""

    prompt: np.ndarray  # (prompt length,) token ids
    completion: np.ndarray  # (completion length,) token ids
    target_indices: np.ndarray  # ascending indices into `completion` of the target tokens, which get a log-prob


class LogProbOutput(NamedTuple):
    """The float32 results for the target tokens of all sequences, concatenated."""

    logps: Tensor  # (tokens,)
    entropy: Tensor  # (tokens,)
    aux_loss: Tensor | None  # (), a mixture of experts' load-balancing loss


@dataclass(frozen=True)
class LogProbOptions:
    """The trainer's options that affect the log-prob computation."""

    pad_id: int
    temperature: float = 1.0
    float32_head: bool = False
    pad_to_multiple_of: int | None = None
    pack: bool = True
    activation_memory_gb: float | None = None
    compile_layers: bool = False


class LogitRule(NamedTuple):
    """How a model transforms its output layer's result: truncate to `vocab_size`, scale, then soft-cap."""

    vocab_size: int
    scale: float
    softcap: float | None


class ForwardPath(NamedTuple):
    """The optimizations that passed a model's parity check."""

    supports_packing: bool = False
    supports_padding: bool = True  # if false, each sequence needs its own forward
    logit_rule: LogitRule | None = None  # None means that the model computes full logits


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`, through pinned memory for CUDA, which avoids host synchronization."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
