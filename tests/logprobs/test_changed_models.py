"""Models that a trainer has already held, and models modified after it is built, get upstream's gradient."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import SFTConfig, SFTTrainer

from ..support import reference
from ..support.models import VOCAB_SIZE, make_tiny_model, make_tokenizer
from ..support.training import (
    compute_max_relative_error,
    get_logprob_path,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)


def train_with_sft(model, output_directory):
    data = Dataset.from_dict({"text": ["w2 w3 w4", "w5 w6 w7 w8"]})
    config = SFTConfig(
        str(output_directory), max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no"
    )
    SFTTrainer(model, config, train_dataset=data, processing_class=make_tokenizer()).train()
    return model


def train_with_grpo(model, output_directory, **options):
    make_trainer(model, make_rollouts(), output_directory, learning_rate=0.01, **options).train()
    return model


def add_lora(model):
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"))


PRETRAINING_FUNCTIONS = {
    "sft": train_with_sft,
    "grpo": train_with_grpo,
    "grpo in bf16, twice": lambda model, output_directory: train_with_grpo(
        train_with_grpo(model, output_directory, bf16=True), output_directory, bf16=True
    ),
    "float32 head": lambda model, output_directory: train_with_grpo(model, output_directory, cast_lm_head_to_fp32=True),
    "lora": lambda model, output_directory: train_with_grpo(add_lora(model), output_directory),
}


def copy_and_randomize_original(original):
    """Return a deep copy of `original` and randomize the original's weights, so that running it is detectable."""
    model = copy.deepcopy(original)
    for weight in original.parameters():
        weight.data.normal_()
    return model


def rebuild_model(model):
    rebuilt = add_lora(make_tiny_model()) if hasattr(model, "peft_config") else make_tiny_model()
    rebuilt.load_state_dict(model.state_dict())
    return rebuilt


@pytest.mark.parametrize("pretraining", PRETRAINING_FUNCTIONS)
def test_training_a_deep_copy_leaves_the_original_untouched(pretraining, tmp_path):
    original = PRETRAINING_FUNCTIONS[pretraining](make_tiny_model(), tmp_path)
    model = copy_and_randomize_original(original)
    expected = reference.compute_objective(reference.copy_to_float64(rebuild_model(model)), make_rollouts())
    trainer = make_trainer(model, make_rollouts(), tmp_path)
    assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected.gradients) < 1e-4
    assert all(weight.grad is None for weight in original.parameters())
    assert all(get_logprob_path(trainer))


def test_deep_copy_samples_with_its_own_weights(tmp_path):
    model = copy_and_randomize_original(train_with_sft(make_tiny_model(), tmp_path))
    runs = [
        train_and_record_gradients(make_sampling_trainer(policy, tmp_path))[0]
        for policy in (rebuild_model(model), model)
    ]
    assert compute_max_relative_error(*runs) < 1e-5


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"cast_lm_head_to_fp32": True}])
def test_deep_copy_of_the_policy_computes_logprobs_with_its_own_weights(options, tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, learning_rate=0.0, **options)
    trainer.train()
    ids = torch.tensor([[5, 6, 7, 8]])

    def compute_logprobs(model):
        return trainer._get_per_token_logps_and_entropies(model, ids, torch.ones_like(ids), 3)[0]

    expected = compute_logprobs(trainer.model)
    teacher = copy_and_randomize_original(trainer.model)
    forward = teacher.forward
    assert torch.equal(compute_logprobs(teacher), expected)
    assert teacher.forward == forward


def grow_vocabulary(model):
    model.resize_token_embeddings(VOCAB_SIZE + 31, mean_resizing=False)


def shrink_vocabulary(model):
    model.resize_token_embeddings(VOCAB_SIZE)


def replace_head(model):
    model.set_output_embeddings(torch.nn.Linear(32, VOCAB_SIZE + 40))


@pytest.mark.parametrize(
    ("change", "initial_size"),
    [(grow_vocabulary, VOCAB_SIZE), (shrink_vocabulary, VOCAB_SIZE + 31), (replace_head, 128)],
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_resizing_the_vocabulary_after_init_matches_upstream(family, change, initial_size, tmp_path):
    new_id = 9 if change is shrink_vocabulary else VOCAB_SIZE + 5
    rollouts = [row._replace(completion=[new_id, *row.completion]) for row in make_rollouts()]
    runs = []
    for upstream in (True, False):
        trainer = make_trainer(make_tiny_model(family, vocab_size=initial_size), rollouts, tmp_path, upstream)
        change(trainer.model)
        runs.append(train_and_record_gradients(trainer)[0])
    assert compute_max_relative_error(*runs) < 1e-4
    assert all(get_logprob_path(trainer))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_output_layer_hook_added_after_init_receives_real_logits(register, tmp_path):
    def ban_a_token(module, args, output=None):
        return args[0] * 0.5 if output is None else output.index_fill(-1, torch.tensor([5]), -30.0)

    model = make_tiny_model()
    float64_model = reference.copy_to_float64(model)
    trainer = make_trainer(model, make_rollouts(), tmp_path)
    for head in (model.lm_head, float64_model.lm_head):
        getattr(head, register)(ban_a_token)
    assert (
        compute_max_relative_error(
            train_and_record_gradients(trainer)[0],
            reference.compute_objective(float64_model, make_rollouts()).gradients,
        )
        < 1e-4
    )
