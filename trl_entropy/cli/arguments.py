"""Parses a config file and flags into TRL's dataclasses, with defaults for the built-in task and the device."""

import logging
import os
from argparse import Action, ArgumentTypeError, Namespace
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NamedTuple, NoReturn, get_args, get_type_hints

from accelerate.utils import parse_flag_from_env
from transformers.hf_argparser import HfArg
from transformers.utils import is_torch_xla_available
from trl import DatasetMixtureConfig, ModelConfig, TrlParser
from trl.scripts.grpo import GRPOScriptArguments
from trl.scripts.utils import DatasetConfig

from .. import sentence_task
from ..config import EntropyGRPOConfig
from ..hardware import device_settings
from .config_file import ConfigFile
from .errors import UserError, format_suggestion, reraise_as_user_error
from .launch import extract_option_names, format_launcher_flags, get_launcher_options

logger = logging.getLogger(__name__)


@dataclass
class ScriptArguments(GRPOScriptArguments):
    """The script arguments of `trl grpo`, with options for the prompt column."""

    prompt_column: str = HfArg(default="prompt", help="The dataset column that contains the prompts.")
    prompt_as_chat: bool = HfArg(
        default=False, help="Wrap each text prompt as a user turn, so that the model's chat template applies."
    )


class Arguments(NamedTuple):
    """All parsed arguments of `trl-entropy train`."""

    script: ScriptArguments
    training: EntropyGRPOConfig
    model: ModelConfig
    mixture: DatasetMixtureConfig


_ARGUMENT_CLASSES = tuple(Arguments.__annotations__.values())
# Keyed by the name of the argparse `type` function.
_TYPE_DESCRIPTIONS = {"int": "an integer", "float": "a number such as 0.001", "string_to_bool": "true or false"}
# String options that also accept `yes` and `no`.
_STRING_OR_BOOL_OPTIONS = ("scale_rewards", "resume_from_checkpoint", "fsdp", "deepspeed", "trackio_static_space_id")


class _Parser(TrlParser):
    """A `TrlParser` that raises `UserError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


@cache
def _get_parser() -> _Parser:
    return _Parser(_ARGUMENT_CLASSES, add_help=False, allow_abbrev=False)


@cache
def _get_type_hints() -> dict[str, Any]:
    return {name: hint for cls in _ARGUMENT_CLASSES for name, hint in get_type_hints(cls).items()}


def parse_options(config: ConfigFile, flags: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the training options set by `config` and `flags` (`flags` take precedence), and the launcher flags."""
    # Reversed, so that an option takes precedence over its `--no_` form, which is added after it.
    actions = {action.dest: action for action in reversed(_get_parser()._actions)}
    # argparse sets no default for an existing attribute, so the sentinel shows which flags were given.
    unset = object()
    flag_values, unknown_flags = _get_parser().parse_known_args(flags, Namespace(**dict.fromkeys(actions, unset)))
    if unknown_flags and not unknown_flags[0].startswith("-"):
        raise UserError(f"Unexpected `{unknown_flags[0]}`. For a config file, write --config {unknown_flags[0]}")
    unknown_keys = {key: value for key, value in config.options.items() if key not in actions}
    for name in [*unknown_keys, *extract_option_names(unknown_flags)]:
        if name not in get_launcher_options():
            hint = format_suggestion(name, [*actions, *get_launcher_options()])
            raise UserError(f"Unknown option `{name}`.{hint} `trl-entropy train --help` lists the options.")

    known_keys = [key for key in config.options if key in actions]
    options = {key: _convert_option(config.options[key], config.raw_options[key], actions[key]) for key in known_keys}
    options |= {key: value for key, value in vars(flag_values).items() if value is not unset}
    return options, format_launcher_flags(unknown_keys) + unknown_flags


def _convert_option(value: Any, raw_value: Any, action: Action) -> Any:
    """Apply the type conversion and validation of `action` to a YAML value; `TrlParser` applies them only to flags.

    `raw_value` is `value` with its numbers and booleans left as strings.
    """
    if value is None:
        if action.default is not None and type(None) not in get_args(_get_type_hints()[action.dest]):
            raise UserError(f"`{action.dest}` has no value in the config. Give it one, or remove the key.")
        return None
    if action.dest == "datasets":
        return _parse_mixture_entries(raw_value)
    if action.nargs != "+" or not isinstance(value, list):
        converted = _convert_scalar(value, raw_value, action)
        return [converted] if action.nargs == "+" else converted
    return [_convert_scalar(item, raw_item, action) for item, raw_item in zip(value, raw_value, strict=True)]


