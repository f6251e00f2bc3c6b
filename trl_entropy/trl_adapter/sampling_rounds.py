"""Several rounds of TRL's sampling for one generation batch, of which only selected sequences are trained on."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from trl import GRPOTrainer

from ..patching import patch_attributes
from .batch_format import RolloutBatch
from .patches import Patch


class SampledSequence(NamedTuple):
    """One sequence's part of the inputs and results of TRL's sampling."""

    example: dict[str, Any]
    # The entries of the result of `_generate`, without the extra fields, which only reward functions read.
    prompt_ids: Any
    completion_ids: Any
    tool_mask: Any
    completion: Any
    logprobs: Any
    sampling_mask: Any
    images: Any


def split_sequences(
    inputs: list[dict[str, Any]], output: tuple[Any, ...], batch: RolloutBatch
) -> list[SampledSequence]:
    """Split the `inputs` of TRL's sampling, the `output` of its `_generate` and the images of its `batch`."""
    columns = ([None] * len(inputs) if x is None else x for x in (*output[:6], batch.get("images")))
    return [SampledSequence(*values) for values in zip(inputs, *columns, strict=True)]


def skip_logprobs(trainer: GRPOTrainer) -> Patch:
    """Make TRL's sampling omit the old and reference log-probs, which only the selected sequences need."""
    return patch_attributes(trainer, _get_per_token_logps_and_entropies=lambda *_, **__: (None, None, None))


@contextmanager
def substitute_sequences(
    trainer: GRPOTrainer, sequences: Sequence[SampledSequence], rewards: np.ndarray
) -> Iterator[list[dict[str, Any]]]:
    """Make TRL's sampling build its batch from `sequences`, without generating, rewarding or logging them again.

    Args:
        trainer: The trainer to patch.
        sequences: This rank's sequences.
        rewards: Their rewards and those of the other ranks, of shape `(sequences of all ranks, functions)`.

    Yields:
        The inputs to pass to `_generate_and_score_completions`.
    """
    if any(x.tool_mask is not None for x in sequences):  # a `rollout_func` may return a mask only in some rounds
        sequences = [x._replace(tool_mask=[1] * len(x.completion_ids)) if x.tool_mask is None else x for x in sequences]
    examples, *columns = zip(*sequences, strict=True)
    *outputs, images = (None if all(x is None for x in column) else list(column) for column in columns)
    by_process = rewards.reshape(-1, len(sequences), rewards.shape[1]).repeat(trainer._tp_size, axis=0)
    with patch_attributes(
        trainer,
        _generate=lambda _: (*outputs, {}, images),
        _calculate_rewards=lambda *_: torch.from_numpy(np.concatenate(by_process)).to(trainer.accelerator.device),
        _metrics=copy.deepcopy(trainer._metrics),
        _logs=copy.deepcopy(trainer._logs),
        environment_factories=None,
        environments=None,
        tools=[],
    ):
        yield [{"prompt": ""} | example for example in examples]  # an environment may have supplied the prompt
