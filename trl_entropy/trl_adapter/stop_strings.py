"""Stop strings: end completions at them, and do not count those completions as truncated.

TRL keeps the padding that follows a stop string, and counts every completion that does not end in an EOS or pad token
as truncated. Continuous batching ignores stop strings.
"""

from functools import lru_cache

import numpy as np
import torch
from transformers import StopStringCriteria
from trl import GRPOTrainer

from ..data.generation import GenerationBatch
from ..data.rollout import Rollout
from .batch_format import RolloutBatch, get_loss_weights
from .sampler import get_stop_strings

_build_criteria = lru_cache(maxsize=1)(StopStringCriteria)  # construction reads the whole vocabulary


def _match_stop_strings(trainer: GRPOTrainer, ids: list[int], token_count: int) -> list[bool]:
    """Return whether a stop string ends in each of the last `token_count` tokens of `ids`, by `generate`'s rule."""
    criteria = _build_criteria(trainer._tokenizer, get_stop_strings(trainer))
    window = criteria.maximum_token_len
    padded_ids = ([trainer._tokenizer.pad_token_id] * window + ids)[-(token_count + window - 1) :]
    return criteria(torch.tensor(padded_ids, device=trainer.accelerator.device).unfold(0, window, 1), None).tolist()


def trim_completion(trainer: GRPOTrainer, prompt: list[int], completion: list[int]) -> list[int]:
    """Remove the tokens after the first stop string in `completion`. vLLM has already removed them."""
    if trainer.use_vllm or not get_stop_strings(trainer):
        return completion
    matches = _match_stop_strings(trainer, prompt + completion, len(completion))
    return completion[: matches.index(True) + 1] if True in matches else completion


def find_truncated_completions(trainer: GRPOTrainer, rollouts: list[Rollout]) -> np.ndarray:
    """Return whether each of `rollouts` ends in neither an EOS token, a pad token nor a sampled stop string."""
    final_token_ids = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}
    is_truncated = np.array([rollout.completion[-1] not in final_token_ids for rollout in rollouts])
    for i, rollout in enumerate(rollouts) if get_stop_strings(trainer) else ():
        if is_truncated[i] and (rollout.weights is None or rollout.weights[-1]):
            ids = np.concatenate([rollout.prompt, rollout.completion]).tolist()
            is_truncated[i] = not any(_match_stop_strings(trainer, ids, 1))
    return is_truncated


def correct_truncation_metrics(trainer: GRPOTrainer, generation: GenerationBatch) -> None:
    """Overwrite the values that TRL has just logged for the truncated and terminated completions of `generation`."""
    metrics = trainer._metrics["train" if generation.training else "eval"]
    local = np.column_stack([[rollout.total_weight for rollout in generation.rollouts], generation.is_truncated])
    lengths, is_truncated = trainer.accelerator.gather(torch.tensor(local).float().to(trainer.accelerator.device)).T
    metrics["completions/clipped_ratio"][-1] = is_truncated.mean().item()
    if len(terminated_lengths := lengths[is_truncated == 0]):
        for statistic in ("mean", "min", "max"):
            metrics[f"completions/{statistic}_terminated_length"][-1] = getattr(terminated_lengths, statistic)().item()


def apply_truncation_mask(trainer: GRPOTrainer, batch: RolloutBatch, is_truncated: np.ndarray) -> None:
    """Apply `mask_truncated_completions` in place to `batch`, which TRL built with that option disabled."""
    if len(batch["completion_mask"]) != len(is_truncated):
        raise RuntimeError(
            "A mixin changes the sequence count in `_generate_and_score_completions`, which stop strings with "
            "`mask_truncated_completions` do not support. List the mixin before `EntropyGRPOTrainer`."
        )
    is_kept = torch.from_numpy(~is_truncated).to(trainer.accelerator.device).unsqueeze(1)
    batch["completion_mask"] = batch["completion_mask"] * is_kept
    if "tool_mask" in batch:
        batch["tool_mask"] = batch["tool_mask"] * is_kept
    batch["num_items_in_batch"] = trainer.accelerator.gather(get_loss_weights(batch).sum()).sum()
