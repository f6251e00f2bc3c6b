"""The entropy trend and the alarms, on synthetic measurements. `benchmarks/alarms.py` uses real sampling."""

import json
import math
import random

import pytest

from trl_entropy.entropy_trend import COLLAPSE_FRACTION, StepMeasurement, estimate_trend
from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.alarms import Alarms

from ..fixtures import VERSION_1_DIRECTORY

TARGET = {"entropy_control": "target"}


def sample_measurements(means, relative_std, seed=0):
    rng = random.Random(seed)
    return [StepMeasurement(rng.gammavariate(relative_std**-2, mean * relative_std**2)) for mean in means]


def collect_alarms(measurements, target=None, alarms=None, **options):
    alarms = alarms or Alarms()
    measurements = [value if isinstance(value, StepMeasurement) else StepMeasurement(value) for value in measurements]
    return [(name, step) for step, m in enumerate(measurements) for name in alarms.check_step(m, target, options)]


def get_names(raised):
    return [name for name, _ in raised]


@pytest.mark.parametrize(("mean", "relative_std"), [(3.0, 0.1), (0.5, 0.35), (0.03, 1.5)])
def test_stationary_noise_raises_no_alarm(mean, relative_std):
    assert sum(len(collect_alarms(sample_measurements([mean] * 100, relative_std, seed))) for seed in range(50)) <= 1


def test_start_entropy_averages_noise_but_not_a_decrease():
    starts = [estimate_trend(sample_measurements([0.03] * 300, 1.5, seed)).start for seed in range(10)]
    assert starts == pytest.approx([0.03] * 10, rel=0.4)
    assert estimate_trend(
        sample_measurements([3 * 0.8 ** min(step, 15) for step in range(3000)], 0.05)
    ).start == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize(("decay", "prompts"), [(0.99, 1), (0.9, 1), (0.8, 1), (0.7, 2), (0.5, 4)])
def test_collapse_alarm_fires_once_above_a_fifth_of_start(decay, prompts):
    error = 0.1 if prompts > 1 else None
    ((name, step),) = collect_alarms([StepMeasurement(3 * decay**step, error, prompts) for step in range(300)])
    assert name == "collapse" and 0.2 < decay**step < COLLAPSE_FRACTION


def test_one_step_is_significant_with_many_prompts():
    steps = [3.0, 2.9, 0.9]
    assert collect_alarms([StepMeasurement(entropy, 0.05, 16) for entropy in steps]) == [("collapse", 2)]
    assert collect_alarms(steps) == []


def test_single_outlier_prompt_raises_no_alarm():
    assert collect_alarms([3] * 20 + [0.01] + [3] * 20 + [9] + [3] * 20) == []


def test_reused_batch_counts_as_one_sample():
    batches = [3] * 10 + [0.1] + [3] * 5
    assert collect_alarms([StepMeasurement(entropy, reused=use > 0) for entropy in batches for use in range(4)]) == []
    assert get_names(collect_alarms([entropy for entropy in batches for _ in range(4)])) == ["collapse"]


def test_explosion_requires_relative_and_absolute_increase():
    assert get_names(collect_alarms([1.1**step for step in range(20)])) == ["runaway"]
    assert collect_alarms([0.05] * 100 + [0.4] * 100) == collect_alarms([3] * 100 + [5] * 100) == []


@pytest.mark.parametrize(("end", "expected"), [(0.21, []), (0.22, []), (0.1, ["collapse"])])
def test_collapse_threshold_is_independent_of_controller(end, expected):
    measurements = [StepMeasurement(max(end, 0.47 * 0.95**step), 0.005, 32) for step in range(80)]
    assert (
        get_names(collect_alarms(measurements))
        == get_names(collect_alarms(measurements, end, entropy_target=end, **TARGET))
        == expected
    )
    assert estimate_trend(measurements).collapsed == bool(expected)


def test_controller_gets_grace_period_after_sudden_drop():
    sudden_drop = [2.9, 2.9, 2.6, 1.7, 1.4, 1.1, 0.8, 0.5, 0.7, 0.5, 0.5]
    assert get_names(collect_alarms(sudden_drop)) == ["collapse"]
    assert collect_alarms([*sudden_drop, 1.3, 1.3, 1.5, 1.5], 1.5, **TARGET) == []
    assert get_names(collect_alarms(sudden_drop + [0.3] * 5, 1.5, **TARGET)) == ["collapse"]


