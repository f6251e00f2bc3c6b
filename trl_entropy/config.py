"""`EntropyGRPOConfig`: the options and their validation."""

import math
import warnings
from dataclasses import dataclass, fields
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from transformers import PreTrainedConfig
from transformers.hf_argparser import HfArg
from trl.trainer.grpo_config import GRPOConfig

from .methods import auto_defaults
from .methods.control import CONTROLLERS

# The numeric options, by their inclusive range.
_NUMBER_RANGES: dict[tuple[float, float], tuple[str, ...]] = {
    (-math.inf, math.inf): (
        *("entropy_coef", "entropy_coef_final", "entropy_coef_min", "entropy_coef_max", "entropy_coef_delta"),
        *("entropy_target", "clip_cov_lb", "clip_cov_ub"),
    ),
    (0, math.inf): (
        *("entropy_target_final", "temperature", "kl_cov_coef"),
        *("ssr_capacity_scalar", "ssr_alpha", "activation_memory_gb"),
    ),
    (0, 1): ("entropy_target_ratio", "top_entropy_quantile", "clip_cov_ratio", "kl_cov_ratio"),
    (0, 2): ("difficulty_weighting",),
}
# For `use_adaptive_entropy`, an infinite bound means unbounded, and an infinite target means always enabled.
_MAY_BE_INFINITE = {"entropy_coef_min", "entropy_coef_max", "entropy_target"}
_CHOICES = {
    "entropy_actuator": ("bonus", "advantage"),
    "entropy_schedule": ("linear", "cosine"),
    "compile_layers": ("auto", True, False),
    "replay_buffer_class": (None, "SSRReplayBuffer"),
}


