"""Builds the run log's `step` records, and its `sample` records for a bounded number of completions."""

import math
from collections.abc import Callable
from typing import Any

from ..data.rollout import Rollout
from ..entropy_trend import StepMeasurement
from .runlog import Record

EVENLY_SPACED_SAMPLE_STEPS = 16
MAX_SAMPLE_TOKENS = 256
MAX_PROMPT_CHARACTERS = 600

type Decoder = Callable[[list[int]], str]
type Redactor = Callable[[Any], Any]  # removes secrets from every string in a JSON value


def should_log_samples(step: int, max_steps: int) -> bool:
    """Return True at evenly spaced steps, at `max_steps`, and at powers of two, which cover a run that stops early."""
    return step & (step - 1) == 0 or step % math.ceil(max_steps / EVENLY_SPACED_SAMPLE_STEPS) == 0 or step == max_steps


def decode_each_token(ids: list[int], decode: Decoder) -> list[str]:
    """Return one string per token of `ids`. A multi-token character is assigned to its last token."""
    texts, context_start, pending_start = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[context_start:end])
        if text.endswith("\ufffd") and end < len(ids) and end - pending_start < 4:
            texts.append("")
        else:
            texts.append(text[len(decode(ids[context_start:pending_start])) :])
            context_start, pending_start = pending_start, end
    return texts


def round_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Round `metrics` to six significant digits, and drop those that are not finite."""
    return {name: float(f"{value:.6g}") for name, value in metrics.items() if math.isfinite(value)}


def build_step_record(
    metrics: dict[str, float], measurement: StepMeasurement, non_finite: list[str], best_reward: float
) -> Record:
    """Return the `step` record from which `StepMeasurement.from_record` restores `measurement`."""
    record: Record = {"kind": "step", "metrics": round_metrics(metrics), **round_metrics({"best_reward": best_reward})}
    if measurement.standard_error is not None:
        record |= round_metrics({"error": measurement.standard_error}) | {"prompts": measurement.prompt_count}
    optional = round_metrics({"masked": measurement.masked_fraction}) | {"reused": measurement.reused}
    return record | {name: value for name, value in (optional | {"non_finite": non_finite}).items() if value}


def build_sample_records(rollouts: list[Rollout], decode: Decoder, redact: Redactor) -> list[Record]:
    """Return `sample` records for the newly sampled `rollouts` with the highest and the lowest advantage."""
    rollouts = [rollout for rollout in rollouts if len(rollout.loss_positions) and not rollout.is_replayed]
    rollouts.sort(key=lambda rollout: (rollout.advantage, rollout.row_id))
    return [_build_sample_record(rollout, decode, redact) for rollout in rollouts[-1:] + rollouts[:-1][:1]]


def _build_sample_record(rollout: Rollout, decode: Decoder, redact: Redactor) -> Record:
    ids = rollout.completion.tolist()
    tokens = decode_each_token(ids[:MAX_SAMPLE_TOKENS], decode)
    by_position = dict(zip(rollout.loss_positions.tolist(), rollout.token_stats_or_zeros[1].tolist(), strict=True))
    entropy = [by_position.get(position, math.nan) for position in range(len(tokens))]
    text = decode(ids)  # the entire completion, because a secret may span the `MAX_SAMPLE_TOKENS` boundary
    prompt, redacted_text = redact([decode(rollout.prompt.tolist()), text])
    if redacted_text != text:
        tokens, entropy = [redacted_text[: len("".join(tokens))]], [math.nan]
    return {
        "kind": "sample",
        "prompt": prompt[-MAX_PROMPT_CHARACTERS:],
        "advantage": rollout.advantage if math.isfinite(rollout.advantage) else None,
        "tokens": tokens,
        "entropy": [float(f"{value:.3g}") if math.isfinite(value) else None for value in entropy],
    }
