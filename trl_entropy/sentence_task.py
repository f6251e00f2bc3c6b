"""A quick built-in task: write a very short sentence about a word. Baseline GRPO solves it within 30 steps."""

from typing import Any

from datasets import Dataset, DatasetDict

from .tasks.rewards import Completion, get_completion_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, Any] = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "constant",
    "max_steps": 30,
    "per_device_train_batch_size": 16,
    "num_generations": 8,
    "max_completion_length": 16,
    "logging_steps": 1,
}

_WORDS = {
    "train": "cat dog bird tree river house boat star moon book chair garden horse cloud train flower lamp road fish "
    "mountain window bridge candle forest kitten castle farmer pencil rabbit storm clock door ship song lake baker "
    "king drum fox kite wolf shoe cake bell frog hat map nest rose tower",
    "test": "lion beach piano robot tiger bottle village doctor spider mirror bear coin duck ladder school whale",
}


def load_dataset() -> DatasetDict:
    """Build the task's dataset.

    Prompts are preformatted strings, because the model's chat template would add a system prompt.

    Returns:
        The splits `train` and `test`, on disjoint words, with the columns `prompt` and `word`.
    """
    template = "<|im_start|>user\nWrite a very short sentence about a {}.<|im_end|>\n<|im_start|>assistant\n"
    rows = {
        split: [{"prompt": template.format(w), "word": w} for w in words.split()] for split, words in _WORDS.items()
    }
    return DatasetDict({split: Dataset.from_list(split_rows) for split, split_rows in rows.items()})


def sentence_reward(
    completions: list[Completion], completion_ids: list[list[int]], word: list[str], **_: Any
) -> list[float]:
    """Reward short sentences that contain the prompt's word.

    Args:
        completions: The completions, as strings or lists of chat messages.
        completion_ids: The token ids of each completion.
        word: The word that each completion must contain.

    Returns:
        For each completion, 1 if it contains its word, has at least four words and fewer than 16 tokens, else 0.
    """
    texts = [get_completion_text(completion).lower() for completion in completions]
    return [
        float(expected_word in text and len(text.split()) >= 4 and len(ids) < SETTINGS["max_completion_length"])
        for text, ids, expected_word in zip(texts, completion_ids, word, strict=True)
    ]
