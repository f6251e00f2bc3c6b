"""The interface of a token selection rule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .candidates import Candidates

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig

# Completions with a common prefix have equal log-probs and entropy there, up to rounding that varies by micro-batch.
TIE_TOLERANCE = 1e-5


class Rule(ABC):
    """Selects among a step's tokens on the host, and then modifies the loss of those tokens in each micro-batch."""

    name: str  # the number of selected tokens is logged as `{name}/tokens`
    in_evaluation = False
    reaches_flat_groups = False  # whether the rule can give zero-variance groups a gradient

    def __init__(self, args: "EntropyGRPOConfig") -> None:
        self.args = args

    @abstractmethod
    def is_on(self) -> bool:
        """Return whether `self.args` enables the rule."""

    @abstractmethod
    def choose(self, tokens: Candidates) -> np.ndarray:
        """Select tokens, once per step.

        Args:
            tokens: This rank's loss tokens. It may have none, but at least one rank has some.

        Returns:
            A boolean mask of shape (tokens,).
        """

    def advantages(self, advantages: Tensor, chosen: Tensor) -> Tensor:
        """Modify a micro-batch's advantages.

        Args:
            advantages: Shape (sequences, 1) or (sequences, length).
            chosen: The selection mask, of shape (sequences, length).

        Returns:
            The advantages for TRL's loss, in either shape.
        """
        return advantages

    def penalty(self, logps: Tensor, batch: Mapping[str, Any], chosen: Tensor, step: int) -> Tensor | None:
        """Compute a per-token term, whose mean over the step's loss tokens is added to the loss.

        Args:
            logps: The policy's log-probs, of shape (sequences, length).
            batch: TRL's padded micro-batch.
            chosen: The selection mask, of shape (sequences, length).
            step: The number of optimizer steps taken.

        Returns:
            Shape (sequences, length), with `chosen` applied, or None for no term.
        """
        return None
