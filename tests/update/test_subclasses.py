"""Subclasses, mixins and monkey patches behave as they do on upstream TRL."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from trl import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, use_adapter

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.data.rollout import OLD_LOGPS
from trl_entropy.distributed import DataParallelGroup
from trl_entropy.logprobs.computer import LogProbComputer

from ..support import reference
from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_config,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)
from ..support.upstream import assert_matches_upstream, make_lora_config, override_in_mixin, override_in_subclass

parametrize_subclass_and_mixin = pytest.mark.parametrize("extend", [override_in_subclass, override_in_mixin])
ACCUMULATION_OPTIONS = {"batch": 4, "accumulation": 4}
HALF_ZERO_VARIANCE_ROLLOUTS = make_rollouts(completion=(35, 45), zero_variance_groups=[0, 1])


def compute_loss_on_even_sequences(compute_loss, model, inputs):
    return compute_loss(model, {key: x[::2] if x.dim() else x for key, x in inputs.items()})


def call_original(method, *args, **kwargs):
    return method(*args, **kwargs)


@parametrize_subclass_and_mixin
@pytest.mark.parametrize(
    "options", [ACCUMULATION_OPTIONS, {"top_entropy_quantile": 0.5}, {"loss_type": "bnpo"} | ACCUMULATION_OPTIONS]
)
def test_loss_override_that_drops_sequences_matches_upstream(extend, options, tmp_path):
    assert_matches_upstream(
        tmp_path,
        lambda trainer: extend(trainer, _compute_loss=compute_loss_on_even_sequences),
        HALF_ZERO_VARIANCE_ROLLOUTS,
        **options,
    )


def test_bonus_and_metrics_cover_only_sequences_kept_by_subclass(tmp_path):
    options = {"entropy_coef": 0.3, "top_entropy_quantile": 0.5}
    plugin, upstream = assert_matches_upstream(
        tmp_path, lambda trainer: override_in_subclass(trainer, _compute_loss=compute_loss_on_even_sequences), **options
    )
    assert get_logged_values(plugin, "entropy") == pytest.approx(get_logged_values(upstream, "entropy"), rel=1e-5)


@pytest.mark.parametrize("hook", ["_prepare_inputs", "compute_loss", "_compute_loss"])
def test_subclass_receives_upstream_micro_batches(hook, tmp_path):
    micro_batches = []

    def record_micro_batch(method, *args, **kwargs):
        result = method(*args, **kwargs)
        micro_batches.append(result if hook == "_prepare_inputs" else args[1])
        return result

    assert_matches_upstream(
        tmp_path,
        lambda trainer: override_in_subclass(trainer, **{hook: record_micro_batch}),
        HALF_ZERO_VARIANCE_ROLLOUTS,
        **ACCUMULATION_OPTIONS,
    )
    assert len(micro_batches) == 8
    for plugin, upstream in zip(micro_batches[:4], micro_batches[4:], strict=True):
        torch.testing.assert_close({key: plugin[key] for key in upstream}, upstream, rtol=0, atol=0)


@parametrize_subclass_and_mixin
@pytest.mark.parametrize("teacher", ["another model", "without adapters"])
def test_teacher_logprobs_inside_loss_match_upstream(extend, teacher, tmp_path):
    teacher_model = make_tiny_model(seed=1)
    add_fused_lm_head(teacher_model, outputs=("log_probs", "entropy"))

    def compute_distillation_loss(compute_loss, model, inputs):
        trainer = compute_loss.__self__
        ids, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        with torch.no_grad(), use_adapter(model, None):
            teacher_policy = teacher_model if teacher == "another model" else model
            width = inputs["completion_ids"].size(1)
            logps = trainer._get_per_token_logps_and_entropies(teacher_policy, ids, mask, width, compute_entropy=True)[
                0
            ]
        return compute_loss(model, inputs | {"advantages": inputs["advantages"][:, None] + logps})

    assert_matches_upstream(
        tmp_path,
        lambda trainer: extend(trainer, _compute_loss=compute_distillation_loss),
        peft_config=make_lora_config(),
        **ACCUMULATION_OPTIONS,
    )


@parametrize_subclass_and_mixin
def test_logprob_override_matches_upstream(extend, tmp_path):
    def square_logprobs(compute_logprobs, *args, **kwargs):
        logps, *rest = compute_logprobs(*args, **kwargs)
        return -(logps**2), *rest

    assert_matches_upstream(
        tmp_path,
        lambda trainer: extend(trainer, _get_per_token_logps_and_entropies=square_logprobs),
        **ACCUMULATION_OPTIONS,
    )


def test_custom_entropy_mask_applies_to_bonus_and_adaptive_entropy(tmp_path):
    def mask_above_sequence_mean(_, entropy, mask, threshold):
        return (entropy > entropy.sum(1, keepdim=True) / mask.sum(1, keepdim=True)) & mask.bool()

    options = {"top_entropy_quantile": 0.5, "use_adaptive_entropy": True, "entropy_target": 15.0, "entropy_coef": 0.3}
    plugin, upstream = assert_matches_upstream(
        tmp_path,
        lambda trainer: override_in_subclass(trainer, get_high_entropy_mask=mask_above_sequence_mean),
        max_steps=2,
        **options,
    )
    assert plugin._last_world_entropy == pytest.approx(upstream._last_world_entropy, rel=1e-5)


@parametrize_subclass_and_mixin
def test_subclass_can_give_zero_variance_groups_an_advantage(extend, tmp_path):
    def compute_loss_with_shifted_advantages(compute_loss, model, inputs):
        return compute_loss(model, inputs | {"advantages": inputs["advantages"] + 1})

    assert_matches_upstream(
        tmp_path,
        lambda trainer: extend(trainer, _compute_loss=compute_loss_with_shifted_advantages),
        HALF_ZERO_VARIANCE_ROLLOUTS,
    )


@pytest.mark.parametrize(
    "make_overrides",
    [
        lambda batch: {"advantages": batch["advantages"][:, None] * (batch["completion_ids"] % 3)},
        lambda batch: {"completion_mask": batch["completion_mask"] * (batch["completion_ids"] % 5 > 0)},
        lambda batch: {"completion_mask": batch["completion_mask"] * (1 + batch["completion_ids"] % 2) / 2},
        lambda batch: {"prompt_mask": batch["prompt_mask"] * (torch.arange(batch["prompt_mask"].size(1)).flip(0) != 1)},
        lambda batch: {"notes": ["a note"] * 16, "features": torch.ones(16, 3, dtype=torch.bfloat16)},
    ],
    ids=["token advantages", "masked tokens", "weighted tokens", "masked prompt tokens", "extra keys"],
)
def test_subclass_can_modify_generation_batch(make_overrides, tmp_path):
    def generate_modified_batch(generate_batch, inputs):
        return (batch := generate_batch(inputs)) | make_overrides(batch)

    assert_matches_upstream(
        tmp_path,
        lambda trainer: override_in_subclass(trainer, _generate_and_score_completions=generate_modified_batch),
        HALF_ZERO_VARIANCE_ROLLOUTS,
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": torch.linspace(0.5, 1.5, 16)},
        {"difficulty": ["hard"] * 16},
        {"source": np.array(["math"] * 16)},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_subclass_batch_keys_do_not_collide_with_plugin_keys(keys, tmp_path):
    def prepare(trainer):
        override_in_subclass(
            trainer, _generate_and_score_completions=lambda generate_batch, inputs: generate_batch(inputs) | keys
        )

    assert_matches_upstream(tmp_path, prepare, HALF_ZERO_VARIANCE_ROLLOUTS, **ACCUMULATION_OPTIONS)


def test_activation_budget_is_zero_in_step_with_noncontiguous_mask(tmp_path, monkeypatch):
    def mask_first_token(generate_batch, inputs):
        batch = generate_batch(inputs)
        batch["completion_mask"][0, 0] = 0
        return batch

    budgets, compute_logprobs = [], LogProbComputer.compute_logprobs

    def record_budget(self, model, rows, options, **kwargs):
        budgets.extend([options.activation_memory_gb] * torch.is_grad_enabled())
        return compute_logprobs(self, model, rows, options, **kwargs)

    monkeypatch.setattr(LogProbComputer, "compute_logprobs", record_budget)
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **ACCUMULATION_OPTIONS)
    override_in_subclass(trainer, _generate_and_score_completions=mask_first_token).train()
    assert budgets == [0, 0, 0]


def test_logging_inside_loss_does_not_change_all_reduce_sizes(tmp_path, monkeypatch):
    def compute_loss_and_log(compute_loss, *args):
        result = compute_loss(*args)
        compute_loss.__self__.log({"custom_metric": 1.0})
        return result

    sizes, original_sum = [], DataParallelGroup.sum
    monkeypatch.setattr(
        DataParallelGroup, "sum", lambda group, x: sizes[-1].append(np.size(x)) or original_sum(group, x)
    )
    for method in (compute_loss_and_log, call_original):
        sizes.append([])
        override_in_subclass(make_trainer(make_tiny_model(), make_rollouts(), tmp_path), _compute_loss=method).train()
    assert sizes[0] == sizes[1] != []


def test_mixin_can_accept_extra_keyword_arguments(tmp_path):
    class DistillationTrainer(GRPOTrainer):
        def __init__(self, *args, teacher, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher = teacher

    dataset = make_trainer(make_tiny_model(), make_rollouts(), tmp_path).train_dataset
    arguments = (make_tiny_model(), lambda **_: [], make_config(tmp_path), dataset)
    combined_class = type("CombinedTrainer", (EntropyGRPOTrainer, DistillationTrainer), {})
    assert combined_class(*arguments, processing_class=make_tokenizer(), teacher="large").teacher == "large"
    with pytest.raises(TypeError, match="teacher"):
        EntropyGRPOTrainer(*arguments, processing_class=make_tokenizer(), teacher="large")


def test_retried_micro_batch_is_counted_once(tmp_path):
    def retry_after_out_of_memory(training_step, *args):
        failing_backward = patch.object(
            training_step.__self__.accelerator, "backward", side_effect=torch.OutOfMemoryError
        )
        with failing_backward, pytest.raises(torch.OutOfMemoryError):
            training_step(*args)
        return training_step(*args)

    options = ACCUMULATION_OPTIONS | {"entropy_coef": 0.1, "replay_buffer_class": "SSRReplayBuffer"}
    baseline, retried = (make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options) for _ in range(2))
    assert (
        compute_max_relative_error(
            train_and_record_gradients(override_in_subclass(retried, training_step=retry_after_out_of_memory))[0],
            train_and_record_gradients(baseline)[0],
        )
        < 1e-6
    )
    for name in ("policy_loss", "replay/size"):
        assert get_logged_values(retried, name) == pytest.approx(get_logged_values(baseline, name))


def test_training_step_override_can_copy_inputs(tmp_path):
    def copy_inputs_and_step(training_step, model, inputs, item_count):
        return training_step(model, [dict(row) for row in inputs], item_count)

    assert_matches_upstream(
        tmp_path,
        lambda trainer: override_in_subclass(trainer, training_step=copy_inputs_and_step),
        steps_per_generation=1,
        **ACCUMULATION_OPTIONS,
    )


def test_subclass_can_change_prompts_in_prepare_inputs_only(tmp_path):
    def prepare_first_prompt_only(prepare, inputs):
        return prepare([{"prompt": "0"} for _ in inputs])

    options = ACCUMULATION_OPTIONS | {"steps_per_generation": 1}
    assert_matches_upstream(
        tmp_path, lambda trainer: override_in_subclass(trainer, _prepare_inputs=prepare_first_prompt_only), **options
    )
    late_override_trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options)
    override_in_subclass(
        late_override_trainer,
        training_step=lambda training_step, model, inputs, item_count: training_step(
            model, [{"prompt": "0"}] * 4, item_count
        ),
    )
    with pytest.raises(RuntimeError, match="_prepare_inputs"):
        late_override_trainer.train()


def test_options_changed_inside_loss_match_upstream(tmp_path):
    def compute_loss_with_schedule(compute_loss, *args, **kwargs):
        trainer = compute_loss.__self__
        trainer.entropy_coef = 0.5 * (1 + trainer.state.global_step)
        trainer.top_entropy_quantile = 0.9 - 0.5 * trainer.state.global_step
        return compute_loss(*args, **kwargs)

    assert_matches_upstream(
        tmp_path,
        lambda trainer: override_in_subclass(trainer, compute_loss=compute_loss_with_schedule),
        entropy_coef=0.1,
        max_steps=2,
    )


def test_instance_and_upstream_class_patches_are_detected(tmp_path, monkeypatch):
    def patch_instance(trainer):
        compute_loss = trainer._compute_loss
        trainer._compute_loss = lambda *args: compute_loss_on_even_sequences(compute_loss, *args)

    assert_matches_upstream(tmp_path, patch_instance, HALF_ZERO_VARIANCE_ROLLOUTS, **ACCUMULATION_OPTIONS)
    original_compute_loss = GRPOTrainer._compute_loss
    monkeypatch.setattr(
        GRPOTrainer,
        "_compute_loss",
        lambda self, *args: compute_loss_on_even_sequences(original_compute_loss.__get__(self), *args),
    )
    assert_matches_upstream(tmp_path, rollouts=HALF_ZERO_VARIANCE_ROLLOUTS, **ACCUMULATION_OPTIONS)


def override_without_super(trainer, name):
    """Override the method `name` of `trainer` with `GRPOTrainer`'s, like a subclass that contains a copy of it."""
    return override_in_subclass(trainer, **{name: lambda _, *args: getattr(GRPOTrainer, name)(trainer, *args)})


