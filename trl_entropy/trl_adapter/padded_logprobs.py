"""Conversion between `Rollout`s and the arguments of TRL's `_get_per_token_logps_and_entropies`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..data.rollout import SAMPLER_CANDIDATES, Rollout
from ..logprobs import LogProbOutput, to_device
from .batch_format import copy_to_host, get_loss_token_indices, pad_arrays, pad_rollouts

# The result of TRL's method: (sequences, width) log-probs, entropy of that shape, and the load-balancing loss.
type PaddedLogprobs = tuple[Tensor, Tensor | None, Tensor | None]


def call_upstream_method(
    method: Callable[..., PaddedLogprobs], rollouts: list[Rollout], pad_id: int, device: torch.device, aux_loss: bool
) -> LogProbOutput:
    """Pad `rollouts`, call TRL's `method` (already bound to a model), and return the values of the loss tokens."""
    batch = pad_rollouts(rollouts, pad_id, device)
    width = batch["completion_ids"].size(1)
    logps, entropy, load_balancing_loss = method(
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
        torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
        width,
        compute_entropy=True,
        compute_aux_loss=aux_loss,
        images=batch.get("images"),
        sampling_mask=batch.get("sampling_mask"),
    )
    indices = get_loss_token_indices(rollouts, width, device)
    logps, entropy = (cast(Tensor, values).flatten()[indices].float() for values in (logps, entropy))
    return LogProbOutput(logps, entropy, load_balancing_loss)


def unpad_input_ids(
    input_ids: Tensor,
    mask: Tensor,
    width: int,
    images: list[Any] | None,
    sampling_mask: Tensor | None,
    temperature: float,
) -> list[Rollout]:
    """Split `input_ids` into prompts and completions, where the last `width` columns are the completions.

    Returns no rollouts unless each sequence has a prompt that is contiguous with its completion in `mask`.
    """
    # This may be a whole generation batch that is mostly padding, so only the unmasked tokens are copied.
    indices = mask.nonzero()
    tensors = [indices, input_ids[indices[:, 0], indices[:, 1]], *([] if sampling_mask is None else [sampling_mask])]
    coordinates, tokens, *candidates = copy_to_host(tensors)
    rollouts = []
    for i, (start, stop) in enumerate(pairwise(np.searchsorted(coordinates[:, 0], range(len(input_ids) + 1)).tolist())):
        columns = coordinates[start:stop, 1] - (input_ids.size(1) - width)  # negative in the prompt
        if start == stop or columns[0] >= 0 or columns[-1] < -1 or columns[-1] - columns[0] >= len(columns):
            return []
        prompt, completion = np.split(tokens[start:stop].astype(np.int64), [-columns[0]])
        per_token = {SAMPLER_CANDIDATES: candidates[0][i, : len(completion)]} if candidates else {}
        rollout = Rollout(prompt, completion, np.arange(len(completion)), per_token=per_token)
        per_sequence = {"images": images[i]} if images else {}
        rollouts.append(rollout._replace(per_sequence=per_sequence, sampler_temperature=temperature))
    return rollouts


def concatenate_sampler_candidates(rollouts: list[Rollout], device: torch.device) -> Tensor | None:
    """Return the `(loss tokens, k)` ids that vLLM could have sampled, padded with -1, or None without any."""
    arrays = [r.per_token[SAMPLER_CANDIDATES][r.loss_positions] for r in rollouts if SAMPLER_CANDIDATES in r.per_token]
    if not arrays:
        return None
    max_count = max(array.shape[1] for array in arrays)  # replayed rollouts come from batches with another k
    return to_device(np.concatenate([pad_arrays([array.T], -1, max_count)[0].T for array in arrays]), device)
