"""The metadata of one `train` call, including the config by which the report groups runs that differ only in seed."""

import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import nn
from transformers.trainer_utils import has_length
from trl import GRPOTrainer
from trl.trainer.utils import get_config_model_id

from ..checkpoint.files import RunId
from ..config import EntropyGRPOConfig
from .records import Redactor
from .runlog import Record

# Options that set a run name, a location or a seed, or that affect only logging, saving and evaluation.
_EXCLUDED_OPTIONS = re.compile(
    r"(logging|log|hub|trackio|save|eval|do|dataloader(?!_drop_last)|ddp|include|vllm_server)_.*|.*_(eval|dir|port)"
    r"|seed|data_seed|run_name|project|report_to|disable_tqdm|debug|local_rank|entropy_log|num_completions_to_print"
    r"|per_device_eval_batch_size|prediction_loss_only|batch_eval_metrics|skip_memory_metrics|push_to_hub"
    r"|load_best_model_at_end|metric_for_best_model|greater_is_better|enable_jit_checkpoint|resume_from_checkpoint"
    r"|restore_callback_states_from_checkpoint|accelerator_config|base_model_name_or_path|peft_version|inference_mode"
)
_PRIVATE_KEY = re.compile(r"(.*_)?(token|key|secret|password|auth|headers|proxies|url|host|seed)", re.IGNORECASE)


def _to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types, identically in every process, dropping keys that match `_PRIVATE_KEY`."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items() if not _PRIVATE_KEY.fullmatch(str(key))}
    if isinstance(value, list | tuple | set):
        return list(map(_to_json_value, sorted(value, key=str) if isinstance(value, set) else value))
    return str(value) if type(value).__name__ == "dtype" else type(value).__name__


def _get_non_default_fields(instance: Any) -> dict[str, Any]:
    """Return the JSON values of the fields of the dataclass `instance` that differ from their defaults."""
    changed = {}
    for option in fields(instance):
        if not (option.name.startswith("_") or _EXCLUDED_OPTIONS.fullmatch(option.name)):
            default = _to_json_value(option.default if option.default_factory is MISSING else option.default_factory())
            value = _to_json_value(getattr(instance, option.name))
            if value != default and not (default is None and value in ({}, [])):
                changed[option.name] = value
    return changed


class RunMetadata(NamedTuple):
    """Describes a `train` call at its start."""

    config: EntropyGRPOConfig
    model: nn.Module
    setup: dict[str, Any]  # what determines the trained model besides `config`: rewards, tools, dataset size, adapter
    step: int  # 0, or the checkpoint's step
    max_steps: int
    run_id: RunId
    checkpoint: Path | None
    checkpoint_run_id: RunId | None

    @classmethod
    def from_trainer(
        cls,
        trainer: GRPOTrainer,
        config: EntropyGRPOConfig,
        run_id: RunId,
        checkpoint: Path | None,
        saved_by: RunId | None,
    ) -> Self:
        """Collect the metadata of the `train` call that is starting.

        Args:
            trainer: The trainer, after it has restored its state from `checkpoint`.
            config: The current option values.
            run_id: The id of this call.
            checkpoint: The checkpoint being resumed, if any.
            saved_by: The id of the call that saved `checkpoint`. None if upstream TRL saved it.
        """
        model, state = trainer.model, trainer.state
        setup: dict[str, Any] = {"model": get_config_model_id(model.config)}
        setup |= {"reward_funcs": list(trainer.reward_func_names), "processes": trainer.accelerator.num_processes}
        if (trainer.reward_weights != 1).any():
            setup["reward_weights"] = [float(f"{weight:.6g}") for weight in trainer.reward_weights.tolist()]
        if trainer.tools:
            setup["tools"] = [getattr(tool, "__name__", type(tool).__name__) for tool in trainer.tools]
        if has_length(trainer.train_dataset):
            setup["train_prompts"] = len(trainer.train_dataset)
        if adapter := getattr(model, "active_peft_config", None):
            setup |= {f"peft.{name}": value for name, value in _get_non_default_fields(adapter).items()}
        return cls(config, model, setup, state.global_step, state.max_steps, run_id, checkpoint, saved_by)

    def build_header(self, redact: Redactor) -> Record:
        """Return the fields of the run log's `run` record, with `redact` applied to remove secrets."""
        return {
            "step": self.step,
            "model": redact(self.setup["model"]),
            "settings": _to_json_value(self.config.get_entropy_options()),
            "stamp": self.run_id,
            "seed": int(self.config.seed),
            "max_steps": int(self.max_steps),
            "config": redact(_get_non_default_fields(self.config) | self.setup),
        }
