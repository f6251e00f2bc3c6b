"""Format numbers, names and lists for the report's sentences, in which `backticks` mark code."""

from .intervals import Difference


def format_number(value: float, signed: bool = False) -> str:
    """Format `value` with two decimals, or with two significant digits if its magnitude is below 0.01."""
    value = round(value, 9) + 0.0  # adding zero converts -0.0 to 0.0
    precision = ",.2f" if abs(value) >= 0.01 or not value else ".2g"
    return format(value, ("+" if signed and value else "") + precision).replace("-", "\N{MINUS SIGN}")


def format_interval(difference: Difference) -> str:
    if difference.low is None or difference.high is None:
        return "no interval"
    return f"{format_number(difference.low, signed=True)} to {format_number(difference.high, signed=True)}"


def format_code(name: str) -> str:
    return "`" + name.replace("`", "'") + "`"


def format_count(count: float, noun: str) -> str:
    return f"{round(count, 1):,g} {noun}{'' if count == 1 else 's'}"


def format_list(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
