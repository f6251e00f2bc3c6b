"""Errors in the user's input, which the command prints as a short message without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """Invalid user input. The message states the cause and the remedy."""


@contextmanager
def reraise_as_user_error(*exception_types: type[Exception], prefix: str = "") -> Iterator[None]:
    """Re-raise any of `exception_types` as a `UserError` whose message starts with `prefix`."""
    try:
        yield
    except UserError:
        raise
    except exception_types as error:
        raise UserError(f"{prefix} {error}".strip()) from error


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean `x`?" for the closest match to `name` in `candidates`, or "" if none is close."""
    return "".join(f" Did you mean `{match}`?" for match in get_close_matches(name.lower(), list(candidates), n=1))
