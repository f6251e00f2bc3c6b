"""Attribute entropy to tokens and to completion positions, early and late in a group's runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..monitoring.runlog import POSITION_EDGES
from .runs import Run, Sample, TokenTotals

TOP_TOKEN_COUNT = 8
# Entropy has moved to formatting tokens if their late fraction of it reaches this, and grew by at least half of this.
FORMATTING_FRACTION = 0.4
# Text without a letter, digit or operator, or a tag such as <|im_end|> or </think>.
_FORMATTING_PATTERN = re.compile(r"(?:(?![=+<>^/])[\W_])+|\s*<[^<>\s]+>\s*")


class TokenContribution(NamedTuple):
    """The field names are keys of the JSON summary."""

    text: str
    share: float  # fraction of the period's total entropy
    mean_entropy: float


class PeriodAttribution(NamedTuple):
    """The first or the last tenth of equally weighted runs. The field names are keys of the JSON summary."""

    first_step: int
    last_step: int
    tokens: list[TokenContribution]  # the largest contributions
    formatting_share: float  # a lower bound, because a log lists only the tokens with the largest totals
    position_shares: list[float]  # one for each position bin


class EntropyAttribution(NamedTuple):
    periods: list[PeriodAttribution]  # early and late, or only early for a run that has just started
    from_samples: bool  # a version 1 log has no token totals, so its logged completions are used instead

    @property
    def moved_to_formatting(self) -> bool:
        early, late = self.periods[0].formatting_share, self.periods[-1].formatting_share
        return late >= FORMATTING_FRACTION and late - early >= FORMATTING_FRACTION / 2


def is_formatting_token(text: str) -> bool:
    # A token with an incomplete UTF-8 sequence decodes to the replacement character, which is not punctuation.
    return "\ufffd" not in text and bool(_FORMATTING_PATTERN.fullmatch(text))


def attribute_entropy(runs: Sequence[Run]) -> EntropyAttribution | None:
    """Attribute the entropy of the first and the last tenth of `runs`. Return None without per-token data."""
    from_samples = not any(run.token_totals for run in runs)
    early, late = [], []
    for run in runs:
        candidates = map(_sum_sample_entropy, run.samples) if from_samples else run.token_totals
        if records := [totals for totals in candidates if totals.entropy > 0]:
            start, end = records[0].step, records[-1].step
            early.append([totals for totals in records if totals.step <= max(start, end / 10)])
            if end > start:
                late.append([totals for totals in records if totals.step > max(start, end - end / 10)])
    periods = [_aggregate_period(totals_by_run) for totals_by_run in (early, late) if totals_by_run]
    return EntropyAttribution(periods, from_samples) if periods else None


def _sum_sample_entropy(sample: Sample) -> TokenTotals:
    top_tokens = [(text, 1, entropy) for text, entropy in sample.tokens if entropy is not None]
    entropies = np.array([entropy or 0.0 for _, entropy in sample.tokens])
    bins = np.searchsorted(POSITION_EDGES[1:], np.arange(len(entropies)), side="right")
    by_position = np.bincount(bins, entropies).tolist()
    return TokenTotals(sample.step, sample.step, float(entropies.sum()), top_tokens, by_position)


def _aggregate_period(totals_by_run: list[list[TokenTotals]]) -> PeriodAttribution:
    fractions: dict[str, float] = defaultdict(float)
    sums: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    position_fractions = np.zeros(max(len(totals.by_position) for records in totals_by_run for totals in records))
    for records in totals_by_run:
        weight = 1 / (len(totals_by_run) * sum(totals.entropy for totals in records))
        for totals in records:
            position_fractions[: len(totals.by_position)] += weight * np.array(totals.by_position)
            for text, count, entropy in totals.top_tokens:
                fractions[text] += weight * entropy
                sums[text] += entropy
                counts[text] += count
    top_tokens = sorted(fractions, key=fractions.__getitem__, reverse=True)[:TOP_TOKEN_COUNT]
    return PeriodAttribution(
        min(records[0].first_step for records in totals_by_run),
        max(records[-1].step for records in totals_by_run),
        [TokenContribution(text, fractions[text], sums[text] / max(1, counts[text])) for text in top_tokens],
        sum(fraction for text, fraction in fractions.items() if is_formatting_token(text)),
        position_fractions.tolist(),
    )


def compute_position_profiles(runs: Sequence[Run]) -> list[np.ndarray]:
    """Return the mean entropy per position bin (NaN if empty) over the first and the last tenth of `runs`."""
    if not (tables := [run.position_entropy.values for run in runs if run.position_entropy]):
        return []
    early = np.concatenate([table[: max(1, len(table) // 10)] for table in tables])
    late = np.concatenate([table[-max(1, len(table) // 10) :] for table in tables])
    periods = [early, late][: max(map(len, tables))]
    return [np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan) for rows in periods]
