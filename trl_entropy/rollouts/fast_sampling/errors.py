"""The error that makes sampling fall back to a slower decoder."""

import torch


class UnsupportedError(Exception):
    """A decoder cannot run this model or this call of `generate`. The message completes "because ..."."""


def describe_error(error: Exception) -> str:
    """Return the reason for a fallback that `error` caused, on one line."""
    if isinstance(error, torch.OutOfMemoryError):
        return "a batch ran out of memory"  # without the sizes, so that it is logged once
    message = str(error).strip().partition("\n")[0]
    return message if isinstance(error, UnsupportedError) else f"it raised {type(error).__name__} ({message})"
