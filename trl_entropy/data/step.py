"""The inputs and the result of an optimizer step."""

from typing import Any, NamedTuple

from ..methods.control import Action, Reading
from .flat_tokens import FlatTokenBatch
from .rollout import Rollout


class MicroBatchSource(NamedTuple):
    """The origin of one of TRL's micro-batches. An *inner epoch* is one pass over one generation batch."""

    inner_epoch: int = 0
    inner_epoch_length: int = 1  # in micro-batches, which may span several optimizer steps
    is_first_use: bool = True
    sampled_examples: list[dict[str, Any]] | None = None  # the dataset rows, if TRL sampled to get this micro-batch


class StepResult(NamedTuple):
    """A finished optimizer step. Tokens and rollouts belong to this rank, and the numbers cover all ranks."""

    tokens: FlatTokenBatch  # of the trained and the displaced rollouts
    replay_candidates: list[Rollout]
    action: Action  # as applied
    policy_loss: float | None  # the loss without the bonus; None if a subclass replaced the loss
    reading: Reading | None  # None without fresh tokens
    metrics: dict[str, float]