@pytest.mark.parametrize(
    "options", [{"entropy_coef": 0.3, "top_entropy_quantile": 0.5}, {"use_adaptive_entropy": True, "entropy_target": 9}]
)
def test_copied_upstream_loss_keeps_upstream_options_and_metrics(options, tmp_path):
    plugin, upstream = assert_matches_upstream(
        tmp_path,
        lambda trainer: override_without_super(trainer, "_compute_loss"),
        max_steps=2,
        **ACCUMULATION_OPTIONS,
        **options,
    )
    assert plugin.entropy_coef == upstream.entropy_coef and len(get_logged_values(plugin, "entropy/p50")) == 2


@pytest.mark.parametrize("name", ["_prepare_inputs", "_generate_and_score_completions"])
def test_copied_upstream_generation_keeps_entropy_methods(name, tmp_path):
    options = {"entropy_control": "target", "entropy_target": 4.0, "kl_cov_ratio": 0.05, "num_iterations": 2}
    options |= {"max_steps": 2, "learning_rate": 0.02}
    baseline, copied = (
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **ACCUMULATION_OPTIONS, **options) for _ in range(2)
    )
    assert (
        max(
            map(
                compute_max_relative_error,
                train_and_record_gradients(override_without_super(copied, name)),
                train_and_record_gradients(baseline),
            )
        )
        < 1e-4
    )


