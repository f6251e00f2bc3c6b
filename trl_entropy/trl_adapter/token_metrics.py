"""Conversion of TRL's per-micro-batch token means to means over the tokens of the optimizer step."""

from collections import Counter

TOKEN_METRICS = ("entropy", "kl")
# With sequence-level importance sampling these are means over sequences, and need no conversion.
CLIP_METRICS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")


class TokenMetricAverager:
    """Reads the values that TRL appends to `logged_metrics`. They stay until the step ends, or `log` clears them."""

    def __init__(self, logged_metrics: dict[str, list[float]], importance_sampling_level: str) -> None:
        self._logged_metrics = logged_metrics
        self._names = TOKEN_METRICS + (CLIP_METRICS if importance_sampling_level == "token" else ())
        self._start_lengths: dict[str, int] = {}
        self._value_counts: Counter[str] = Counter()
        # Every rank must all-reduce the same keys, even if `log` has cleared the lists on only one.
        self.sums = {f"{name}/{part}": 0.0 for name in TOKEN_METRICS + CLIP_METRICS for part in ("sum", "weight")}

    def start_micro_batch(self) -> None:
        self._start_lengths = {name: len(self._logged_metrics.get(name, ())) for name in self._names}

    def end_micro_batch(self, token_weight: float) -> None:
        """Add the values logged since `start_micro_batch` to `sums`, weighted by `token_weight`."""
        for name, start in self._start_lengths.items():
            if values := self._logged_metrics.get(name, [])[start:]:
                self._value_counts[name] += len(values)
                self.sums[f"{name}/sum"] += token_weight * sum(values) / len(values)
                self.sums[f"{name}/weight"] += token_weight

    def replace_logged_values(self, totals: dict[str, float]) -> None:
        """Replace the values of the micro-batches with one mean from `totals`, the all-reduced `sums`."""
        for name, count in self._value_counts.items():
            values = self._logged_metrics.pop(name, [])[:-count]
            if name != "entropy":  # the monitor logs it, over the fresh tokens only
                values.append(totals[f"{name}/sum"] / (totals[f"{name}/weight"] or 1))
            if values:
                self._logged_metrics[name] = values
