"""Validates prompts against the model's tokenizer and config, without loading its weights."""

import logging
from typing import Any

from datasets import Dataset
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig  # type: ignore[attr-defined]

from .arguments import Arguments
from .columns import AnyDataset, get_first_row
from .errors import UserError, reraise_as_user_error

logger = logging.getLogger(__name__)


class PromptValidator:
    """Validates prompts against the chat template and context length of the model that `args` specifies."""

    def __init__(self, args: Arguments) -> None:
        training = args.training
        self.model_name = model_name = args.model.model_name_or_path
        self.max_completion_length = training.max_completion_length or 0
        self.has_warned = False
        model_kwargs = training.model_init_kwargs or {}
        hub_kwargs = {key: model_kwargs[key] for key in ("revision", "trust_remote_code") if key in model_kwargs}
        overrides = {key: value for key, value in model_kwargs.items() if key.startswith(("rope_", "max_position_"))}
        prefix = f"Cannot load `{model_name}`. Check `model_name_or_path`:"
        with reraise_as_user_error(OSError, ValueError, prefix=prefix):
            self.processor = AutoProcessor.from_pretrained(model_name, **hub_kwargs)
            config = AutoConfig.from_pretrained(model_name, **hub_kwargs, **overrides)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.context_length = get_context_length(config.get_text_config())
        self.limit_name = f"the context of {self.model_name}"
        if training.use_vllm and training.vllm_mode == "colocate" and training.vllm_max_model_length:
            self.context_length = training.vllm_max_model_length
            self.limit_name = "`vllm_max_model_length`"

    def validate_prompts(self, dataset: AnyDataset, split: str) -> AnyDataset:
        """Raise `UserError` if the model cannot process a prompt of `dataset`, whose name in messages is `split`.

        Returns:
            `dataset`. A streaming dataset is wrapped, so that rows after the first are validated when read.
        """
        first_prompt = get_first_row(dataset)["prompt"]
        if isinstance(first_prompt, list) and not self.processor.chat_template:
            raise UserError(
                f"The prompts are chat messages, but {self.model_name} has no chat template. "
                "Use an instruction-tuned model, or text prompts without `prompt_as_chat`."
            )
        if isinstance(dataset, Dataset):
            for index, prompt in enumerate(dataset["prompt"]):
                self._validate_length(prompt, index, split)
            return dataset
        self._validate_length(first_prompt, 0, split)
        return dataset.map(self._validate_length, input_columns="prompt", with_indices=True, fn_kwargs={"split": split})

    def _validate_length(self, prompt: Any, index: int, split: str) -> dict[str, Any]:
        """Raise `UserError` if `prompt` fills the context, and warn once if `max_completion_length` does not fit.

        Returns:
            An empty dict, so that the method can be passed to `IterableDataset.map`.
        """
        text = _extract_prompt_text(prompt)
        # A token has at least one byte, so most prompts need no tokenizing.
        if self.context_length is None or len(text.encode()) + self.max_completion_length < self.context_length:
            return {}
        token_count = len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        message = (
            f"The prompt in row {index + 1} of the `{split}` split has {token_count:,} tokens, "
            f"and {self.limit_name} allows {self.context_length:,} for a prompt and its completion."
        )
        if token_count >= self.context_length:
            raise UserError(f"{message} Shorten or remove the row, or use a longer context.")
        if token_count + self.max_completion_length > self.context_length and not self.has_warned:
            self.has_warned = True
            logger.warning("%s A completion of `max_completion_length` tokens would exceed it.", message)
        return {}


def get_context_length(config: PreTrainedConfig) -> int | None:
    """Return the context length of `config` with RoPE scaling, or `None` if unlimited, as in a recurrent model."""
    max_positions = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if max_positions and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        # These types extend the context, and `max_position_embeddings` may be the unscaled length.
        trained_length = rope.get("original_max_position_embeddings") or max_positions
        return max(max_positions, int(trained_length * (rope.get("factor") or 1)))
    return max_positions if max_positions and max_positions > 0 else None


def _extract_prompt_text(prompt: Any) -> str:
    """Return the text of `prompt`, without the tokens that a chat template or an image adds."""
    if isinstance(prompt, list):
        parts = [part for part in prompt if isinstance(part, dict)]
        return "".join(_extract_prompt_text(part.get("content") or part.get("text")) for part in parts)
    return prompt if isinstance(prompt, str) else ""
