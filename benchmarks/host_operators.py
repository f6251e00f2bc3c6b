"""Counting the operators that the host dispatches for each sampled token, outside a replayed step."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig

from trl_entropy.rollouts.fast_sampling import fast_sampling
from trl_entropy.rollouts.fast_sampling.policy import DecodingPolicy


class _OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operator(*args, **kwargs or {})


def count_host_operators(model: Any, policy: DecodingPolicy | None) -> float:
    """Return the mean over 32 tokens under TRL's default sampling options, views included. None is upstream's path."""
    counter, counts = _OperatorCounter(), []

    def read_counter(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts.append(counter.count)
        return scores

    def create_recorder() -> Any:
        recorder = create_plain_recorder()
        record = recorder.record

        def record_without_counting(step: Any) -> Any:
            output, replay = record(step)

            def replay_without_counting() -> torch.Tensor:  # on a CPU, a replay dispatches what a graph would hold
                count = counter.count
                logits = replay()
                counter.count = counter.count if logits.is_cuda else count
                return logits

            return output, replay_without_counting

        recorder.record = record_without_counting
        return recorder

    if policy:
        create_plain_recorder, policy = policy.create_recorder, replace(policy, create_recorder=create_recorder)
    input_ids = torch.full((8, 4), 3, device=model.device)
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    inputs["attention_mask"][0, 0] = 0
    # No sequence can sample the end-of-text id.
    options = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0, "disable_compile": True}
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=35, **options)
    with fast_sampling(model, policy) if policy else nullcontext(), counter:
        model.generate(**inputs, generation_config=config, logits_processor=[read_counter])
    return (counts[-1] - counts[-33]) / 32
