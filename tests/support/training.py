"""Trainers that run `train()` on fixed rollouts. The default optimizer is SGD with a learning rate of 1."""

import random
from typing import NamedTuple

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from trl_entropy import EntropyGRPOConfig, EntropyGRPOTrainer

from .models import EOS_TOKEN_ID, VOCAB_SIZE, make_tokenizer

GROUP_SIZE = 4


class FixedRollout(NamedTuple):
    prompt: list
    completion: list
    reward: float
    env_mask: list | None = None


def make_rollouts(groups=4, seed=0, prompt=(3, 12), completion=(2, 40), zero_variance_groups=()):
    """Return `groups` groups of `GROUP_SIZE` random rollouts.

    `prompt` and `completion` are inclusive length ranges. `zero_variance_groups` holds group indices.
    """
    rng = random.Random(seed)

    def sample_token_ids(count):
        return [rng.randrange(2, VOCAB_SIZE) for _ in range(count)]

    prompts = [sample_token_ids(rng.randint(*prompt)) for _ in range(groups)]
    return [
        FixedRollout(
            ids,
            [*sample_token_ids(rng.randint(*completion) - 1), EOS_TOKEN_ID],
            1.0 if group in zero_variance_groups else rng.random(),
        )
        for group, ids in enumerate(prompts)
        for _ in range(GROUP_SIZE)
    ]


def make_config(output_directory, upstream=False, batch=16, accumulation=1, **options):
    """Return a one-step CPU config with `options` applied: a `GRPOConfig` if `upstream`, else the plugin's."""
    defaults = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_generations": GROUP_SIZE,
        "max_completion_length": 48,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "bf16": False,
        "use_cpu": True,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return (GRPOConfig if upstream else EntropyGRPOConfig)(str(output_directory), **defaults | options)


def make_trainer(model, rollouts, output_directory, upstream=False, peft_config=None, **options):
    """Return a trainer that uses `rollouts` and their rewards instead of sampling."""

    def rollout_func(prompts, trainer):
        rank_offset = trainer.accelerator.process_index // trainer._tp_size * len(prompts)
        selected = [
            rollouts[int(prompt) * GROUP_SIZE + (rank_offset + index) % GROUP_SIZE]
            for index, prompt in enumerate(prompts)
        ]
        output = {
            "prompt_ids": [rollout.prompt for rollout in selected],
            "completion_ids": [rollout.completion for rollout in selected],
            "logprobs": None,
            "fixed_rewards": [rollout.reward for rollout in selected],
        }
        if any(rollout.env_mask for rollout in rollouts):
            output["env_mask"] = [rollout.env_mask or [1] * len(rollout.completion) for rollout in selected]
        return output

    dataset = Dataset.from_dict({"prompt": [str(group) for group in range(len(rollouts) // GROUP_SIZE)]})
    return (GRPOTrainer if upstream else EntropyGRPOTrainer)(
        *(
            model,
            lambda fixed_rewards, **_: fixed_rewards,
            make_config(output_directory, upstream, **options),
            dataset,
            dataset,
        ),
        processing_class=make_tokenizer(),
        rollout_func=rollout_func,
        peft_config=peft_config,
    )


def make_sampling_trainer(model, output_directory, reward=None, upstream=False, peft_config=None, **options):
    """Return a trainer that samples from `model`. The default `reward` is 1 if the first token is even."""

    def reward_even_first_token(completion_ids, **_):
        return [float(ids[0] % 2 == 0) for ids in completion_ids]

    dataset = Dataset.from_dict({"prompt": [" ".join(f"w{n + k}" for k in range(1 + n % 3)) for n in range(2, 34)]})
    defaults = {"optim": "adamw_torch", "learning_rate": 3e-3, "max_completion_length": 6, "max_grad_norm": 1.0}
    return (GRPOTrainer if upstream else EntropyGRPOTrainer)(
        *(
            model,
            reward or reward_even_first_token,
            make_config(output_directory, upstream, **defaults | options),
            dataset,
            dataset.take(4),
        ),
        processing_class=make_tokenizer(),
        peft_config=peft_config,
    )


class GradientRecorder(TrainerCallback):
    """Records the gradients before each optimizer step in `steps`."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append({name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.grad is not None})


def train_and_record_gradients(trainer, **options):
    """Run `trainer.train(**options)` and return one dict of gradients by parameter name for each step."""
    trainer.add_callback(recorder := GradientRecorder())
    trainer.train(**options)
    return recorder.steps


def get_logged_values(trainer, name):
    """Return the logged values of the metric `name`, in order."""
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def compute_max_relative_error(actual, expected):
    """Return the maximum relative L2 error over the tensors of `actual`.

    The denominator is at least 1% of the largest norm in `expected`, so that near-zero tensors do not dominate.
    """
    assert expected.keys() <= actual.keys()
    scale = max(value.norm() for value in expected.values())
    assert scale > 0
    pairs = ((actual[name].double(), expected.get(name, torch.zeros(())).double()) for name in actual)
    return torch.stack([(a - b).norm() / max(b.norm(), 0.01 * scale) for a, b in pairs]).max().item()


def get_replay_buffer_ids(trainer):
    """Return the ids of the rollouts in the replay buffer, or `None` if replay is disabled."""
    replay = trainer._entropy_state.replay
    return replay and [rollout.row_id for rollout in replay.stored_rollouts]


def get_logprob_path(trainer, model=None):
    """Return the log-prob implementation that `trainer` selects for `model`."""
    return trainer._logprob_computer.get_forward_path(
        model or trainer.model, trainer._get_logprob_options(trainer._sync_config())
    )
