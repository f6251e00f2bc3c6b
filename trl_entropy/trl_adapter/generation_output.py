"""Conversion of the intermediate results of TRL's sampling to a `GenerationBatch`."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl import GRPOTrainer

from ..data.generation import GenerationBatch
from ..data.rollout import Rollout
from .sampler import get_sampler_temperature
from .stop_strings import find_truncated_completions


def _convert_to_array(values: Any, dtype: type) -> np.ndarray:
    """Convert one sequence, which a `rollout_func` may return as a list, an array or a tensor on any device."""
    return np.array(torch.as_tensor(values).tolist() if len(values) and torch.is_tensor(values[0]) else values, dtype)


def read_generation_batch(
    trainer: GRPOTrainer, examples: list[dict[str, Any]], output: tuple[Any, ...], rewards: Tensor, images: Any
) -> GenerationBatch:
    """Build the record of the generation batch that `trainer` has just sampled.

    Args:
        trainer: The trainer, whose log ends with the completions of this batch.
        examples: The dataset row of each sequence of this process.
        output: The result of `_generate`, which starts with the prompt ids, the completion ids and the tool masks.
        rewards: The `(sequences of all processes, functions)` result of `_calculate_rewards`.
        images: The images of each sequence, or None.
    """
    prompts, completions, tool_masks, *_ = output
    temperature = get_sampler_temperature(trainer)
    rollouts = []
    for i, completion in enumerate(_convert_to_array(ids, np.int64) for ids in completions):
        weights = None if tool_masks is None else _convert_to_array(tool_masks[i], np.float32)[: len(completion)]
        positions = np.arange(len(completion)) if weights is None else weights.nonzero()[0]
        rollout = Rollout(_convert_to_array(prompts[i], np.int64), completion, positions, weights)
        per_sequence = {"images": images[i]} if images and len(images) == len(completions) else {}
        rollouts.append(rollout._replace(per_sequence=per_sequence, sampler_temperature=temperature))
    rewards_by_process = rewards.detach().float().cpu().numpy().reshape(-1, len(rollouts), rewards.size(1))
    logged_completions = islice(reversed(trainer._logs["completion"]), len(rewards))
    return GenerationBatch(
        training=trainer.model.training,
        group_size=trainer.num_generations if trainer.model.training else trainer.num_generations_eval,
        rewards=np.concatenate(rewards_by_process[:: trainer._tp_size]),
        reward_names=list(trainer.reward_func_names),
        reward_weights=np.array(trainer.reward_weights.tolist()),
        masks_truncated=trainer.mask_truncated_completions,
        has_secret=any("<REDACTED>" in str(text) for text in logged_completions),
        examples=examples,
        rollouts=rollouts,
        is_truncated=find_truncated_completions(trainer, rollouts),
    )
