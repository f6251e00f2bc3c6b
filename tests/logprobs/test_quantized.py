"""QLoRA on bitsandbytes keeps packing and the tiled head."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logprob_path,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
# This low threshold gives a tiny model outliers, which make a token's rounding depend on its whole batch.
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 2.0}
# name -> quantization, bf16, the error against upstream's gradient that rounding at this precision explains
QUANTIZATIONS = {
    "nf4, float32 compute": (NF4, False, 1e-4),
    "nf4, fp16 compute": (NF4 | {"bnb_4bit_compute_dtype": torch.float16}, False, 5e-3),
    "nf4, bf16": (NF4 | {"bnb_4bit_compute_dtype": torch.bfloat16}, True, 5e-2),
    "int8": (INT8, False, 5e-2),
    "int8, bf16": (INT8, True, 1e-1),
}


def make_quantized_trainer(name, output_directory, upstream=False, hook=None):
    quantization, bf16, _ = QUANTIZATIONS[name]
    make_tiny_model(hidden_size=64, intermediate_size=128, head_dim=16, initializer_range=0.15).save_pretrained(
        output_directory
    )
    model = AutoModelForCausalLM.from_pretrained(
        output_directory, quantization_config=BitsAndBytesConfig(**quantization)
    )
    if hook:
        model.model.embed_tokens.register_forward_hook(hook)
    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return make_trainer(model, make_rollouts(), output_directory, upstream, lora, bf16=bf16)


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_qlora_is_packed_and_matches_upstream_gradient(name, tmp_path):
    trainer = make_quantized_trainer(name, tmp_path)
    assert all(get_logprob_path(trainer))
    actual, expected = (
        train_and_record_gradients(trainer)[0],
        train_and_record_gradients(make_quantized_trainer(name, tmp_path, upstream=True))[0],
    )
    assert compute_max_relative_error(actual, expected) < QUANTIZATIONS[name][2]


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_parity_check_detects_a_leak_despite_quantization_noise(name, tmp_path, caplog):
    def mix_in_the_previous_token(module, args, output):
        return output + 0.3 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    path = get_logprob_path(make_quantized_trainer(name, tmp_path, hook=mix_in_the_previous_token))
    assert path.supports_padding and not path.supports_packing and "leak" in caplog.text


def test_evaluation_leaves_4_bit_layers_trainable(tmp_path):
    trainer = make_quantized_trainer("nf4, float32 compute", tmp_path)
    trainer.model.eval()(torch.tensor([[3, 4]]))
    assert (
        compute_max_relative_error(
            train_and_record_gradients(trainer)[0],
            train_and_record_gradients(make_quantized_trainer("nf4, float32 compute", tmp_path, upstream=True))[0],
        )
        < 1e-4
    )


def test_parity_check_restores_the_int8_outlier_threshold(tmp_path):
    model = make_quantized_trainer("int8", tmp_path).model
    assert {module.state.threshold for module in model.modules() if "state" in vars(module)} == {2.0}
