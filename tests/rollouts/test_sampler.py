"""The wrappers of TRL's samplers preserve the samples and the model, and log-probs use the sampler's temperature."""

import pytest
import torch
from trl import GRPOTrainer

from ..support.models import make_tiny_model
from ..support.training import compute_max_relative_error, make_sampling_trainer, train_and_record_gradients


def test_generation_matches_upstream_samples(tmp_path):
    trainer = make_sampling_trainer(make_tiny_model(), tmp_path, bf16=True, max_steps=1)
    trainer.train()
    samples = []
    for trainer_class in (type(trainer), GRPOTrainer):
        torch.manual_seed(0)
        samples.append(trainer_class._generate_single_turn(trainer, [[5, 6, 7]] * 4 + [[8, 9]] * 4, None, 4)[0])
    assert samples[0] == samples[1]


def test_continuous_batching_preserves_the_weights_and_the_controller_state(tmp_path):
    cache = {"num_blocks": 32, "max_batch_tokens": 64, "block_size": 16}
    options = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    model = make_tiny_model()
    trainer = make_sampling_trainer(model, tmp_path, bf16=True, learning_rate=0.0, entropy_control="target", **options)
    trainer.train()
    state = trainer._entropy_state.controller.state_dict()
    assert "eval_entropy" in trainer.evaluate()
    assert trainer._entropy_state.controller.state_dict() == state
    torch.testing.assert_close(model.state_dict(), make_tiny_model().state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(make_tiny_model().named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("generation_kwargs", "model_defaults", "expected_temperature"),
    [
        ({"temperature": None}, {"do_sample": True, "temperature": 0.6}, 0.6),
        ({"temperature": None}, {}, 1.0),
        ({"do_sample": None, "temperature": 0.6}, {"do_sample": True}, 0.6),
    ],
)
def test_log_probs_use_the_temperature_that_generate_resolves(
    generation_kwargs, model_defaults, expected_temperature, tmp_path
):
    model = make_tiny_model()
    model.generation_config.update(**model_defaults)
    gradients = train_and_record_gradients(
        make_sampling_trainer(model, tmp_path, temperature=0.8, generation_kwargs=generation_kwargs)
    )
    expected = train_and_record_gradients(
        make_sampling_trainer(make_tiny_model(), tmp_path, None, True, temperature=expected_temperature)
    )
    assert compute_max_relative_error(*gradients, *expected) < 1e-4