def test_copied_upstream_training_step_gives_upstream_bonus(tmp_path):
    assert_matches_upstream(
        tmp_path,
        lambda trainer: override_without_super(trainer, "training_step"),
        entropy_coef=0.3,
        **ACCUMULATION_OPTIONS,
    )


@pytest.mark.parametrize("name", ["_compute_loss", "training_step"])
def test_override_without_super_rejects_option_it_would_ignore(name, tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, entropy_control="target")
    with pytest.raises(RuntimeError, match=rf"`{name}`.*`entropy_control`.*super"):
        override_without_super(trainer, name).train()


@parametrize_subclass_and_mixin
def test_custom_loss_keeps_entropy_bonus_exact(extend, tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts()
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts, entropy_coef=0.3)
    trainer = extend(
        make_trainer(model, rollouts, tmp_path, entropy_coef=0.3, **ACCUMULATION_OPTIONS), _compute_loss=call_original
    )
    assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected.gradients) < 1e-4


def test_custom_loss_keeps_entropy_methods_and_custom_keys_with_replay(tmp_path):
    def add_lengths(generate_batch, inputs):
        return (batch := generate_batch(inputs)) | {"lengths": batch["completion_mask"].sum(1)}

    def check_inputs_and_compute_loss(compute_loss, model, inputs):
        assert torch.equal(inputs["lengths"], inputs["completion_mask"].sum(1))
        assert OLD_LOGPS not in inputs or (inputs[OLD_LOGPS][:, 0] < 0).all()
        return compute_loss(model, inputs)

    options = {"replay_buffer_class": "SSRReplayBuffer", "clip_cov_ratio": 0.05, "top_entropy_quantile": 0.5}
    options |= {"entropy_coef": 0.1, "max_steps": 2, "learning_rate": 0.02, "batch": 4, "accumulation": 2}
    baseline, custom = (
        make_trainer(make_tiny_model(), make_rollouts(zero_variance_groups=[2]), tmp_path, **options) for _ in range(2)
    )
    override_in_subclass(
        custom, _generate_and_score_completions=add_lengths, _compute_loss=check_inputs_and_compute_loss
    )
    assert (
        max(map(compute_max_relative_error, train_and_record_gradients(custom), train_and_record_gradients(baseline)))
        < 1e-4
    )
    assert get_logged_values(custom, "replay/token_share")[1] > 0
