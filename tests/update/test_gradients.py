"""Gradients and losses through `train()`, compared with the float64 reference and with upstream TRL."""

import pytest
import torch

from ..support import reference
from ..support.models import EOS_TOKEN_ID, PAD_TOKEN_ID, make_tiny_model
from ..support.training import (
    FixedRollout,
    compute_max_relative_error,
    get_logged_values,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]


def assert_matches_reference(trainer, gradients, expected, step=0):
    assert compute_max_relative_error(gradients[step], expected.gradients) < 1e-4
    assert {name: get_logged_values(trainer, name)[step] for name in expected.metrics} == pytest.approx(
        expected.metrics, rel=1e-4, abs=1e-6
    )
    assert get_logged_values(trainer, "entropy/p50")[step] == pytest.approx(
        expected.entropy.quantile(0.5).item(), rel=1.1e-3
    )


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("batch", "accumulation"), [(16, 1), (4, 4), (1, 16)])
def test_gradient_is_independent_of_micro_batch_split(batch, accumulation, pack, tmp_path, device):
    model, rollouts, options = make_tiny_model(), make_rollouts(), {"entropy_coef": 0.3, "temperature": 0.7}
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts, **options)
    split = {"batch": batch, "accumulation": accumulation, "pack_sequences": pack, "use_cpu": device.type == "cpu"}
    trainer = make_trainer(model, rollouts, tmp_path, **split, **options)
    assert_matches_reference(trainer, train_and_record_gradients(trainer), expected)
    assert get_logged_values(trainer, "entropy_coef") == [0.3]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_as_accurate_as_upstream(precision, tmp_path, device):
    if precision == "fp16" and device.type == "cpu":
        pytest.skip("accelerate has no fp16 mixed precision on a CPU")
    rollouts, errors = make_rollouts(), []
    expected = reference.compute_objective(
        reference.copy_to_float64(make_tiny_model()), rollouts, entropy_coef=0.1
    ).gradients
    for is_upstream in (False, True):
        options = {precision: True, "entropy_coef": 0.1, "use_cpu": device.type == "cpu", "max_grad_norm": 1e9}
        trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, is_upstream, **options)
        if trainer.accelerator.scaler:
            trainer.accelerator.scaler._init_scale = 256.0  # the default scale overflows in the first steps by design
        errors.append(compute_max_relative_error(train_and_record_gradients(trainer)[0], expected))
    assert 1e-4 < errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("variant", ["on-policy", "kl-and-reuse", "sequence-level"])
