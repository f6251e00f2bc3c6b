"""Reading each option where TRL reads it. Users change options during a run, so nothing here is cached."""

import inspect
from typing import Any

from trl import GRPOTrainer
from trl.trainer.utils import get_config_model_id

from ..config import EntropyGRPOConfig
from .sampler import get_sampler_temperature

# TRL copies these options to the trainer under the same names, and reads them there.
TRAINER_OPTIONS = (
    *("beta", "entropy_coef", "epsilon_high", "importance_sampling_level", "loss_type", "max_completion_length"),
    *("multi_objective_aggregation", "neftune_noise_alpha", "num_iterations", "pad_to_multiple_of"),
    *("use_adaptive_entropy", "use_vllm", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"),
    *("vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max"),
)


def bind_trainer_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all constructor arguments by name, with a default config. Keywords that only a mixin takes are kept."""
    signature = inspect.signature(GRPOTrainer)
    trl_kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
    arguments = signature.bind(*args, **trl_kwargs).arguments | kwargs
    if arguments.get("args") is None:
        model = arguments["model"]
        model_id = model if isinstance(model, str) else get_config_model_id(model.config)
        arguments["args"] = EntropyGRPOConfig(f"{model_id.split('/')[-1]}-GRPO")
    return arguments


def resolve_config(trainer: GRPOTrainer) -> EntropyGRPOConfig:
    """Return a validated copy of `trainer.args`, with the current values of the options that TRL reads elsewhere."""
    config = EntropyGRPOConfig.from_args(
        trainer.args,
        epsilon=trainer.epsilon_low,
        temperature=get_sampler_temperature(trainer),
        top_entropy_quantile=min(trainer.top_entropy_quantile, 1.0),
        **{name: getattr(trainer, name) for name in TRAINER_OPTIONS},
    )
    config.validate_entropy_targets(trainer.model.config)
    return config
