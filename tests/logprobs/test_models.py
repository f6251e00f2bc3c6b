"""Each model family and head type takes the path that docs/compatibility.md lists, and matches float64 on it."""

import copy
import logging
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from trl_entropy.logprobs import ForwardPath, LogProbOptions, TokenSequence
from trl_entropy.logprobs.forward import ModelForward
from trl_entropy.logprobs.parity import select_forward_path

from ..support import reference
from ..support.model_families import build_tiny_family_model
from ..support.models import FAMILY_CONFIGS, PAD_TOKEN_ID, make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    get_logprob_path,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)

PADDED = {"gemma2", "qwen3_5_text", "lfm2", "bloom", "mamba"}


def describe_path(trainer):
    path = get_logprob_path(trainer)
    return "packed" if path.supports_packing else "padded", "tiled" if path.logit_rule else "full"


def assert_matches_float64(model, output_directory, path, rollouts=None, **options):
    rollouts = rollouts or make_rollouts(groups=2, completion=(2, 14))
    shared = {"entropy_coef": 0.1, "temperature": 0.7}
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts, **shared)
    trainer = make_trainer(model, rollouts, output_directory, batch=len(rollouts), **shared, **options)
    assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected.gradients) < 1e-4
    assert get_logged_values(trainer, "entropy") == pytest.approx([expected.metrics["entropy"]], rel=1e-5)
    assert describe_path(trainer) == path


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_family_matches_float64_on_its_documented_path(family, tmp_path, caplog, device):
    with caplog.at_level(logging.WARNING, "trl_entropy"):
        path = ("padded" if family in PADDED else "packed", "tiled")
        assert_matches_float64(make_tiny_model(family), tmp_path, path, use_cpu=device.type == "cpu")
    assert caplog.text.count("falls back to padded batches (") == (family in PADDED)


def test_attention_layers_are_found_whatever_their_name(tmp_path):
    assert_matches_float64(build_tiny_family_model("longcat_flash"), tmp_path, ("packed", "tiled"))


@pytest.mark.parametrize("pack", [True, False])
def test_tied_padding_embedding_gets_only_the_gradient_of_the_head(pack, tmp_path):
    rollouts = [
        rollout._replace(prompt=[PAD_TOKEN_ID, *rollout.prompt, PAD_TOKEN_ID]) for rollout in make_rollouts(groups=2)
    ]
    assert_matches_float64(
        make_tiny_model("qwen2"), tmp_path, ("packed" if pack else "padded", "tiled"), rollouts, pack_sequences=pack
    )


def test_left_padding_does_not_shift_position_ids(tmp_path):
    rollouts = make_rollouts(groups=1, prompt=(3, 3)) + make_rollouts(groups=1, prompt=(12, 12))
    assert_matches_float64(
        make_tiny_model("gpt2"), tmp_path, ("padded", "tiled"), rollouts, pack_sequences=False, pad_to_multiple_of=16
    )


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_pack_is_padded_to_the_configured_multiple(family, tmp_path):
    model, lengths = make_tiny_model(family), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1)))
    assert_matches_float64(model, tmp_path, ("packed", "tiled"), pad_to_multiple_of=192)
    assert lengths[-1] == 192


@pytest.mark.parametrize("window", [4, 30, 200])
def test_sliding_window_of_any_length_is_preserved(window, tmp_path):
    rollouts = make_rollouts(groups=2, prompt=(10, 160), completion=(2, 200), seed=3)
    assert_matches_float64(make_tiny_model("mistral", sliding_window=window), tmp_path, ("packed", "tiled"), rollouts)


def test_chunked_attention_longer_than_the_parity_check_is_not_packed(tmp_path):
    model = make_tiny_model(
        "llama4_text", attention_chunk_size=16, moe_layers=[], intermediate_size_mlp=32, attn_temperature_tuning=False
    )
    assert_matches_float64(model, tmp_path, ("padded", "tiled"), make_rollouts(groups=2), router_aux_loss_coef=0.0)


def test_soft_cap_far_above_the_logits_is_detected(tmp_path):
    model = make_tiny_model("gemma3_text", final_logit_softcapping=50.0, initializer_range=0.001)
    trainer = make_trainer(model, make_rollouts(), tmp_path)
    assert get_logprob_path(trainer, model).logit_rule == pytest.approx((97, 1.0, 50.0))


def test_unknown_logit_transform_falls_back_to_full_logits(tmp_path):
    model = make_tiny_model()
    model_class = type(model)

    class TokenBanningModel(model_class):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits.index_fill(-1, torch.tensor([5]), -30.0)
            return output

    model.__class__ = TokenBanningModel
    assert_matches_float64(model, tmp_path, ("packed", "full"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_undeclared_leak_between_positions_is_detected(dtype, tmp_path, caplog):
    model = make_tiny_model().to(dtype)

    def mix_in_the_previous_token(module, args, output):
        return output + 0.3 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.embed_tokens.register_forward_hook(mix_in_the_previous_token)
    assert describe_path(make_trainer(model, make_rollouts(), tmp_path)) == ("padded", "tiled")
    assert "leak" in caplog.text
    assert describe_path(make_trainer(make_tiny_model().to(dtype), make_rollouts(), tmp_path)) == ("packed", "tiled")


def make_lora_config(**options):
    return LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}])
def test_lora_matches_float64(options, tmp_path):
    assert_matches_float64(
        get_peft_model(make_tiny_model(), make_lora_config(task_type="CAUSAL_LM", **options)),
        tmp_path,
        ("packed", "tiled"),
    )


