"""Upstream TRL features that affect the log-prob computation give upstream's gradient."""

import copy
import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from trl import GRPOTrainer

from trl_entropy import EntropyGRPOTrainer
from trl_entropy.data.generation import GenerationBatch
from trl_entropy.data.rollout import Rollout
from trl_entropy.update.truncated_completions import measure_or_penalize_truncated

from ..support.models import VOCAB_SIZE, make_tiny_model, make_tokenizer
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_config,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)


def add_vllm_outputs(trainer):
    """Add vLLM's sampling log-probs and candidate sets to the rollouts of `trainer`; vLLM itself needs a GPU."""
    generate = trainer._generate

    def generate_with_vllm_outputs(prompts):
        trainer.use_vllm = False
        prompt_ids, ids, tool_mask, completions, _, _, *rest = generate(prompts)
        trainer.use_vllm, rng = True, random.Random(0)
        logprobs = [[-3 * rng.random() if rng.random() < 0.9 else None for _ in row] for row in ids]
        candidates = [[[*{token, *rng.sample(range(VOCAB_SIZE), rng.randrange(6))}] for token in row] for row in ids]
        return prompt_ids, ids, tool_mask, completions, logprobs, candidates, *rest

    trainer._generate = generate_with_vllm_outputs
    return trainer


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_truncate", "token_mask"])
def test_sampling_masks_and_vllm_correction_match_upstream(mode, tmp_path):
    options = {"batch": 4, "accumulation": 4, "num_iterations": 2, "max_steps": 2, "learning_rate": 0.01}
    options |= {"vllm_importance_sampling_mode": mode, "off_policy_mask_threshold": 0.5}
    trainers = [
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path, is_upstream, **options)
        for is_upstream in (False, True)
    ]
    assert (
        max(
            map(
                compute_max_relative_error,
                *(train_and_record_gradients(add_vllm_outputs(trainer)) for trainer in trainers),
            )
        )
        < 1e-4
    )
    assert get_logged_values(trainers[0], "sampling/importance_sampling_ratio/mean")[0] != 1


def make_vision_model_and_processor():
    text_tokenizer = make_tokenizer()
    text_tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for m in messages %}{% for c in m.content %}{{ '<image> ' if c.type == 'image' else c.text + ' ' }}"
        "{% endfor %}{% endfor %}"
    )
    image_processor = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = LlavaProcessor(image_processor, text_tokenizer, 4, "default", template, num_additional_image_tokens=1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = (
        CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        make_tiny_model(vocab_size=VOCAB_SIZE + 1).config,
    )
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=VOCAB_SIZE, vision_feature_layer=-1)
    return LlavaForConditionalGeneration(config), processor


def make_vision_trainer(model, processor, output_directory, is_upstream=False, **options):
    rows = [
        {"prompt": [{"role": "user", "content": text}], "image": Image.new("RGB", (8, 8), color) if color else None}
        for text, color in (("w5 w6", "red"), ("w7 w8 w9 w10", None), ("w5 w6", "blue"), ("w11", "green"))
    ]
    config = make_config(output_directory, is_upstream, batch=4, accumulation=4, max_completion_length=5, **options)
    return (GRPOTrainer if is_upstream else EntropyGRPOTrainer)(
        *(copy.deepcopy(model), lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids], config),
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
    )


def test_image_inputs_match_upstream_and_reject_replay(tmp_path):
    model, processor = make_vision_model_and_processor()
    plugin_gradients, upstream_gradients = (
        train_and_record_gradients(make_vision_trainer(model, processor, tmp_path, is_upstream))[0]
        for is_upstream in (False, True)
    )
    assert any("vision_tower" in name and value.any() for name, value in plugin_gradients.items())
    assert compute_max_relative_error(plugin_gradients, upstream_gradients) < 1e-4
    with pytest.raises(ValueError, match=r"replay_buffer_class.*images"):
        make_vision_trainer(model, processor, tmp_path, replay_buffer_class="SSRReplayBuffer").train()


def test_rank_without_truncated_completions_runs_vision_tower(tmp_path, monkeypatch):
    """A sharded vision tower needs every rank's forward when any rank has truncated completions to measure."""
    model, processor = make_vision_model_and_processor()
    trainer = make_vision_trainer(model, processor, tmp_path)
    examples = [trainer.train_dataset[0]] * 4
    prompt = trainer._generate_and_score_completions(examples)["prompt_ids"][0].tolist()
    rollout = Rollout(np.array(prompt), np.array([5, 1]), np.arange(2), per_sequence={"images": [examples[0]["image"]]})
    generation = GenerationBatch(True, 4, None, [], None, True, False, examples, [rollout], np.array([False]))
    context = trainer._create_step_context(trainer.model, trainer._sync_config())
    monkeypatch.setattr(trainer._group, "gather", lambda truncated: [truncated, 1])
    calls = []
    trainer.model.model.vision_tower.register_forward_hook(lambda *_: calls.append(1))
    sums = measure_or_penalize_truncated({}, generation, context, penalty=None)
    assert calls == [1] and not any(sums.values())


def test_compiled_model_matches_eager_gradient(tmp_path, caplog):
    expected = train_and_record_gradients(
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path, batch=8, accumulation=2, entropy_coef=0.1)
    )
    options = {
        "batch": 8,
        "accumulation": 2,
        "entropy_coef": 0.1,
        "torch_compile": True,
        "torch_compile_backend": "aot_eager",
    }
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **options)
    assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected[0]) < 1e-4
    assert isinstance(trainer.model_wrapped, torch._dynamo.OptimizedModule)
    assert "skips packed layers" in caplog.text


def test_compute_loss_outside_train_gives_same_gradient(tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, entropy_coef=0.1)
    expected = train_and_record_gradients(make_trainer(make_tiny_model(), make_rollouts(), tmp_path, entropy_coef=0.1))[
        0
    ]
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train().gradient_checkpointing_enable()
    inputs = trainer._prepare_inputs([{"prompt": str(row // 4)} for row in range(16)])
    trainer.compute_loss(trainer.model, inputs).backward()
    assert compute_max_relative_error({name: p.grad for name, p in trainer.model.named_parameters()}, expected) < 1e-4
