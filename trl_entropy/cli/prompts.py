"""Validates the prompts of the training and evaluation datasets, and copies them to TRL's `prompt` column."""

import logging
from typing import Any

from datasets import Dataset

from .arguments import Arguments, ScriptArguments
from .columns import AnyDataset, get_first_row
from .data_files import build_missing_column_error
from .data_sources import get_split, load_splits
from .errors import UserError

logger = logging.getLogger(__name__)


def load_prompt_datasets(args: Arguments) -> tuple[AnyDataset, AnyDataset | None]:
    """Return the training dataset and the evaluation dataset (`None` without evaluation), with a `prompt` column."""
    script, training = args.script, args.training
    splits = load_splits(args)
    train_name, test_name = script.dataset_train_split, script.dataset_test_split
    train = _prepare_prompt_column(get_split(splits, train_name, "Set `dataset_train_split`."), train_name, script)
    prompts_per_batch = training.generation_batch_size // training.num_generations
    if isinstance(train, Dataset) and len(train) < prompts_per_batch:
        raise UserError(
            f"A generation batch needs {prompts_per_batch} prompts, but the dataset has {len(train)}. "
            "Add prompts, or lower `per_device_train_batch_size` or `gradient_accumulation_steps`."
        )
    if not isinstance(train, Dataset) and training.max_steps <= 0:
        raise UserError("A streaming dataset has no length. Set `max_steps`.")
    if training.eval_strategy == "no" and not training.eval_on_start:
        return train, None
    remedy = "Set `dataset_test_split`, hold rows out with `test_split_size`, or set `eval_strategy: no`."
    return train, _prepare_prompt_column(get_split(splits, test_name, remedy), test_name, script)


def _prepare_prompt_column(dataset: AnyDataset, split: str, script: ScriptArguments) -> AnyDataset:
    """Validate `script.prompt_column` of `dataset` and copy it to `prompt`, as a user turn with `prompt_as_chat`."""
    column = script.prompt_column
    row = get_first_row(dataset)
    if not row:
        raise UserError(f"The `{split}` split has no rows. It needs one row for each prompt.")
    if column not in row:
        raise build_missing_column_error(f"the `{split}` split", column, list(row))
    if script.prompt_as_chat and isinstance(row[column], list):
        logger.warning("`prompt_as_chat` has no effect, because `%s` already contains chat messages.", column)

    def convert_prompt(prompt: Any, index: int) -> dict[str, Any]:
        _validate_prompt(prompt, f"`{column}` in row {index + 1} of the `{split}` split")
        needs_chat_turn = script.prompt_as_chat and isinstance(prompt, str)
        return {"prompt": [{"role": "user", "content": prompt}] if needs_chat_turn else prompt}

    # A streaming dataset is mapped lazily, so only its first row can be validated before training.
    convert_prompt(row[column], 0)
    if column != "prompt" and "prompt" in row:
        dataset = dataset.remove_columns("prompt")  # `map` would cast the new prompts to the old column's type.
    return dataset.map(convert_prompt, input_columns=column, with_indices=True)


def _validate_prompt(prompt: Any, location: str) -> None:
    """Raise `UserError` naming `location` unless `prompt` is a non-empty string or a non-empty chat conversation."""
    if isinstance(prompt, list) and all(isinstance(turn, dict) and turn.get("role") for turn in prompt):
        contents = [turn.get("content") for turn in prompt if turn["role"] != "system"]
    elif prompt is None or isinstance(prompt, str):
        contents = [prompt]
    else:
        raise UserError(
            f"{location} is {prompt!r:.80}, which is neither text nor a list of messages with `role` and `content`. "
            "Fix the row, or set `prompt_column`."
        )
    if not any(content.strip() if isinstance(content, str) else content for content in contents):
        raise UserError(f"{location} is empty. Fill it in, or remove the row.")