def test_float32_head_in_modules_to_save_is_tiled(tmp_path):
    model = get_peft_model(make_tiny_model(), make_lora_config(task_type="CAUSAL_LM", modules_to_save=["lm_head"]))
    assert_matches_float64(model, tmp_path, ("packed", "tiled"), cast_lm_head_to_fp32=True)


def test_lora_with_its_base_as_the_reference_matches_upstream(tmp_path):
    runs = []
    for upstream in (False, True):
        config = make_lora_config(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
        runs.append(
            train_and_record_gradients(
                make_trainer(make_tiny_model(), make_rollouts(), tmp_path, upstream, config, beta=0.1)
            )[0]
        )
    assert compute_max_relative_error(*runs) < 1e-4


def test_lora_on_the_head_is_trained_or_rejected(tmp_path):
    model = make_tiny_model()
    model.add_adapter(make_lora_config(target_modules=["lm_head", "q_proj"]))
    assert_matches_float64(model, tmp_path, ("packed", "full"))
    with pytest.raises(ValueError, match="lm_head"):
        make_trainer(
            make_tiny_model(), make_rollouts(), tmp_path, peft_config=make_lora_config(target_modules=["lm_head"])
        )


def test_activated_lora_is_not_packed(tmp_path):
    rollouts = [rollout._replace(prompt=[*rollout.prompt, 50, 51, 9]) for rollout in make_rollouts(groups=2)]
    model = get_peft_model(make_tiny_model(), make_lora_config(task_type="CAUSAL_LM", alora_invocation_tokens=[50, 51]))
    assert_matches_float64(model, tmp_path, ("padded", "tiled"), rollouts, gradient_checkpointing=False)


def test_model_that_rejects_float32_is_packed_under_autocast(tmp_path):
    def reject_float32(module, args, output):
        if output.dtype == torch.float32:
            raise RuntimeError("only half precision is supported")

    model = make_tiny_model()
    model.model.layers[0].self_attn.q_proj.register_forward_hook(reject_float32)
    assert describe_path(make_trainer(model, make_rollouts(), tmp_path, bf16=True)) == ("packed", "tiled")


def test_interrupt_in_backward_restores_the_attention_implementation(tmp_path):
    trainer, calls = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, activation_memory_gb=0), []

    def interrupt_the_recomputation(module, args):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    trainer.model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(interrupt_the_recomputation)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.model.config._attn_implementation == "sdpa"


def test_padding_sensitive_model_gets_one_forward_per_sequence(tmp_path, caplog):
    model = make_tiny_model()
    model.model.norm.register_forward_hook(lambda module, args, output: output * (1 + output.size(1) / 20))
    assert_matches_float64(model, tmp_path, ("padded", "tiled"))
    assert "one forward per sequence (padding changes its logits)" in caplog.text


def test_prompt_tuning_is_not_packed(tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_matches_float64(get_peft_model(make_tiny_model(), config), tmp_path, ("padded", "tiled"))


def test_float32_head_ignores_autocast(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, bf16=True, cast_lm_head_to_fp32=True)
    hidden = []
    trainer.model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(output))
    ids = torch.tensor([[5, 6, 7, 8]])
    logps = trainer._get_per_token_logps_and_entropies(trainer.model, ids, torch.ones_like(ids), 3)[0]
    expected = (hidden[0][0].double() @ trainer.model.lm_head.weight.double().T).log_softmax(-1)[range(3), [6, 7, 8]]
    assert logps[0].tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def test_half_precision_weights_with_a_tied_float32_head_are_packed(tmp_path):
    options = {"bf16": True, "cast_lm_head_to_fp32": True}
    assert describe_path(make_trainer(make_tiny_model("qwen2").bfloat16(), make_rollouts(), tmp_path, **options)) == (
        "packed",
        "tiled",
    )


def test_neftune_noise_scale_matches_upstream(tmp_path):
    def measure_max_noise(upstream):
        model, maxima = make_tiny_model(), []
        trainer = make_trainer(model, make_rollouts(), tmp_path, upstream, neftune_noise_alpha=5, learning_rate=0.0)
        model.model.embed_tokens.weight.data.zero_()
        model.model.layers[0].input_layernorm.register_forward_pre_hook(
            lambda _, args: maxima.append(args[0].max().item())
        )
        trainer.train()
        return max(maxima)

    assert measure_max_noise(False) == pytest.approx(measure_max_noise(True), rel=0.15)


def test_tiled_head_loads_offloaded_weights(tmp_path):
    model, ids = make_tiny_model(), torch.tensor([[5, 6, 7, 8]])
    expected = model(ids).logits[0].log_softmax(-1)[range(3), [6, 7, 8]]
    model_forward = ModelForward(
        cpu_offload(model, ids.device), model, ids.device, LogProbOptions(pad_id=1), ForwardPath()
    )
    model_forward.path, fallbacks = select_forward_path(model_forward, [nullcontext], bool)
    assert not fallbacks and model.lm_head.weight.is_meta
    assert torch.allclose(
        model_forward.compute_logprobs([TokenSequence(np.array([5]), np.array([6, 7, 8]), np.arange(3))]).logps,
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize("pack", [True, False])
def test_load_balancing_loss_matches_upstream(pack, tmp_path):
    model, runs = make_tiny_model("qwen3_moe", router_aux_loss_coef=0.5), []
    for options in ({"pack_sequences": pack, "pad_to_multiple_of": 32}, {"upstream": True}):
        trainer = make_trainer(
            copy.deepcopy(model), make_rollouts(zero_variance_groups=[1]), tmp_path, batch=8, accumulation=2, **options
        )
        runs.append((train_and_record_gradients(trainer)[0], get_logged_values(trainer, "aux_loss")))
    assert compute_max_relative_error(runs[0][0], runs[1][0]) < 1e-4
    assert runs[0][1] == pytest.approx(runs[1][1])
