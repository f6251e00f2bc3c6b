"""Measure the report's CPU time on many long runs, and the coverage of its confidence interval.

python -m benchmarks.report [--keep DIRECTORY]
"""

import resource
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.pass_at_k import compute_pass_at_k
from trl_entropy.report.intervals import estimate_difference

from .measure import print_row

# Options, the fraction of its entropy that a run retains, and the increase of its held-out logits.
SETTINGS: list[tuple[dict[str, Any], float, float]] = [
    ({}, 0.02, 2.0),
    ({"entropy_control": "target"}, 0.5, 3.4),
    ({"entropy_control": "auto"}, 0.3, 2.6),
    ({"clip_cov_ratio": 0.0002}, 0.08, 2.2),
]
WORDS = [" the", " a", " so", " we", " is", " 7", " 12", " then", " Wait", " x", " =", ",", ".", "\n\n", "<|im_end|>"]
NOISE_METRICS = ("entropy/p50", "entropy/p99", "entropy_loss", "policy_loss", "entropy/covariance")


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def _make_step_record(
    rng: np.random.Generator, entropy: float, reward: float, settings: dict[str, Any], progress: float
) -> runlog.Record:
    entropy *= rng.lognormal(0, 0.15)
    determinism = np.exp(-2 * entropy)
    metrics = {
        "entropy": entropy,
        "entropy/p10": entropy / 8,
        "entropy/p90": entropy * 2.2,
        "entropy/near_deterministic": determinism,
        "entropy/positive_advantage": entropy * 0.9,
        "entropy/negative_advantage": entropy * 1.2,
        "entropy_coef": 0.0,
        "reward": rng.binomial(32, reward) / 32,
        "completions/distinct_ratio": 1 - 0.8 * determinism,
        "completions/clipped_ratio": rng.binomial(32, 0.05) / 32,
        "groups/all_wrong": rng.binomial(8, determinism * (1 - reward)) / 8,
        "groups/all_right": rng.binomial(8, determinism * reward) / 8,
        **dict(zip(NOISE_METRICS, entropy * rng.normal(0.05, 0.05, len(NOISE_METRICS)), strict=True)),
    }
    if settings.get("entropy_control") == "target":
        metrics |= {"entropy/target": 1.1, "entropy/control": rng.normal(0.2, 0.2)}
    elif settings.get("entropy_control") == "auto":
        floor = 2.2 * (1 - metrics["reward"]) * min(1.0, 2 * (1 - progress))
        metrics |= {"entropy/target": floor, "entropy/control": 0.0, "entropy_coef": 0.1 * max(0.0, floor - entropy)}
    return {
        "kind": "step",
        "metrics": {name: float(f"{value:.6g}") for name, value in metrics.items()},
        "histogram": (50 * np.histogram(rng.exponential(entropy, 400), [*runlog.ENTROPY_EDGES, np.inf])[0]).tolist(),
        "by_position": (entropy * np.linspace(1.6, 0.6, 18) * rng.lognormal(0, 0.1, 18)).round(4).tolist(),
        "best_reward": 1.0,
        "prompts": 8,
        "error": round(0.15 * entropy, 5),
    }


def _make_token_records(rng: np.random.Generator, entropy: float, first_step: int) -> list[runlog.Record]:
    sums = entropy * rng.lognormal(5, 0.6, len(WORDS))
    top = [[WORDS[index], 300, round(sums[index], 2)] for index in np.argsort(-sums)]
    positions = [[500, round(fraction * 2 * sums.sum(), 2)] for fraction in rng.dirichlet(np.geomspace(5, 200, 18))]
    totals = {"first_step": first_step, "count": 9000, "entropy": 2 * sums.sum(), "top": top, "positions": positions}
    samples = [
        {
            "kind": "sample",
            "prompt": "Find the smallest multiple of 7 above 80.",
            "advantage": advantage,
            "tokens": rng.choice(WORDS[:-1], 256).tolist(),
            "entropy": rng.exponential(entropy, 256).round(3).tolist(),
        }
        for advantage in (1.2, -0.8)
    ]
    return [{"kind": "tokens", **totals}, *samples]


