"""Packing runs each shared prefix once, and changes no result."""

import pytest
import torch

from ..support import reference
from ..support.models import EOS_TOKEN_ID, make_tiny_model
from ..support.training import (
    FixedRollout,
    compute_max_relative_error,
    get_logged_values,
    get_logprob_path,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)


def count_tokens(model):
    """Return a live count of the tokens that `model` embeds, keyed by whether gradients are enabled."""
    counts = {True: 0, False: 0}

    def count(module, args):
        counts[torch.is_grad_enabled()] += args[0].numel()

    model.get_input_embeddings().register_forward_pre_hook(count)
    return counts


def count_unique_tokens(rollouts):
    """Count the nodes of the prefix tree of `rollouts`, without each completion's last token, which is no input."""
    sequences = [rollout.prompt + rollout.completion[:-1] for rollout in rollouts]
    return len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("repeats", [1, 20])
def test_packed_sequence_is_independent_of_its_neighbors(repeats, bf16, tmp_path):
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, bf16=bf16)
    assert get_logprob_path(trainer).supports_packing
    ids = torch.tensor([[30, 31, 32, 33, 34, 35], [5, 6, 7, 8, 9, 10], [5, 6, 7, 20, 21, 22]])
    changed = ids + torch.tensor([[9] * 6, [0, 0, 0, 5, 5, 5], [0] * 6])
    ids, changed = ids.repeat_interleave(repeats, 1), changed.repeat_interleave(repeats, 1)
    before, after = (
        trainer._get_per_token_logps_and_entropies(trainer.model, x, torch.ones_like(x), 3 * repeats)[0]
        for x in (ids, changed)
    )
    assert torch.equal(before[2], after[2])
    assert not torch.allclose(before[0], after[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("batch", [2, 6])
def test_checkpointed_steps_with_one_token_completions_match_float64(batch, reentrant, tmp_path):
    rollouts = [
        FixedRollout([9], completion, n / 3)
        for n, completion in enumerate([[EOS_TOKEN_ID], [4, EOS_TOKEN_ID], [EOS_TOKEN_ID], [5, 6, EOS_TOKEN_ID]])
    ]
    rollouts += make_rollouts(groups=2)
    model = make_tiny_model()
    float64_model = reference.copy_to_float64(model)
    options = {"max_steps": 3, "learning_rate": 0.05, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options["activation_memory_gb"] = 0
    trainer = make_trainer(
        model, rollouts, tmp_path, batch=batch, accumulation=12 // batch, entropy_coef=0.1, **options
    )
    counts = count_tokens(model)
    for gradients in train_and_record_gradients(trainer):
        expected = reference.compute_objective(float64_model, rollouts, entropy_coef=0.1).gradients
        assert compute_max_relative_error(gradients, expected) < 1e-4
        reference.apply_sgd_step(float64_model, expected, 0.05)
    assert model.is_gradient_checkpointing and model.config._attn_implementation == "sdpa"
    assert counts[True] < 3 * sum(len(rollout.prompt) + len(rollout.completion) - 1 for rollout in rollouts)


def test_every_pass_runs_each_distinct_token_once(tmp_path):
    model, rollouts = make_tiny_model(), make_rollouts(prompt=(30, 40))
    model.save_pretrained(tmp_path / "reference")
    model.config.name_or_path = str(tmp_path / "reference")
    trainer = make_trainer(model, rollouts, tmp_path, batch=4, accumulation=4, beta=0.1, num_iterations=2)
    get_logprob_path(trainer, trainer.ref_model)
    policy, ref = count_tokens(model), count_tokens(trainer.ref_model)
    trainer.train()
    assert policy[True] == policy[False] == ref[False] == count_unique_tokens(rollouts)


def test_thirty_packed_steps_match_the_padded_run(tmp_path):
    runs = []
    for pack in (True, False):
        options = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 30, "entropy_coef": 0.01}
        trainer = make_trainer(
            make_tiny_model(), make_rollouts(8), tmp_path, batch=4, accumulation=2, pack_sequences=pack, **options
        )
        trainer.train()
        runs.append((trainer.model.state_dict(), get_logged_values(trainer, "entropy")))
    assert compute_max_relative_error(runs[0][0], make_tiny_model().state_dict()) > 0.01
    assert compute_max_relative_error(runs[0][0], runs[1][0]) < 1e-4
    assert runs[0][1] == pytest.approx(runs[1][1], rel=1e-4)
