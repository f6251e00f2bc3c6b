"""Describe how a run's entropy changed. `verdict.py` classifies the outcome."""

from typing import NamedTuple

import numpy as np

from ..entropy_trend import CHANGE_FACTOR, COLLAPSE_FRACTION
from ..monitoring.floors import CONTROLLER_GRACE_STEPS, FLOOR_WINDOW_STEPS, is_below_floors, is_significant_floor
from .formatting import format_number
from .runs import Run, get_tail_length

# Limits on the mean and the RMS of the tracking error, as fractions of the target.
MAX_TRACKING_BIAS = 0.2
MAX_TRACKING_RMS = 0.35


class EntropyDescription(NamedTuple):
    label: str  # `entropy.course` in the JSON summary
    text: str


def _describe_target_tracking(run: Run) -> EntropyDescription | None:
    """Compare entropy with its target over the last quarter of `run`. Return None if the run has no target.

    The floors of "auto" are per completion, so their mean is not a target.
    """
    (_, entropies), (_, targets) = run.align_series("entropy", "entropy/target")
    window = max(3, len(entropies) // 4)
    if run.uses_auto or len(entropies) < window or targets[-window:].mean() <= 0:
        return None
    entropy, target = float(entropies[-window:].mean()), float(targets[-window:].mean())
    rms_error = float(np.sqrt(np.mean((entropies[-window:] - targets[-window:]) ** 2))) / target
    is_held = abs(entropy / target - 1) <= MAX_TRACKING_BIAS and rms_error <= MAX_TRACKING_RMS
    label = "Held" if is_held else "Off target" if (entropies <= targets).any() else "Above target"
    if run.options.get("use_adaptive_entropy") and entropy > (1 + MAX_TRACKING_BIAS) * target:
        return EntropyDescription(label, f" It ended above its floor of {format_number(target)}.")
    text = f" It averaged {format_number(entropy)} over the last {window:,} steps, against a target of "
    return EntropyDescription(label, f"{text}{format_number(target)} (RMS error {rms_error:.0%}).")


def find_collapse_step(run: Run) -> int:
    """Return the step from which entropy stayed below the collapse threshold.

    The cumulative sum of entropy minus the threshold peaks there, which makes the result robust to single steps.
    """
    steps, entropies = run.get_series("entropy")
    peak_index = int(np.argmax(np.cumsum(entropies - COLLAPSE_FRACTION * (run.trend.start or 0))))
    return int(steps[min(peak_index + 1, len(steps) - 1)])


def is_collapse_allowed_by_floors(run: Run) -> bool:
    """Return whether entropy collapsed under "auto" without ever falling far below the controller's floors."""
    if not (run.uses_auto and run.trend.collapsed and run.trend.start):
        return False
    (steps, all_entropies), (_, all_floors) = run.align_series("entropy", "entropy/target")
    after_collapse = steps >= find_collapse_step(run)
    entropies, floors = all_entropies[after_collapse].tolist(), all_floors[after_collapse].tolist()
    window_ends = range(min(CONTROLLER_GRACE_STEPS, len(floors)), len(floors) + 1)
    windows = (slice(max(0, end - FLOOR_WINDOW_STEPS), end) for end in window_ends)
    return not any(is_below_floors(entropies[window], floors[window], run.trend.start) for window in windows)


def has_unsolved_prompts(run: Run) -> bool:
    """Return whether the floors of "auto" were still high at the end of `run`."""
    floors = run.get_series("entropy/target").values
    final_floors = floors[-get_tail_length(floors) :]
    return bool(len(floors)) and is_significant_floor(float(final_floors.mean()), run.trend.start or 0)


def describe_auto_bonus(run: Run) -> str:
    """State in how many steps "auto" applied a bonus, which neither the mean entropy nor the mean floor shows."""
    coefficients = run.get_series("entropy_coef").values
    if not run.uses_auto or not len(coefficients):
        return ""
    if not (step_count := int((coefficients > 0).sum())):
        return "No completion was below its floor, so `auto` gave no bonus."
    return f"`auto` gave some completions a bonus in {step_count:,} of {len(coefficients):,} logged steps."


def describe_entropy(run: Run) -> EntropyDescription | None:
    """Label and describe the entropy of `run`. As in the alarms, a target excuses no collapse and no explosion."""
    trend = run.trend
    if trend.start is None or trend.level is None:
        return None
    first_step = next(iter(run.readings))
    resumed = f" at step {first_step:,}, where the log begins," if first_step > 1 and not run.from_trainer_state else ""
    change = f"from {format_number(trend.start)}{resumed} to {format_number(trend.level)} nats"
    if is_collapse_allowed_by_floors(run):
        return EntropyDescription("Committed", f"Entropy fell {change}. `auto` allows a fall as prompts are solved.")
    tracking = _describe_target_tracking(run)
    suffix = tracking.text if tracking else ""
    if trend.collapsed:
        suffix += " It fell far below the floors of `auto` too." if run.uses_auto else ""
        crossing = f"going under {COLLAPSE_FRACTION:.0%} of its start at about step {find_collapse_step(run):,}"
        return EntropyDescription("Collapsed", f"Entropy collapsed {change}, {crossing}.{suffix}")
    if trend.exploded:
        return EntropyDescription("Runaway", f"Entropy exploded, {change}.{suffix}")
    if tracking:
        return EntropyDescription(tracking.label, f"Entropy went {change}.{suffix}")
    if trend.fell:
        return EntropyDescription("Falling", f"Entropy fell {change}.")
    if trend.rose:
        return EntropyDescription("Rising", f"Entropy rose {change}.")
    if extremes := _format_entropy_range(run.get_series("entropy").values, trend.start):
        return EntropyDescription("Unsteady", f"Entropy went {change}, but ranged from {extremes} in between.")
    if max(trend.start, trend.level) > CHANGE_FACTOR * min(trend.start, trend.level):
        return EntropyDescription("Noisy", f"Entropy went {change}, which the noise of its batches can explain.")
    return EntropyDescription("Stable", f"Entropy went {change}.")


def _format_entropy_range(entropies: np.ndarray, start: float) -> str:
    """Format the range of the moving average if it halved or doubled `start` beyond noise. Otherwise return ""."""
    window = get_tail_length(entropies)
    if len(entropies) <= window:
        return ""
    smoothed = np.convolve(entropies, np.full(window, 1 / window), mode="valid")
    noise = 3 * np.abs(np.diff(entropies)).mean() / np.sqrt(window)
    if smoothed.min() < min(start / 2, start - noise) or smoothed.max() > max(start * 2, start + noise):
        return f"{format_number(smoothed.min())} to {format_number(smoothed.max())}"
    return ""
