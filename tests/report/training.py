"""A task that a tiny model can learn, and on which a collapse leaves held-out prompts unsolved."""

from datasets import Dataset
from trl import GRPOTrainer

from trl_entropy import EntropyGRPOTrainer

from ..support.models import make_tiny_model, make_tokenizer
from ..support.training import make_config

KEY_COUNT = 6
EVAL_OPTIONS = {"eval_strategy": "steps", "eval_steps": 10, "eval_on_start": True}


def make_policy():
    return make_tiny_model(num_hidden_layers=1, initializer_range=0.1)


def make_dataset(prefixes):
    return Dataset.from_list(
        [{"prompt": f"w{prefix} w{2 + key}", "key": key} for prefix in prefixes for key in range(KEY_COUNT)]
    )


def remainder_reward(completion_ids, key, **_):
    """Return 1 for each completion whose first token id modulo `KEY_COUNT` equals its prompt's `key`."""
    return [float(ids[0] % KEY_COUNT == expected) for ids, expected in zip(completion_ids, key, strict=True)]


def train_run(directory, model=None, reward=remainder_reward, held_out=None, upstream=False, callbacks=(), **options):
    defaults = {
        "batch": 32,
        "num_generations": 8,
        "per_device_eval_batch_size": 288,
        "max_completion_length": 1,
        "max_steps": 30,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "max_grad_norm": 1.0,
        "shuffle_dataset": True,
        "activation_checkpointing": False,
    }
    trainer = (GRPOTrainer if upstream else EntropyGRPOTrainer)(
        model or make_policy(),
        reward,
        make_config(directory, upstream, **defaults | options),
        make_dataset(range(20, 60)),
        held_out or make_dataset(range(60, 66)),
        processing_class=make_tokenizer(),
        callbacks=list(callbacks),
    )
    trainer.train()
    return trainer
