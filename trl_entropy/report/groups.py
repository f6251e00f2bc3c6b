"""Group runs that differ only in their seed, and name each group by the options that distinguish it."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from .runs import Run

# A group whose formatted settings are longer than this is named after its directories.
MAX_NAME_LENGTH = 90
# TRL derives these options from others. A name omits them if one of their sources differs too.
_DERIVED_OPTIONS = {
    "generation_batch_size": {"per_device_train_batch_size", "steps_per_generation", "processes"},
    "steps_per_generation": {"gradient_accumulation_steps"},
}


@dataclass(eq=False)
class RunGroup:
    name: str
    runs: list[Run]
    settings: dict[str, Any] = field(default_factory=dict)  # the options that differ between groups

    @property
    def included_runs(self) -> list[Run]:
        """The runs in the group's results. Unfinished runs would bias the mean, so they count only if all are."""
        return [run for run in self.runs if not run.is_unfinished] or self.runs

    @property
    def settings_text(self) -> str:
        return ", ".join(f"{name}={_format_value(value)}" for name, value in self.settings.items())


def _format_value(value: Any) -> str:
    if isinstance(value, float):  # remove the rounding error of a product such as 3 * 5e-5
        value = float(f"{value:.12g}")
    return "+".join(map(_format_value, value)) if isinstance(value, list) else str(value)


def group_runs(runs: list[Run]) -> list[RunGroup]:
    """Group `runs` by config, in order of first appearance. A run without a logged config forms its own group."""
    runs_by_config: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        runs_by_config[run if run.config is None else json.dumps(run.config, sort_keys=True)].append(run)
    partitions = [part for same_config in runs_by_config.values() for part in _split_repeated_seeds(same_config)]
    partitions.sort(key=lambda part: runs.index(part[0]))
    groups = [RunGroup(_derive_group_name(part), sorted(part, key=lambda run: run.seed or 0)) for part in partitions]
    _assign_settings_and_names(groups)
    return groups


def select_baseline(groups: list[RunGroup]) -> RunGroup:
    """Return the group to compare the others with: one without an entropy option, or else the first.

    Among several candidates, select the first with the fewest settings that differ from the other groups' settings.
    """
    candidates = [group for group in groups if not group.runs[0].settings]
    others = [group.settings for group in groups if group not in candidates]

    def count_mismatches(group: RunGroup) -> int:
        return sum(group.settings.get(name) != other.get(name) for other in others for name in group.settings | other)

    return min(candidates, key=count_mismatches, default=groups[0])


def _split_repeated_seeds(runs: list[Run]) -> list[list[Run]]:
    """Partition `runs` by path if a seed repeats: with equal configs, they then differ in something not logged."""
    if len({run.seed for run in runs}) == len(runs):
        return [runs]
    runs_by_pattern = defaultdict(list)
    for run in runs:
        runs_by_pattern[_mask_seed(run.source, run.seed)].append(run)
    partitions = []
    for part in runs_by_pattern.values():
        partitions += [part] if len({run.seed for run in part}) == len(part) else [[run] for run in part]
    return partitions


def _mask_seed(path: str, seed: int | None) -> str:
    """Replace the last number in `path` that equals `seed` with an asterisk."""
    return re.sub(rf"(.*)(?<!\d)0*{seed}(?!\d)", r"\1*", path, count=1)


def _derive_group_name(runs: list[Run]) -> str:
    """Derive a name from the directory names of `runs`, such as `plain-*`."""
    if len(runs) == 1:
        return runs[0].name
    patterns = {_mask_seed(run.name, run.seed) for run in runs}
    return patterns.pop() if len(patterns) == 1 and patterns != {"*"} else f"{runs[0].name} and {len(runs) - 1} more"


def _assign_settings_and_names(groups: list[RunGroup]) -> None:
    """Set each group's `settings`, and use them as the name of a group of several runs if they are short and unique."""
    configs = [config for group in groups if (config := group.runs[0].config) is not None]
    differing = {name for config in configs for name in config if any(c.get(name) != config[name] for c in configs)}
    differing -= {name for name, sources in _DERIVED_OPTIONS.items() if sources & differing}
    entropy_options = {name for group in groups for name in group.runs[0].settings}
    names = []
    for group in groups:
        run = group.runs[0]
        distinguishing = {name: value for name, value in (run.config or {}).items() if name in differing}
        group.settings = run.settings if run.config is None or not differing else distinguishing
        is_plain_grpo = not run.settings and differing & entropy_options
        default_name = "plain GRPO" if is_plain_grpo else "default " + ", ".join(sorted(differing))
        names.append(group.settings_text if group.settings or not differing else default_name)
    for group, name in zip(groups, names, strict=True):
        if len(group.runs) > 1 and 0 < len(name) <= MAX_NAME_LENGTH and names.count(name) == 1:
            group.name = name
