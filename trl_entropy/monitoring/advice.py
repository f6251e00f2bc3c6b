"""The remedy for each alarm, given the options that the run already uses. The report shares it. Imports no torch.

`tests/monitoring/test_advice.py` applies each remedy to a real run.
"""

from collections.abc import Mapping
from typing import Any

from ..entropy_trend import HEALTHY_FRACTION, get_explosion_threshold
from ..methods.auto_defaults import get_default_floor
from .runlog import Alarm

AUTO_CONTROL_OPTION = '`entropy_control="auto"`'
# This does not say "resume", because a checkpoint restores its own learning rate.
_LOWER_LEARNING_RATE = "Train again with a tenth of the `learning_rate`"


def get_advice(alarm: Alarm, options: Mapping[str, Any], start: float | None = None) -> str:
    """Return the remedy for an alarm.

    Args:
        alarm: The alarm that was raised.
        options: Option values by name, including at least those that differ from their defaults.
        start: The starting entropy in nats, if known.

    Returns:
        One or more sentences that name the options to change.
    """
    match alarm:
        case Alarm.COLLAPSE:
            return _get_collapse_advice(options, start)
        case Alarm.EXPLOSION:
            return _get_explosion_advice(options, start)
        case Alarm.TRUNCATION:
            return "Raise `max_completion_length`, or set `mask_truncated_completions=False`."
        case Alarm.NON_FINITE:
            return f"{_LOWER_LEARNING_RATE}. If the weights are float16, load them as float32 instead."


def _get_targets(options: Mapping[str, Any], start: float) -> dict[str, float]:
    """Return the target in nats of each target option that is set, given the starting entropy `start`."""
    scales = {"entropy_target": 1, "entropy_target_ratio": start, "entropy_target_final": 1}
    return {name: options[name] * scale for name, scale in scales.items() if options.get(name) is not None}


def _advise_auto_control(options: Mapping[str, Any]) -> str:
    """Recommend "auto", and name the `options` to remove, which the config rejects with it or which misdirect it."""
    if options.get("use_adaptive_entropy"):
        return f"Set {AUTO_CONTROL_OPTION} in place of `use_adaptive_entropy` and its options."
    replaced = ["`entropy_coef`"] if options.get("entropy_coef") else []
    if options.get("entropy_coef_final") is not None:
        replaced.append("`entropy_coef_final`")
    return f"Set {AUTO_CONTROL_OPTION}" + (f" in place of {' and '.join(replaced)}." if replaced else ".")


def _advise_default_target(options: Mapping[str, Any], start: float) -> str:
    names = " and ".join(f"`{name}`" for name in _get_targets(options, start))
    if options.get("entropy_control") == "auto":
        return f"The floors are the cause. Remove {names} to use the default ones."
    return f"The target is the cause. Remove {names} to hold half the starting entropy."


def has_low_target(options: Mapping[str, Any], start: float | None) -> bool:
    """Return whether `options` set a target below half of `start`, or under "auto" of its default floor."""
    if not start:
        return False
    baseline = get_default_floor(start) if options.get("entropy_control") == "auto" else start
    return any(target < HEALTHY_FRACTION * baseline for target in _get_targets(options, start).values())


def _get_collapse_advice(options: Mapping[str, Any], start: float | None) -> str:
    if options.get("entropy_control"):
        if start and has_low_target(options, start):
            return _advise_default_target(options, start)
        return f"The controller cannot keep up. {_LOWER_LEARNING_RATE}."
    for option, method in (("clip_cov_ratio", "Clip-Cov"), ("kl_cov_ratio", "KL-Cov")):
        if options.get(option):
            return f"{method} has no entropy target, and can stay enabled. {_advise_auto_control(options)}"
    return _advise_auto_control(options)


def _get_explosion_advice(options: Mapping[str, Any], start: float | None) -> str:
    has_bonus = any((options.get(name) or 0) > 0 for name in ("entropy_coef", "entropy_coef_final"))
    if options.get("entropy_control"):
        if start and any(target > get_explosion_threshold(start) for target in _get_targets(options, start).values()):
            return _advise_default_target(options, start)
    elif has_bonus or options.get("use_adaptive_entropy"):
        return f"The bonus is too strong. {_advise_auto_control(options)}"
    if options.get("clip_cov_ratio"):
        remedy = "Clip-Cov drops too many of the updates that lower entropy. Use a tenth of the `clip_cov_ratio`."
        return remedy if options.get("entropy_control") else f"{remedy} {_advise_auto_control(options)}"
    return "Check whether the reward favors unlikely completions. To penalize drift from the reference, raise `beta`."
