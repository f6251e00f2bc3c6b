"""The options of TRL's three samplers: `generate`, continuous batching and vLLM."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from trl import GRPOTrainer

from ..compat import continuous_batching
from ..logprobs.casts import keep_autocast_cache


def uses_generate(trainer: GRPOTrainer) -> bool:
    """Return whether `trainer` samples with `model.generate`."""
    return not trainer.use_vllm and not trainer.use_transformers_continuous_batching


def get_generation_option(trainer: GRPOTrainer, name: str) -> Any:
    """Return the value of the `GenerationConfig` option `name` that the transformers sampler of `trainer` uses.

    `generate` replaces `None` with the model's default. Continuous batching does not.
    """
    value = getattr(trainer.generation_config, name)
    return getattr(trainer.model.generation_config, name) if value is None and uses_generate(trainer) else value


def get_stop_strings(trainer: GRPOTrainer) -> tuple[str, ...]:
    """Return the strings at which the sampler of `trainer` ends a completion."""
    if hasattr(trainer, "vllm_generation") and trainer.use_vllm:
        strings = trainer.vllm_generation.generation_kwargs.get("stop")
    else:
        strings = get_generation_option(trainer, "stop_strings")
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def get_sampler_temperature(trainer: GRPOTrainer) -> float:
    """Return the temperature of the sampler, which `generation_kwargs` overrides and `trainer.temperature` does not."""
    temperature = None  # greedy decoding has none, so the configured one applies
    if hasattr(trainer, "vllm_generation") and trainer.use_vllm:
        temperature = trainer.vllm_generation.generation_kwargs.get("temperature", trainer.vllm_generation.temperature)
    elif get_generation_option(trainer, "do_sample"):
        temperature = get_generation_option(trainer, "temperature") or 1.0
    return float(np.float32(temperature or trainer.args.temperature or 1))  # batches store it in float32


def cache_or_undo_weight_casts(trainer: GRPOTrainer) -> AbstractContextManager[Any]:
    """Return a context for one sampling turn: it caches autocast's weights, or undoes continuous batching's cast."""
    if uses_generate(trainer) and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return keep_autocast_cache(trainer.accelerator.device)
    if trainer.use_transformers_continuous_batching and not trainer.use_vllm:
        return continuous_batching.preserve_model_state(trainer.model)
    return nullcontext()
