"""Reward functions that accept both chat and plain-text completions."""

from typing import Any

Completion = str | list[dict[str, Any]]


def get_completion_text(completion: Completion) -> str:
    """Return the generated text of `completion`, which is a string or a list of chat messages."""
    if isinstance(completion, str):
        return completion
    return "".join(message.get("content") or "" for message in completion if message["role"] == "assistant")


def length_reward(completions: list[Completion], **_: Any) -> list[float]:
    """Reward completions of 20 characters. Any model can learn this, as a smoke test.

    Args:
        completions: The completions, as strings or lists of chat messages.

    Returns:
        `-abs(20 - character count)` for each completion.
    """
    return [-float(abs(20 - len(get_completion_text(completion)))) for completion in completions]