def test_tracking_a_decreasing_target_raises_no_alarm():
    decreasing = [max(0.2, 3 * 0.9**step) for step in range(60)]
    assert collect_alarms(decreasing, 0.2, entropy_target_final=0.2, **TARGET) == []
    assert get_names(collect_alarms(decreasing, 1.0, entropy_target_final=1.0, **TARGET)) == ["collapse"]


@pytest.mark.parametrize(
    ("floors", "expected"),
    [
        ([3.0], ["collapse"]),
        ([0.6], []),  # entropy is at half of it
        ([0.0] * 9 + [3.0], []),  # one prompt per step, and one in ten is still unsolved
        ([0.0, 3.0], ["collapse"]),
    ],
)
def test_auto_collapse_requires_entropy_far_below_floors(floors, expected):
    alarms, raised = Alarms(), []
    for step in range(120):
        alarms = Alarms.from_state_dict(json.loads(json.dumps(alarms.state_dict())))
        measurement = StepMeasurement(max(0.3, 3 * 0.9**step))
        raised += alarms.check_step(measurement, floors[step % len(floors)], {"entropy_control": "auto"})
    assert raised == expected


def test_auto_ignores_insignificant_floors():
    assert collect_alarms([max(0.005, 3 * 0.8**step) for step in range(200)], 0.1, entropy_control="auto") == []


def test_alarm_repeats_only_after_recovery():
    assert get_names(collect_alarms([3] * 20 + ([0.3] * 20 + [3] * 150) * 2)) == ["collapse"] * 2
    assert get_names(collect_alarms([3] * 20 + ([0.3] * 20 + [1.5] * 150) * 2)) == ["collapse"]


def test_state_is_bounded_and_resumes_exactly():
    measurements = sample_measurements([2] * 1000 + [0.3] * 100, 0.3)
    uninterrupted, resumed = Alarms(), Alarms()
    expected = collect_alarms(measurements, alarms=uninterrupted)
    for part in (measurements[:7], measurements[7:990], measurements[990:]):
        saved = json.dumps(resumed.state_dict())
        resumed = Alarms.from_state_dict(json.loads(saved))
        raised = collect_alarms(part, alarms=resumed)
    assert resumed == uninterrupted and len(saved) < 6000 and get_names(raised) == get_names(expected) == ["collapse"]
    assert uninterrupted.trend_estimator.get_trend() == estimate_trend(measurements)


@pytest.mark.parametrize("recent", [[3.0, 2.9, 3.0], [2.0] * 9])
@pytest.mark.parametrize(("raised", "expected"), [([], ["collapse"]), (["collapse"], [])])
def test_version_1_state_is_restored(recent, raised, expected):
    alarms = Alarms.from_state_dict({"start": 3.0, "recent": recent, "raised": raised})
    assert alarms.trend_estimator.get_trend().start == 3.0
    assert get_names(collect_alarms([0.5] * 10, alarms=alarms)) == expected


def test_collapse_is_detected_in_version_1_log():
    records = runlog.read(VERSION_1_DIRECTORY / "log-plain" / runlog.FILE_NAME)
    measurements = [StepMeasurement.from_record(record) for record in records if record["kind"] == "step"]
    trend = estimate_trend(measurements)
    assert trend.collapsed and trend.start == pytest.approx(3.7, rel=0.03) and runlog.get_status(records) is None
    ((_, index),) = collect_alarms(measurements)
    assert measurements[index].entropy > trend.start / 5


def test_version_1_records_imply_masking_and_nan_by_missing_metrics():
    assert estimate_trend(
        [StepMeasurement.from_record({"metrics": {"entropy_coef": 0, "policy_loss": 0}})] * 5
    ).truncated
    assert estimate_trend([StepMeasurement.from_record({"metrics": {"entropy_coef": 0}})]).non_finite
    assert estimate_trend([StepMeasurement.from_record({"metrics": {"entropy": math.nan}})]).non_finite
    assert not estimate_trend([StepMeasurement.from_record({"metrics": {"reward": 1}})] * 5).truncated


def test_constant_zero_entropy_sets_no_flag():
    assert estimate_trend([StepMeasurement(0.0, 0.0, 4)] * 50)[:6] == (0, 0, False, False, False, False)