@dataclass
class EntropyGRPOConfig(GRPOConfig):
    """`GRPOConfig` with entropy control. With none of these options set, the gradient is upstream TRL's."""

    entropy_control: str | None = HfArg(
        default=None, help="'auto' keeps exploring the prompts that are not solved yet. 'target' holds mean entropy."
    )
    entropy_target: float | None = HfArg(  # type: ignore[assignment]
        default=None, help="Mean entropy to hold, in nats. Also the floor of `use_adaptive_entropy` (there 0.2)."
    )
    entropy_target_ratio: float | None = HfArg(
        default=None, help="The target as a fraction of the starting entropy. By default 0.5; 'auto' selects its own."
    )
    difficulty_weighting: float | None = HfArg(
        default=None, help="How much more hard prompts count: 0 is GRPO, 1 is MaxRL. By default 0; 0.75 for 'auto'."
    )
    entropy_actuator: str = HfArg(
        default="bonus", help="How `entropy_control` acts: a signed 'bonus', or by reweighting each 'advantage'."
    )
    entropy_coef_final: float | None = HfArg(default=None, help="Move `entropy_coef` to this value by the last step.")
    entropy_target_final: float | None = HfArg(
        default=None, help="Move the target to this value, in nats, by the last step."
    )
    entropy_schedule: str = HfArg(default="linear", help="The schedule of the two final values: 'linear' or 'cosine'.")
    clip_cov_ratio: float = HfArg(
        default=0.0, help="Clip-Cov: fraction of a step's tokens without a policy gradient. 0 is off."
    )
    clip_cov_lb: float = HfArg(default=1.0, help="Clip-Cov samples among tokens above this covariance.")
    clip_cov_ub: float = HfArg(default=5.0, help="Clip-Cov samples among tokens below this covariance.")
    kl_cov_ratio: float = HfArg(
        default=0.0, help="KL-Cov: fraction of a step's tokens, by top covariance, with a KL penalty. 0 is off."
    )
    kl_cov_coef: float = HfArg(default=1.0, help="Weight of the KL-Cov penalty.")
    replay_buffer_class: str | None = HfArg(
        default=None, help="'SSRReplayBuffer' replaces rollouts without an advantage by earlier ones that had one."
    )
    ssr_capacity_scalar: float = HfArg(default=4, help="Replay capacity, in generation batches.")
    ssr_alpha: float = HfArg(default=1.0, help="Rollouts are replayed in proportion to `abs(advantage) ** ssr_alpha`.")
    dynamic_sampling: bool = HfArg(
        default=False, help="Replace zero-variance groups by sampling further prompts, as DAPO does."
    )
    dynamic_sampling_max_retries: int = HfArg(
        default=3, help="The most extra generation batches that `dynamic_sampling` samples for one that is trained on."
    )
    fast_sampling: bool = HfArg(
        default=True, help="In `generate`, prefill each distinct prompt once and drop finished sequences."
    )
    pack_sequences: bool = HfArg(default=True, help="Run each prompt once, without padding, where the model allows it.")
    # `HfArgumentParser` would parse `bool | str` as `bool`. Validation converts "true" and "false".
    compile_layers: Literal["auto", "true", "false", True, False] = HfArg(
        default="auto",
        help="Fuse the decoder layers with `torch.compile`. 'auto' does so on CUDA, for long runs.",
        metadata={"metavar": "{auto,true,false}", "nargs": "?", "const": True},
    )
    activation_memory_gb: float | None = HfArg(
        default=None, help="Cap on the activations kept to avoid recomputation, in GB. 0 keeps none."
    )
    entropy_log: bool = HfArg(default=True, help="Write the log that `trl-entropy report` reads to `output_dir`.")

    if TYPE_CHECKING:  # the types of inherited options once `__post_init__` and `resolve_config` have filled them in
        output_dir: str = ""
        model_init_kwargs: dict[str, Any] | None = None
        generation_batch_size: int = 0
        steps_per_generation: int = 0
        num_generations: int = 0
        epsilon_high: float = 0.0
        pad_to_multiple_of: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_and_normalize_options()
        self.emit_warnings()

    @classmethod
    def from_args(cls, args: GRPOConfig, **current_values: Any) -> "EntropyGRPOConfig":
        """Return a validated copy of `args`. Each step makes one, because any option may have changed.

        Args:
            args: The trainer's config. A plain `GRPOConfig` gets the defaults of this class.
            **current_values: Options that replace those of `args`.
        """
        config = object.__new__(EntropyGRPOConfig)
        config.__dict__ = vars(args) | current_values
        if not isinstance(args, cls) and config.entropy_target == GRPOConfig.entropy_target:
            config.entropy_target = None
        config._validate_and_normalize_options()
        return config

    def emit_warnings(self, previous: "EntropyGRPOConfig | None" = None) -> None:
        """Emit the warnings about these options that neither `previous` nor this config has already emitted."""
        ineffective = self._find_ineffective_options()
        messages = [f"`{name}` has no effect without {requirement}." for name, requirement in ineffective.items()]
        uploads_checkpoints = self.push_to_hub and self.hub_strategy in ("checkpoint", "all_checkpoints")
        stores_rollouts = self.replay_buffer_class or not self.updates_are_on_policy
        if uploads_checkpoints and stores_rollouts and not self.save_only_model:
            messages.append(
                "This `hub_strategy` uploads entire checkpoints, with the token ids of stored prompts and completions. "
                "To keep them local, set `hub_strategy='every_save'`."
            )
        for message in messages:
            if message not in getattr(previous or self, "_emitted_warnings", []):
                warnings.warn(message, stacklevel=4)
        self._emitted_warnings = messages

    def validate_entropy_targets(self, model_config: PreTrainedConfig) -> None:
        """Raise `ValueError` if a target of `entropy_control` exceeds the maximum entropy of the model's vocabulary."""
        for name in ("entropy_target", "entropy_target_final") if self.entropy_control else ():
            vocab_size = model_config.get_text_config().vocab_size
            if (getattr(self, name) or 0) > math.log(vocab_size):
                raise ValueError(
                    f"`{name}` is {getattr(self, name)}, but entropy over {vocab_size} tokens is at most "
                    f"{math.log(vocab_size):.2f} nats. Lower it."
                )

    def reject_options_requiring(self, method_name: str) -> None:
        """Raise `RuntimeError` if an enabled option needs the trainer method that a subclass has replaced.

        Args:
            method_name: "training_step", or the name of the loss method.
        """
        supported = {f.name for f in fields(GRPOConfig)}
        supported |= {"dynamic_sampling", "dynamic_sampling_max_retries"}
        if method_name == "training_step":
            supported -= {"use_adaptive_entropy"}
        else:
            supported |= {"replay_buffer_class", "ssr_capacity_scalar", "ssr_alpha", "difficulty_weighting"}
        if lost := [name for name in self.get_entropy_options() if name not in supported]:
            raise RuntimeError(f"A subclass replaces `{method_name}`, which `{lost[0]}` needs. Have it call `super()`.")

    @property
    def updates_are_on_policy(self) -> bool:
        """Whether every rollout is trained only in the optimizer step that sampled it."""
        return self.gradient_accumulation_steps % (self.steps_per_generation * self.num_iterations) == 0

    @property
    def difficulty_strength(self) -> float:
        """`difficulty_weighting`, or its default for this `entropy_control`."""
        if self.difficulty_weighting is None:
            return auto_defaults.DIFFICULTY_WEIGHTING if self.entropy_control == "auto" else 0.0
        return self.difficulty_weighting

    @property
    def needs_difficulty(self) -> bool:
        return self.entropy_control == "auto" or bool(self.difficulty_weighting)

    def _get_changed_options(self) -> dict[str, Any]:
        """Return the options of the entropy methods that differ from their defaults."""
        return {name: value for name, default in _get_entropy_defaults() if (value := getattr(self, name)) != default}

    def get_entropy_options(self) -> dict[str, Any]:
        """Return the changed entropy options that have an effect. For JSON, infinity becomes the largest float."""
        ineffective = self._find_ineffective_options()
        options = {name: value for name, value in self._get_changed_options().items() if name not in ineffective}
        return options | {name: float(np.nan_to_num(options[name])) for name in options.keys() & _MAY_BE_INFINITE}

    def _validate_and_normalize_options(self) -> None:
        self._validate_and_normalize_values()
        self._validate_combinations()
        if self.use_adaptive_entropy and self.entropy_target is None:
            self.entropy_target = GRPOConfig.entropy_target

    def _validate_and_normalize_values(self) -> None:
        for name, (low, high) in ((name, key) for key, names in _NUMBER_RANGES.items() for name in names):
            value: Any = getattr(self, name)
            if value is None and getattr(EntropyGRPOConfig, name) is None:
                continue
            # NumPy and torch scalars become Python numbers, which JSON can store.
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            is_number = isinstance(number, int | float) and (math.isfinite(number) or name in _MAY_BE_INFINITE)
            if not is_number or not low <= number <= high:
                bounds = f" of {low} or more" if high == math.inf else f" from {low} to {high}"
                raise ValueError(f"`{name}` is {value!r}. Set it to a finite number{bounds * (low > -math.inf)}.")
            setattr(self, name, number)
        targets = ("entropy_target", "entropy_target_ratio", "entropy_target_final") if self.entropy_control else ()
        for name in ("temperature", "ssr_capacity_scalar", *targets):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"`{name}` is {value}. Set it above 0.")
        if not isinstance(retries := self.dynamic_sampling_max_retries, int) or retries < 1:
            raise ValueError(f"`dynamic_sampling_max_retries` is {retries!r}. Set it to an integer of 1 or more.")
        if self.compile_layers in ("true", "false"):
            self.compile_layers = self.compile_layers == "true"
        for name, choices in {"entropy_control": (None, *CONTROLLERS), **_CHOICES}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` is {getattr(self, name)!r}. Set it to {' or '.join(map(repr, choices))}.")

    def _validate_combinations(self) -> None:
        has_controller = self.entropy_control or self.use_adaptive_entropy
        conflicts = {
            "`entropy_coef_min` is above `entropy_coef_max`. Swap them.": self.entropy_coef_min > self.entropy_coef_max,
            "`clip_cov_lb` must be below `clip_cov_ub`.": self.clip_cov_lb >= self.clip_cov_ub,
            "`entropy_control` and `use_adaptive_entropy` both control entropy. Keep one of them.": (
                self.entropy_control and self.use_adaptive_entropy
            ),
            "`entropy_target` and `entropy_target_ratio` both set the target. Keep one of them.": (
                self.entropy_target is not None and self.entropy_target_ratio is not None
            ),
            "`entropy_control` sets the bonus itself. Remove `entropy_coef`.": (
                self.entropy_control and self.entropy_coef != 0
            ),
            "`entropy_coef_final` schedules a fixed bonus, which a controller would override. Use "
            "`entropy_target_final` instead.": has_controller and self.entropy_coef_final is not None,
            "`entropy_control='auto'` sets its own schedule. Remove `entropy_target_final`, or use "
            "`entropy_control='target'`.": self.entropy_control == "auto" and self.entropy_target_final is not None,
            "`entropy_control='auto'` acts through a bonus. Remove `entropy_actuator`, or use "
            "`entropy_control='target'`.": self.entropy_control == "auto" and self.entropy_actuator != "bonus",
            "`kl_cov_ratio` does nothing with one update per rollout, as the policy is still the one that sampled. "
            "Set `num_iterations` to 2 or more.": self.kl_cov_ratio and self.updates_are_on_policy,
            "`clip_cov_ratio` drops single tokens, which `importance_sampling_level='sequence'` ties together. Set "
            "`importance_sampling_level='token'`.": self.clip_cov_ratio and self.importance_sampling_level != "token",
            "`replay_buffer_class` stores reference log-probs, which `sync_ref_model` would outdate. Keep one of "
            "them.": self.replay_buffer_class and self.sync_ref_model,
        }
        for message, applies in conflicts.items():
            if applies:
                raise ValueError(message)

    def _find_ineffective_options(self) -> dict[str, str]:
        """Return the changed options that have no effect, each with the option that it requires."""
        has_schedule = self.entropy_coef_final is not None or self.entropy_target_final is not None
        has_controller = self.entropy_control or self.use_adaptive_entropy
        requirements = {
            ("entropy_target",): (has_controller, "`entropy_control` or `use_adaptive_entropy=True`"),
            ("entropy_target_final",): (has_controller, "`entropy_control='target'` or `use_adaptive_entropy=True`"),
            ("entropy_target_ratio",): (self.entropy_control, "`entropy_control`"),
            ("entropy_actuator",): (self.entropy_control, "`entropy_control='target'`"),
            ("entropy_coef_min", "entropy_coef_max", "entropy_coef_delta"): (
                self.use_adaptive_entropy,
                "`use_adaptive_entropy=True`",
            ),
            ("entropy_schedule",): (has_schedule, "`entropy_coef_final` or `entropy_target_final`"),
            ("clip_cov_lb", "clip_cov_ub"): (self.clip_cov_ratio, "`clip_cov_ratio` above 0"),
            ("dynamic_sampling_max_retries",): (self.dynamic_sampling, "`dynamic_sampling=True`"),
            ("kl_cov_coef",): (self.kl_cov_ratio, "`kl_cov_ratio` above 0"),
            ("kl_cov_ratio",): (self.kl_cov_coef, "`kl_cov_coef` above 0"),
            ("ssr_capacity_scalar", "ssr_alpha"): (self.replay_buffer_class, "`replay_buffer_class='SSRReplayBuffer'`"),
        }
        changed = self._get_changed_options()
        return {n: text for names, (is_met, text) in requirements.items() for n in names if n in changed and not is_met}


@cache
def _get_entropy_defaults() -> list[tuple[str, Any]]:
    """Return the name and default of each option of the entropy methods, TRL's included."""
    others = {f.name for f in fields(GRPOConfig) if "entropy" not in f.name}
    others |= {"fast_sampling", "compile_layers", "pack_sequences", "entropy_log", "activation_memory_gb"}
    return [(f.name, f.default) for f in fields(EntropyGRPOConfig) if f.name not in others]