def write_run(directory: Path, setting: int, seed: int, steps: int = 3000, prompts: int = 500) -> Path:
    """Write a synthetic log the size of a long reasoning run's: 31 evaluations with 8 samples per prompt."""
    settings, retained_fraction, gain = SETTINGS[setting]
    rng = np.random.default_rng([setting, seed])
    gain += rng.normal(0, 0.3)
    retained_fraction *= rng.lognormal(0, 0.03 if "entropy_control" in settings else 0.3)
    difficulty = np.random.default_rng(0).normal(-2.5, 1.5, prompts)
    records, first_step = [], 1
    for step in range(steps + 1):
        learned_fraction = 1 - np.exp(-7 * step / steps)
        entropy = 2.2 * (retained_fraction + (1 - retained_fraction) * (1 - learned_fraction))
        # Lower entropy moves each prompt's success probability toward 0 or 1.
        probabilities = _sigmoid((difficulty + gain * learned_fraction) * (2.2 / entropy) ** 0.7)
        step_records = [_make_step_record(rng, entropy, probabilities.mean(), settings, step / steps)] if step else []
        if step and (step & (step - 1) == 0 or step % (steps // 15) == 0):
            step_records += _make_token_records(rng, entropy, first_step)
            first_step = step + 1
        if step % (steps // 30) == 0:
            rewards = (rng.random((prompts, 8)) < probabilities[:, None]).astype(float)
            metrics = {f"pass@{k}": value for k, value in compute_pass_at_k(rewards).items()}
            metrics |= {"reward": rewards.mean(), "entropy": entropy}
            keys = [f"{index:012x}" for index in range(prompts)]
            step_records.append(
                {"kind": "eval", "name": "eval", "metrics": metrics, "prompts": keys, "rewards": rewards.tolist()}
            )
        records += [record | {"step": step} for record in step_records]
    header = {"step": 0, "model": "synthetic", "settings": settings, "config": settings, "seed": seed}
    runlog.start(directory / runlog.FILE_NAME, header | {"max_steps": steps})
    runlog.append(directory / runlog.FILE_NAME, [*records, {"kind": "end", "step": steps, "status": "finished"}])
    return directory


def measure_report_seconds(runs: list[Path], directory: Path) -> float:
    """Return the CPU time of `trl-entropy report` on `runs`, including interpreter startup."""
    outputs = ["--output", directory / "report.html", "--json", directory / "report.json"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "trl_entropy", "report", *runs, *outputs], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


SeedEffectSampler = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


class Scenario(NamedTuple):
    """A model of a prompt's success probability, in logits: each group's seed effect plus the prompt effects."""

    baseline: SeedEffectSampler
    other: SeedEffectSampler
    prompt_effect_std: float = 0.5  # the standard deviation of a prompt's effect within one group


def _make_normal_sampler(mean: float, std: float) -> SeedEffectSampler:
    return lambda rng, shape: rng.normal(mean, std, shape)


def _sample_with_failures(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(1, 0.25, shape) - 3 * (rng.random(shape) < 0.2)


SCENARIOS = {
    "Seeds vary alike": Scenario(_make_normal_sampler(0, 0.5), _make_normal_sampler(1, 0.5)),
    "One group's seeds vary ten times as much": Scenario(_make_normal_sampler(0, 1), _make_normal_sampler(1, 0.1)),
    "Only the prompts matter": Scenario(_make_normal_sampler(0, 0), _make_normal_sampler(1, 0), prompt_effect_std=1.5),
    "Few prompts are ever solved": Scenario(_make_normal_sampler(-5, 0.7), _make_normal_sampler(-4, 0.7)),
    "One group is near 100%": Scenario(_make_normal_sampler(0, 0.3), _make_normal_sampler(4, 1)),
    "One group has a long tail of bad seeds": Scenario(
        lambda rng, shape: 1 - rng.exponential(1, shape), _make_normal_sampler(1, 0.2)
    ),
    "One seed in five fails, in both groups": Scenario(_sample_with_failures, _sample_with_failures),
    "One seed in five fails, in one group": Scenario(_sample_with_failures, _make_normal_sampler(1, 0.25)),
}


def simulate_coverage(scenario: Scenario, seeds: tuple[int, int], trials: int, prompts: int = 64) -> float:
    """Return the fraction of `trials` whose interval contains the true pass@1 difference, at 8 samples per prompt."""
    rng = np.random.default_rng(1)

    def sample_probabilities(count: int, sizes: tuple[int, int], width: int) -> list[np.ndarray]:
        difficulty = rng.normal(0, 1.5, (count, 1, width))
        return [
            _sigmoid(
                difficulty
                + effects(rng, (count, size, 1))
                + rng.normal(0, scenario.prompt_effect_std, (count, 1, width))
                + rng.normal(0, 1, (count, size, width))
            )
            for effects, size in zip((scenario.other, scenario.baseline), sizes, strict=True)
        ]

    other, baseline = sample_probabilities(300_000, (1, 1), 1)
    true_difference = other.mean() - baseline.mean()
    scores = [rng.binomial(8, table) / 8 for table in sample_probabilities(trials, seeds, prompts)]
    differences = map(estimate_difference, *scores)
    return sum(item.low <= true_difference <= item.high for item in differences) / trials


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the runs and their report here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = args.keep or Path(temporary)
        runs = [write_run(directory / f"run{kind}-seed{seed}", kind, seed) for kind in range(4) for seed in range(5)]
        megabytes = sum((run / runlog.FILE_NAME).stat().st_size for run in runs) / 1e6
        times = ", ".join(f"{measure_report_seconds(runs, directory):.1f}" for _ in range(3))
        print(f"20 runs of 3,000 steps ({megabytes:.0f} MB of logs): {times} s of CPU time\n")
    sizes = [(2, 2), (3, 3), (4, 4), (5, 5), (5, 2), (10, 10)]
    print_row("Coverage, by seeds", *(f"{left} and {right}" for left, right in sizes), header=True)
    for name, scenario in SCENARIOS.items():
        print_row(name, *(f"{simulate_coverage(scenario, seeds, 4000):.0%}" for seeds in sizes))


if __name__ == "__main__":
    main()
