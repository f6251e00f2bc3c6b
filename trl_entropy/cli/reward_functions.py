"""Resolves reward functions by name or import path, and checks that the dataset has the columns that they require."""

import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from trl import rewards as trl_rewards

from ..sentence_task import sentence_reward
from ..tasks.rewards import length_reward
from .arguments import Arguments
from .columns import AnyDataset, convert_numbers_to_strings, get_first_row
from .errors import UserError, format_suggestion, reraise_as_user_error

RewardFunc = Callable[..., Any] | str

BUILT_IN_REWARDS: dict[str, Callable[..., Any]] = {
    "accuracy_reward": trl_rewards.accuracy_reward,
    "reasoning_accuracy_reward": trl_rewards.reasoning_accuracy_reward,
    "think_format_reward": trl_rewards.think_format_reward,
    # The same length limits as in `trl grpo`.
    "get_soft_overlong_punishment": trl_rewards.get_soft_overlong_punishment(1280, 256),
    "length_reward": length_reward,
    "sentence_reward": sentence_reward,
}
_ACCURACY_REWARDS = (trl_rewards.accuracy_reward, trl_rewards.reasoning_accuracy_reward)
_CHAT_REWARDS = (*_ACCURACY_REWARDS, trl_rewards.think_format_reward)
# The keyword arguments that the trainer passes to a reward function in addition to the dataset's columns.
_TRAINER_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}


def load_rewards(args: Arguments) -> list[RewardFunc]:
    """Return the reward model's name, if set, followed by the reward functions: the order of `reward_weights`."""
    reward_model = args.script.reward_model_name_or_path
    weights = args.training.reward_weights
    rewards: list[RewardFunc] = [reward_model] if reward_model else []
    rewards += [_resolve_reward_function(name) for name in args.script.reward_funcs or []]
    if not rewards:
        names = ", ".join(BUILT_IN_REWARDS)
        raise UserError(f"No reward is set. Set `reward_funcs` to an import path, or to any of: {names}.")
    if weights is not None and len(weights) != len(rewards):
        raise UserError(f"There are {len(weights)} `reward_weights` for {len(rewards)} rewards. Give one for each.")
    if any(reward in _ACCURACY_REWARDS for reward in rewards) and not find_spec("math_verify"):
        raise UserError("The accuracy rewards need math-verify. Run: pip install math-verify")
    return rewards


def _resolve_reward_function(name: str) -> Callable[..., Any]:
    """Return the built-in reward `name`, or import `name` from the working directory or an installed package."""
    if name in BUILT_IN_REWARDS:
        return BUILT_IN_REWARDS[name]
    module_name, _, attribute = name.rpartition(".")
    if not all(part.isidentifier() for part in [*module_name.split("."), attribute]):
        raise UserError(
            f"Unknown reward `{name}`.{format_suggestion(name, BUILT_IN_REWARDS)} "
            f"Give an import path such as my_rewards.exact_match, or one of: {', '.join(BUILT_IN_REWARDS)}."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with reraise_as_user_error(ImportError, prefix=f"Cannot import `{name}`. Install it, or run from its directory:"):
        module = import_module(module_name)
    if not callable(reward := getattr(module, attribute, None)):
        suggestion = format_suggestion(attribute, dir(module))
        raise UserError(f"`{module_name}` has no function `{attribute}`.{suggestion} Check `reward_funcs`.")
    return reward


def prepare_reward_columns(dataset: AnyDataset, rewards: list[RewardFunc]) -> AnyDataset:
    """Validate `dataset` against `rewards`, and return it with `solution` as strings if an accuracy reward is used."""
    row = get_first_row(dataset)
    for reward in rewards:
        if isinstance(reward, str):
            continue
        name = getattr(reward, "__name__", type(reward).__name__)
        for parameter in inspect.signature(reward).parameters.values():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            is_required = not is_variadic and parameter.default is parameter.empty
            if is_required and parameter.name not in _TRAINER_ARGUMENTS | row.keys():
                raise UserError(
                    f"The reward `{name}` needs a `{parameter.name}` column. The dataset has: {', '.join(row)}. "
                    "Rename a column, or choose another reward."
                )
        if reward in _CHAT_REWARDS and isinstance(row["prompt"], str):
            raise UserError(f"The reward `{name}` needs chat prompts, not strings. Set `prompt_as_chat: true`.")
    has_accuracy_reward = any(reward in _ACCURACY_REWARDS for reward in rewards)
    return convert_numbers_to_strings(dataset, "solution") if has_accuracy_reward else dataset
