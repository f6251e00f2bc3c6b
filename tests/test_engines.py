"""Two ranks under each real distributed backend give the one-process result."""

import importlib.util
import math

import pytest
import torch

from tests.support.ranks import run_on_two_ranks

from .support import reference
from .support.scenarios import (
    ALL_METHODS,
    COMPILED_SCENARIOS,
    SCENARIOS,
    UNEVEN,
    add_scenario_adapter,
    make_base_model,
    make_reference_model,
)
from .support.training import compute_max_relative_error, get_logged_values, get_replay_buffer_ids, make_trainer

pytestmark = pytest.mark.engines


BACKENDS = ["ddp", "fsdp2", "zero2", "zero3", "tp"]


def run_worker(backend, directory, *args):
    assert not backend.startswith("zero") or importlib.util.find_spec("deepspeed"), "run `make test-engines`"
    for name in SCENARIOS:
        make_base_model(name).save_pretrained(directory / "models" / name)
    make_reference_model().save_pretrained(directory / "models/reference")
    run_on_two_ranks("tests.support.distributed_worker", backend, directory, *args)
    return backend, directory, [torch.load(directory / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module", params=BACKENDS)
def launch(request, tmp_path_factory):
    return run_worker(request.param, tmp_path_factory.mktemp(request.param))


def make_initial_model(name):
    model = make_base_model(name)
    torch.manual_seed(0)
    return add_scenario_adapter(name, model)


def compute_weight_change(initial_model, weights):
    return {name: p.detach() - weights[name] for name, p in initial_model.named_parameters() if p.requires_grad}


def get_values_from_log(log, name):
    return [entry[name] for entry in log if name in entry]


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in ("auto", "refill", "everything")])
def test_gradients_and_metrics_equal_float64(launch, name):
    backend, _, ranks = launch
    _, rollouts, options = SCENARIOS[name]
    rollouts = rollouts[:8] if name == "rank-without-tokens" else rollouts
    initial_model, terms = (
        make_initial_model(name),
        {key: options[key] for key in options.keys() & {"entropy_coef", "beta"}},
    )
    if name == "kl":
        terms["ref"] = reference.compute_logprobs_and_entropy(
            reference.copy_to_float64(make_reference_model()), rollouts
        )[0].detach()
    expected = reference.compute_objective(reference.copy_to_float64(initial_model), rollouts, **terms)
    for results in ranks:
        result = results[name]
        assert (
            compute_max_relative_error(compute_weight_change(initial_model, result["weights"]), expected.gradients)
            < 1e-4
        )
        assert {key: result["log"][0][key] for key in expected.metrics} == pytest.approx(
            expected.metrics, rel=1e-4, abs=1e-6
        )
        assert result["log"][0]["entropy/p50"] == pytest.approx(expected.entropy.quantile(0.5).item(), rel=1.1e-3)
        assert result["backend"] == backend and result["sharded_head"] == (backend == "tp")
        assert result["fast"] or name == "rank-padded"


@pytest.mark.compiled
@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_gradients_equal_float64(backend, tmp_path):
    _, _, ranks = run_worker(backend, tmp_path, "compiled")
    for name in COMPILED_SCENARIOS:
        initial_model, (_, rollouts, options) = make_initial_model(name), SCENARIOS[name]
        expected = reference.compute_objective(reference.copy_to_float64(initial_model), rollouts, **options)
        for results in ranks:
            assert (
                compute_max_relative_error(
                    compute_weight_change(initial_model, results[name]["weights"]), expected.gradients
                )
                < 1e-4
            )
            # ZeRO-3 gathers weights in hooks inside the layers, which therefore stay eager.
            assert bool(results[name]["compiled_calls"]) == (backend != "zero3")


def test_limited_memory_recomputes_only_some_layers(launch):
    for results in launch[2]:
        calls = results["limited-memory"]["calls_of_each_layer"]
        assert len(calls) == 16 and min(calls) < max(calls)


def test_all_methods_match_one_process(launch, tmp_path):
    ranks = launch[2]
    single_process = make_trainer(make_initial_model("everything"), SCENARIOS["everything"][1], tmp_path, **ALL_METHODS)
    single_process.train()
    expected = compute_weight_change(make_initial_model("everything"), dict(single_process.model.state_dict()))
    first, second = (results["everything"] for results in ranks)
    assert first["controller"] == second["controller"]
    assert first["replay"] == second["replay"] == get_replay_buffer_ids(single_process)
    assert (
        compute_max_relative_error(compute_weight_change(make_initial_model("everything"), first["weights"]), expected)
        < 1e-4
    )
    names = ["entropy", "entropy_coef", "top_entropy/tokens", "clip_cov/tokens", "kl_cov/tokens", "replay/token_share"]
    for name in [*names, "completions/distinct_ratio", "eval_entropy"]:
        assert any(get_logged_values(single_process, name))
        assert get_values_from_log(first["log"], name) == pytest.approx(
            get_logged_values(single_process, name), rel=1e-4
        ), name