def _convert_scalar(value: Any, raw_value: Any, action: Action) -> Any:
    """Convert one YAML `value` to the type of `action`, using `raw_value` for string options."""
    if value is False and "no" in (action.choices or ()):
        return "no"  # YAML parses `save_strategy: no` as false.
    type_name = getattr(action.type, "__name__", "")
    if type_name not in _TYPE_DESCRIPTIONS:
        # Options such as `fsdp` and `report_to` also accept containers or booleans, but `output_dir: off` is a string.
        is_bool = str(raw_value).lower() in ("true", "false") or action.dest in _STRING_OR_BOOL_OPTIONS
        if isinstance(value, list | dict) or (isinstance(value, bool) and is_bool):
            return value
        value = raw_value
    elif type_name == "float" and type(value) is int:
        return value
    elif type_name == "int" and isinstance(value, float) and value.is_integer():
        return int(value)
    try:
        converted = action.type(str(value)) if callable(action.type) else value
    except (ValueError, TypeError, ArgumentTypeError):
        expected = _TYPE_DESCRIPTIONS.get(type_name, f"a {type_name}")
        raise UserError(f"`{action.dest}` must be {expected}, but it is {value!r}.") from None
    if action.choices and converted not in action.choices:
        raise UserError(f"`{action.dest}` is {value!r}. Choose from: {', '.join(map(str, action.choices))}.")
    return converted


def _parse_mixture_entries(raw_value: Any) -> list[DatasetConfig]:
    keys = ", ".join(option.name for option in fields(DatasetConfig))
    prefix = f"`datasets` is a list of `- path: ...` entries with keys {keys}:"
    with reraise_as_user_error(TypeError, ValueError, prefix=prefix):
        entries = [DatasetConfig(**entry) for entry in raw_value]
        return [replace(entry, fraction=None if entry.fraction is None else float(entry.fraction)) for entry in entries]


def build_arguments(options: dict[str, Any]) -> Arguments:
    """Build and validate the argument dataclasses from `options`, with task and device defaults for the rest."""
    _warn_about_unused_options(options)
    with reraise_as_user_error(ValueError, ImportError, OSError, RecursionError):
        defaults = _get_task_defaults(options) | _get_device_defaults(options)
        return Arguments(*_get_parser().parse_dict(defaults | options))


def _get_task_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Return the built-in task's defaults if `options` sets neither a model nor a dataset, or `{}` if it sets both."""
    model = options.get("model_name_or_path")
    dataset = options.get("dataset_name") or options.get("datasets")
    if model and dataset:
        return {}
    if model or dataset:
        missing = "dataset_name" if model else "model_name_or_path"
        raise UserError(f"`{missing}` is not set. Give a model and a dataset, or neither for the built-in task.")
    defaults = {"model_name_or_path": sentence_task.MODEL, "output_dir": "runs/sentence", **sentence_task.SETTINGS}
    if not options.get("reward_model_name_or_path"):
        defaults["reward_funcs"] = ["sentence_reward"]
    if "num_train_epochs" in options:
        del defaults["max_steps"]  # `max_steps` would override `num_train_epochs`.
    return defaults


def _get_device_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of `use_cpu` and `bf16` for this machine, its launcher and `options`."""
    if is_torch_xla_available():
        return {}
    if parse_flag_from_env("ACCELERATE_USE_CPU"):  # The launcher's `--cpu`.
        return device_settings(use_cpu=True)
    # DeepSpeed selects its own device, and `use_cpu` would disable DeepSpeed.
    deepspeed = options.get("deepspeed") or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    return device_settings(options.get("use_cpu", False if deepspeed else None))


def _warn_about_unused_options(options: dict[str, Any]) -> None:
    """Warn about each entry of `options` that has no effect. `trl grpo` accepts them, so they are not errors."""
    mixture = options.get("datasets")
    dataset_name = options.get("dataset_name")
    lora_keys = [key for key in options if key.startswith("lora_")]
    has_evaluation = options.get("eval_strategy", "no") != "no" or options.get("eval_on_start")
    bnb_keys = ["bnb_4bit_quant_type", "bnb_4bit_quant_storage", "use_bnb_nested_quant"]
    for is_unused, keys, reason in [
        (not options.get("use_peft"), [*lora_keys, "use_dora", "use_rslora"], "without `use_peft: true`"),
        (not options.get("load_in_4bit"), bnb_keys, "without `load_in_4bit: true`"),
        (mixture, ["dataset_name", "dataset_config", "dataset_streaming"], "when `datasets` is set"),
        (not mixture, ["streaming"], "without `datasets`; for `dataset_name`, set `dataset_streaming`"),
        (not mixture and not dataset_name, ["dataset_config", "dataset_streaming"], "without `dataset_name`"),
        (not has_evaluation, ["test_split_size"], "without `eval_strategy`, except to drop training rows"),
        (True, ["ignore_bias_buffers"], "in GRPO"),
    ]:
        for key in keys:
            if is_unused and options.get(key):
                logger.warning("`%s` has no effect %s.", key, reason)
