"""The scenarios that each distributed backend trains. Each of two data-parallel ranks takes two groups per step."""

from peft import LoraConfig, get_peft_model

from .models import make_tiny_model
from .training import make_rollouts

ALL_METHODS = {
    "entropy_control": "target",
    "entropy_target": 4.0,
    "top_entropy_quantile": 0.5,
    "clip_cov_ratio": 0.02,
    "kl_cov_ratio": 0.05,
    "replay_buffer_class": "SSRReplayBuffer",
    "num_iterations": 2,
    "max_steps": 6,
    "learning_rate": 0.01,
    "optim": "adamw_torch",
    "adam_epsilon": 0.1,  # large, so that Adam does not magnify rounding
    "lr_scheduler_type": "linear",
    "save_strategy": "steps",
    "save_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 3,
}
# The floors act on most rollouts, and only the first step's second rank has truncated ones.
AUTO = {
    "entropy_control": "auto",
    "entropy_target": 4.5,
    "mask_truncated_completions": True,
    "max_steps": 3,
    "learning_rate": 0.01,
}
AUTO_ROLLOUTS = [
    rollout._replace(reward=rollout.reward**4, completion=rollout.completion[: -1 if 9 <= index < 14 else None])
    for index, rollout in enumerate(make_rollouts(groups=8, zero_variance_groups=[1, 6]))
]
BONUS = {"entropy_coef": 0.3}
ROLLOUTS = make_rollouts()
UNEVEN = make_rollouts(2, completion=(30, 60)) + make_rollouts(
    2, seed=1, completion=(5, 40), zero_variance_groups=[0, 1]
)
# name -> model options, rollouts, training options
SCENARIOS = {
    "bonus": ({}, ROLLOUTS, BONUS),
    "kl": ({}, ROLLOUTS, BONUS | {"beta": 0.2}),
    "tied": ({"tie_word_embeddings": True}, ROLLOUTS, BONUS),
    "lora": ({}, ROLLOUTS, BONUS),
    "rank-without-tokens": (
        {},
        ROLLOUTS[:8] + [rollout._replace(completion=rollout.completion[:-1]) for rollout in ROLLOUTS[8:]],
        BONUS | {"mask_truncated_completions": True},
    ),
    "rank-all-zero-variance": ({}, make_rollouts(completion=(35, 45), zero_variance_groups=[2, 3]), {}),
    # One rank samples the only rollouts with a gradient. In micro-batches of 2, some need no forward at all.
    "uneven": ({}, UNEVEN, {"batch": 2}),
    # The second rank has no memory for activations, which the backends that need equal checkpointing must detect.
    "rank-without-memory": ({}, ROLLOUTS, BONUS),
    # The ranks have memory for different numbers of layers.
    "limited-memory": ({"num_hidden_layers": 16}, ROLLOUTS, BONUS),
    "mixin": ({}, ROLLOUTS, BONUS),
    "rank-padded": ({}, ROLLOUTS, BONUS),
    "auto": ({}, AUTO_ROLLOUTS, AUTO),
    "refill": (
        {},
        # Low rewards make the prompts difficult enough for the floors to act.
        [x._replace(reward=x.reward**8) for x in make_rollouts(groups=8, zero_variance_groups=[0, 2, 3, 5])],
        AUTO | {"dynamic_sampling": True},
    ),
    "everything": ({}, make_rollouts(groups=9, zero_variance_groups=[1, 2, 3, 6]), ALL_METHODS),
}
COMPILED_SCENARIOS = ("bonus", "tied", "lora")


def make_base_model(name):
    return make_tiny_model(vocab_size=98, **SCENARIOS[name][0])  # tensor parallelism needs an even vocabulary


def make_reference_model():
    return make_tiny_model(vocab_size=98, initializer_range=0.2)


def add_scenario_adapter(name, model):
    if name != "lora":
        return model
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"))