def test_gradient_matches_upstream_without_entropy_options(loss_type, variant, tmp_path):
    make_tiny_model(seed=1).save_pretrained(tmp_path / "reference")
    options = {
        "on-policy": {"max_steps": 1},
        "kl-and-reuse": {"beta": 0.05, "num_iterations": 2, "max_steps": 2},
        "sequence-level": {"importance_sampling_level": "sequence", "steps_per_generation": 4, "max_steps": 2},
    }[variant]
    options |= {"batch": 4, "accumulation": 2 if variant == "sequence-level" else 4, "learning_rate": 1e-3}
    rollouts, runs = make_rollouts(zero_variance_groups=[2], completion=(2, 110)), []
    for is_upstream in (False, True):
        model = make_tiny_model()
        model.config.name_or_path = str(tmp_path / "reference")
        trainer = make_trainer(model, rollouts, tmp_path, is_upstream, loss_type=loss_type, **options)
        runs.append(
            (train_and_record_gradients(trainer), get_logged_values(trainer, "loss"), set(trainer.state.log_history[0]))
        )
    (plugin_gradients, plugin_loss, plugin_metric_names), (upstream_gradients, upstream_loss, upstream_metric_names) = (
        runs
    )
    assert max(map(compute_max_relative_error, plugin_gradients, upstream_gradients)) < 1e-4
    assert plugin_loss == pytest.approx(upstream_loss, rel=1e-4, abs=1e-4)
    assert plugin_metric_names >= upstream_metric_names


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("beta", [0.0, 0.05])
def test_entropy_bonus_adds_exactly_its_term_to_loss_and_gradient(loss_type, beta, tmp_path):
    make_tiny_model(seed=1).save_pretrained(tmp_path / "reference")
    rollouts, runs = make_rollouts(), []
    for coef in (0.0, 2.0):
        model = make_tiny_model()
        model.config.name_or_path = str(tmp_path / "reference")
        options = {"batch": 4, "accumulation": 4, "loss_type": loss_type, "beta": beta, "entropy_coef": coef}
        trainer = make_trainer(model, rollouts, tmp_path, **options)
        runs.append((train_and_record_gradients(trainer)[0], trainer.state.log_history[0]))
    (baseline_gradients, baseline_log), (bonus_gradients, bonus_log) = runs
    expected = reference.compute_objective(
        reference.copy_to_float64(make_tiny_model()), rollouts, advantages=torch.zeros(16), entropy_coef=2.0
    )
    assert (
        compute_max_relative_error(
            bonus_gradients, {name: baseline_gradients[name] + expected.gradients[name] for name in baseline_gradients}
        )
        < 1e-4
    )
    assert bonus_log["loss"] - baseline_log["loss"] == pytest.approx(-2 * expected.metrics["entropy"], rel=1e-4)
    assert bonus_log["policy_loss"] == pytest.approx(baseline_log["loss"], abs=1e-6)
    assert bonus_log["loss"] == pytest.approx(bonus_log["policy_loss"] + bonus_log["entropy_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "groups_per_step"),
    [
        ({"steps_per_generation": 1, "accumulation": 4}, [[0, 1, 2, 3]]),
        ({"steps_per_generation": 1, "accumulation": 3}, [[0, 1, 2], [3]]),  # a short last step
        ({"steps_per_generation": 2, "accumulation": 2, "num_iterations": 2}, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ({"steps_per_generation": 1, "accumulation": 3, "num_iterations": 2}, [[0, 0, 1], [1, 2, 2], [3, 3]]),
    ],
)
def test_entropy_bonus_is_averaged_over_optimizer_step(options, groups_per_step, tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts(zero_variance_groups=range(4))
    reference_model = reference.copy_to_float64(model)
    options |= {"batch": 4, "entropy_coef": 0.1, "max_steps": -1, "num_train_epochs": 1, "learning_rate": 0.1}
    trainer = make_trainer(model, rollouts, tmp_path, **options)
    gradients = train_and_record_gradients(trainer)
    assert len(gradients) == len(groups_per_step)
    for step, groups in enumerate(groups_per_step):
        step_rollouts = [rollout for group in groups for rollout in rollouts[4 * group : 4 * group + 4]]
        expected = reference.compute_objective(reference_model, step_rollouts, entropy_coef=0.1)
        assert_matches_reference(trainer, gradients, expected, step)
        reference.apply_sgd_step(reference_model, expected.gradients, 0.1)


def test_generation_batch_spanning_two_steps_is_independent_of_split(tmp_path):
    options = {"entropy_coef": 0.1, "max_steps": 2, "learning_rate": 0.01, "generation_batch_size": 16}
    runs = [
        train_and_record_gradients(
            make_trainer(
                make_tiny_model(),
                make_rollouts(),
                tmp_path,
                is_upstream,
                batch=batch,
                accumulation=8 // batch,
                **options,
            )
        )
        for is_upstream, batch in ((True, 8), (False, 2))  # upstream's bonus is exact without accumulation
    ]
    assert max(map(compute_max_relative_error, *runs)) < 1e-4


def test_kl_term_matches_float64_reference(tmp_path):
    (kl_model := make_tiny_model(initializer_range=0.2)).save_pretrained(tmp_path / "reference")
    model, rollouts = make_tiny_model(), make_rollouts(zero_variance_groups=[0])
    ref = reference.compute_logprobs_and_entropy(reference.copy_to_float64(kl_model), rollouts)[0].detach()
    expected = reference.compute_objective(
        reference.copy_to_float64(model), rollouts, ref=ref, beta=0.2, entropy_coef=0.1
    )
    model.config.name_or_path = str(tmp_path / "reference")
    trainer = make_trainer(model, rollouts, tmp_path, batch=2, accumulation=8, beta=0.2, entropy_coef=0.1)
    assert_matches_reference(trainer, train_and_record_gradients(trainer), expected)


@pytest.mark.parametrize("pack", [True, False])
def test_pad_token_in_prompt_and_noncontiguous_tool_mask_match_reference(pack, tmp_path):
    env_masks = [[1, 0, 0, 1, 1], [0, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
    rollouts = [
        FixedRollout([7, PAD_TOKEN_ID, 9], [20 + index, 30, 40 + index, 50, EOS_TOKEN_ID], index / 3, env_mask)
        for index, env_mask in enumerate(env_masks)
    ]
    rollouts += make_rollouts(groups=1)
    model = make_tiny_model()
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts, entropy_coef=0.1)
    trainer = make_trainer(model, rollouts, tmp_path, batch=8, entropy_coef=0.1, pack_sequences=pack, num_iterations=2)
    assert_matches_reference(trainer, train_and_record_gradients(trainer), expected)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(
    "control", [{"use_adaptive_entropy": True, "entropy_coef": 0.1}, {"entropy_control": "target"}]
)
def test_fully_truncated_step_has_zero_gradient(control, pack, tmp_path):
    rollouts = [rollout._replace(completion=rollout.completion[:-1]) for rollout in make_rollouts()]
    options = {"batch": 8, "accumulation": 2, "mask_truncated_completions": True, "top_entropy_quantile": 0.5}
    trainer = make_trainer(make_tiny_model(), rollouts, tmp_path, pack_sequences=pack, **options, **control)
    initial_state = trainer._entropy_state.controller.state_dict()
    (gradients,) = train_and_record_gradients(trainer)
    assert len(gradients) == len(list(trainer.model.parameters()))
    assert not any(value.any() for value in gradients.values())
    if "entropy_control" in control:  # masked completions are measured, to detect an entropy explosion
        with torch.no_grad():
            expected = (
                reference.compute_logprobs_and_entropy(reference.copy_to_float64(make_tiny_model()), rollouts)[1]
                .mean()
                .item()
            )
        assert get_logged_values(trainer, "entropy") == pytest.approx([expected], rel=1e-5)
    else:
        assert trainer._entropy_state.controller.state_dict() == initial_state
        assert get_logged_values(trainer, "entropy") == []


def test_entropy_rises_with_large_bonus_but_not_without(tmp_path):
    entropy_increases = []
    for coef in (0.0, 10.0):
        trainer = make_sampling_trainer(
            make_tiny_model(), tmp_path, entropy_coef=coef, max_steps=10, learning_rate=0.02
        )
        trainer.train()
        entropy = get_logged_values(trainer, "entropy")
        entropy_increases.append(entropy[-1] - entropy[0])
    assert entropy_increases[0] < 0.05 and entropy_increases[1] > 0.4


def test_evaluation_metrics_are_token_weighted_over_all_batches(tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts()
    entropy = reference.compute_objective(reference.copy_to_float64(model), rollouts).metrics["entropy"]
    results = make_trainer(model, rollouts, tmp_path, per_device_eval_batch_size=12, entropy_coef=0.5).evaluate()
    upstream_results = make_trainer(
        make_tiny_model(), rollouts, tmp_path, upstream=True, per_device_eval_batch_size=12
    ).evaluate()
    assert results["eval_entropy"] == pytest.approx(entropy, rel=1e-5)
    assert results["eval_entropy_loss"] == pytest.approx(-0.5 * entropy, rel=1e-5)
    assert results["eval_policy_loss"] == pytest.approx(upstream_results["eval_loss"], abs=1e-6)
    assert results["eval_loss"] == pytest.approx(results["eval_policy_loss"] + results["eval_entropy_loss"])
    assert results.keys() >= upstream_results.keys()
