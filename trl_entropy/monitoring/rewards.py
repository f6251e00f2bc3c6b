"""Total and per-function rewards, and the fractions of training groups that are all incorrect or all correct."""

import math
from dataclasses import dataclass, field

import numpy as np

from ..data.generation import GenerationBatch

TOTAL = ""  # the column name of the weighted sum, which no reward function can have


def get_reward_columns(generation: GenerationBatch) -> dict[str, np.ndarray]:
    """Return the (completions,) total reward and, with several reward functions, each function's. None becomes NaN."""
    columns = {TOTAL: generation.total_rewards}
    names = generation.reward_names
    for index, name in enumerate(names if len(names) > 1 else ()):
        duplicates = names[:index].count(name)  # for example, two lambdas
        columns[f"{name}_{duplicates + 1}" if duplicates else name] = generation.rewards[:, index].astype(np.float64)
    return columns


@dataclass
class RewardRange:
    """The lowest and the highest reward of the run so far, by column. The highest defines a correct completion."""

    lowest: dict[str, float] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)

    def update_and_classify_groups(self, columns: dict[str, np.ndarray], group_size: int) -> dict[str, float]:
        """Extend the range by a generation batch's reward `columns`, and return its `all_wrong` and `all_right`.

        A zero-variance group is all correct if its reward is the highest so far, and all incorrect otherwise.
        """
        metrics = {}
        for name, rewards in columns.items():
            # Compare in float32, as TRL does. Use lists, because NumPy's overhead dominates on a small batch.
            groups = rewards.astype(np.float32).reshape(-1, group_size).tolist()
            groups = [list(filter(math.isfinite, group)) for group in groups]
            if not (ranges := [(min(group), max(group)) for group in groups if len(group) > 1]):
                continue
            minima, maxima = zip(*ranges, strict=True)
            lowest = self.lowest[name] = min(*minima, self.lowest.get(name, math.inf))
            highest = self.highest[name] = max(*maxima, self.highest.get(name, -math.inf))
            zero_variance_rewards = [low for low, high in ranges if low == high]
            # While the run has seen only one value, it counts as correct if it is positive.
            correct_count = zero_variance_rewards.count(highest) if lowest < highest or highest > 0 else 0
            prefix = "groups" if name == TOTAL else f"rewards/{name}"
            metrics[f"{prefix}/all_wrong"] = (len(zero_variance_rewards) - correct_count) / len(ranges)
            metrics[f"{prefix}/all_right"] = correct_count / len(ranges)
        return metrics