def test_work_is_balanced_across_ranks_in_each_forward(launch):
    backend, _, ranks = launch
    first, second = (results["uneven"]["calls"] for results in ranks)
    assert [has_gradient for has_gradient, _ in first] == [has_gradient for has_gradient, _ in second]
    assert all(abs(one - other) <= 0.15 * max(one, other) for (_, one), (_, other) in zip(first, second, strict=True))
    copies = 2 if backend == "tp" else 1
    for has_gradient, rows in ((True, UNEVEN[:8]), (False, UNEVEN[8:])):
        tokens = sum(count for is_grad_enabled, count in first + second if is_grad_enabled == has_gradient)
        assert tokens == copies * sum(len(row.completion) for row in rows)
    assert backend.startswith("zero") or all(count for _, count in first)  # only DeepSpeed needs calls without work


def test_backend_specific_scenarios(launch):
    backend, _, ranks = launch
    if backend == "ddp":  # rollouts that change ranks are weighted as in TRL's own micro-batches
        assert (
            compute_max_relative_error(
                *(
                    compute_weight_change(make_initial_model("uneven"), ranks[0]["bnpo", upstream])
                    for upstream in (False, True)
                )
            )
            < 1e-4
        )
        short, long = ranks[0]["bytes"]
        assert short > 0 and long - short < 8 * 190  # less than a byte for each added token of a rank
    elif backend == "fsdp2":
        assert 0 < get_values_from_log(ranks[0]["half"], "grad_norm")[0] < math.inf
        # The first micro-batch allocates unsharded gradients, which the later ones accumulate into. The
        # tolerance is for the output layer, which the parity check leaves gathered.
        model_bytes, (first, second, _) = ranks[0]["pending_bytes"]
        assert first - second == pytest.approx(model_bytes, rel=0.02) and second > model_bytes / 2
    else:
        pytest.skip("this backend has no specific scenario")


@pytest.mark.parametrize("scenario", ["auto", "refill"])
def test_auto_equals_one_process(launch, scenario, tmp_path):
    _, rollouts, options = SCENARIOS[scenario]
    single_process = make_trainer(make_initial_model(scenario), rollouts, tmp_path, **options)
    single_process.train()
    expected = compute_weight_change(make_initial_model(scenario), dict(single_process.model.state_dict()))
    for results in launch[2]:
        assert (
            compute_max_relative_error(
                compute_weight_change(make_initial_model(scenario), results[scenario]["weights"]), expected
            )
            < 1e-4
        )
        for name in ("entropy", "entropy_coef", "entropy_loss", "entropy/target"):
            assert any(get_logged_values(single_process, name))
            assert get_values_from_log(results[scenario]["log"], name) == pytest.approx(
                get_logged_values(single_process, name), rel=1e-4
            ), name


def test_resuming_is_exact(launch):
    for results in launch[2]:
        torch.testing.assert_close(results["resumed"]["weights"], results["everything"]["weights"], rtol=0, atol=0)
        assert results["resumed"]["controller"] == results["everything"]["controller"]


def test_generation_logs_equal_entropy_on_all_ranks(launch):
    first, second = (get_values_from_log(results["sampling"]["log"], "entropy") for results in launch[2])
    assert len(first) == 2 and first == second


def test_resuming_on_one_process_keeps_the_controller_and_the_buffer(launch, tmp_path, caplog):
    backend, directory, ranks = launch
    if backend != "ddp":
        pytest.skip("a sharded checkpoint needs its backend's converter")
    trainer = make_trainer(
        make_initial_model("everything"), SCENARIOS["everything"][1], tmp_path, **ALL_METHODS | {"max_steps": 4}
    )
    trainer.train(resume_from_checkpoint=str(directory / "everything/checkpoint-3"))
    for name in ("entropy/control", "replay/size"):
        assert get_logged_values(trainer, name)[3] == get_values_from_log(ranks[0]["everything"]["log"], name)[3]
    assert "rollouts in progress" in caplog.text
