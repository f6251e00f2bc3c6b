"""Builds our trainer or the upstream one, on fixed random rollouts of a given shape."""

import math
import os
import random
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer

from trl_entropy import EntropyGRPOConfig, EntropyGRPOTrainer
from trl_entropy.hardware import device_settings
from trl_entropy.sentence_task import MODEL

from .measure import DEVICE, get_synchronized_time

# Untimed steps. The first, on short sequences, compiles and creates the optimizer state. The second allocates memory.
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Case:
    """The rollouts of a step, with log-uniform lengths between the bounds."""

    prompt: tuple[int, int]
    completion: tuple[int, int]
    options: dict[str, Any] = field(default_factory=dict)
    shape: dict[str, Any] | None = None  # a random model of this config, instead of the pretrained one
    groups: int = 2
    group_size: int = 8
    micro_batch: int = 8
    zero_variance_groups: int = 0  # groups with zero reward variance
    system_prompt: int = 0  # the length of a prefix that all prompts share
    lora: bool = False
    shared_prompts: bool = True
    same_lengths: bool = False  # in every step, for kernels that are built for each shape
    generate: bool = False  # sample with the model, and time the full step
    repeats: int = 1  # multiplies the number of timed steps
    seed: int = 0


def make_step_rollouts(case: Case, step: int, vocab_size: int) -> dict[str, Any]:
    """Return the output of a `rollout_func` for `step`, which is the same for both trainers."""
    token_rng = random.Random(f"{case.seed} {step}")
    length_rng = random.Random(f"lengths {case.seed} {0 if case.same_lengths else step}")
    prompt_bounds, completion_bounds = (case.prompt, case.completion) if step else ((8, 8), (44, 44))

    def sample_tokens(bounds: tuple[int, int]) -> list[int]:
        return token_rng.choices(range(3, vocab_size), k=round(math.exp(length_rng.uniform(*map(math.log, bounds)))))

    indices = range(case.groups * case.group_size)
    system_prompt = token_rng.choices(range(3, vocab_size), k=case.system_prompt)
    prompts = [system_prompt + sample_tokens(prompt_bounds) for _ in indices]
    return {
        "prompt_ids": [prompts[index - index % case.group_size if case.shared_prompts else index] for index in indices],
        "completion_ids": [sample_tokens(completion_bounds) for _ in indices],
        "logprobs": None,
        "given": [float(index // case.group_size < case.zero_variance_groups or index % 2) for index in indices],
    }


class StepRecorder(TrainerCallback):
    """Records each step's seconds and embedded tokens, and the number of compiled graphs at its end."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.tokens: list[int] = []
        self.graph_counts: list[int] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.tokens.append(0)
        self.start = get_synchronized_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(get_synchronized_time() - self.start)
        self.graph_counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    def count_tokens(self, module: Any, args: Any) -> None:
        if self.tokens:
            self.tokens[-1] += args[0].numel()


class LastStepContext(TrainerCallback):
    """Runs the last step inside `context`."""

    def __init__(self, context: AbstractContextManager[Any]) -> None:
        self.context = context
        self.stack = ExitStack()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps - 1:
            self.stack.enter_context(self.context)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.stack.close()


def load_model(case: Case) -> tuple[Any, Any]:
    """Return the model of `case` and its tokenizer."""
    if not case.shape:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(MODEL)
    shape = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 32_768}
    shape |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2} | case.shape
    torch.manual_seed(case.seed)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "<bos>": 1, "<eos>": 2}, "<pad>"))
    return model, PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def build_trainer(
    case: Case, upstream: bool, steps: int, output_directory: str, attention: str | None = None
) -> tuple[GRPOTrainer, StepRecorder]:
    """Return a trainer for `steps` steps after the warm-up, in bf16 if the device supports it, and its recorder."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    model, tokenizer = load_model(case)
    if attention:
        model.config._attn_implementation_internal = attention
    options = device_settings() | {
        "num_generations": case.group_size,
        "per_device_train_batch_size": case.micro_batch,
        "gradient_accumulation_steps": case.groups * case.group_size // case.micro_batch,
        "max_completion_length": case.completion[1],
        "max_steps": WARM_UP_STEPS + steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    question = "Question {}: a train leaves at nine and covers 120 km at 80 km an hour. When does it arrive, and why?"
    numbers = range(case.groups * (WARM_UP_STEPS + steps))
    prompts = [[{"role": "user", "content": question.format(n)}] if case.generate else "" for n in numbers]

    def compute_rewards(prompts: list[Any], given: list[float] | None = None, **_: Any) -> list[float]:
        return given or [random.random() for _ in prompts]

    def get_fixed_rollouts(_: Any, trainer: GRPOTrainer) -> dict[str, Any]:
        return prepared[min(trainer.state.global_step, len(prepared) - 1)]

    vocab_size = model.config.vocab_size
    prepared = (
        [] if case.generate else [make_step_rollouts(case, step, vocab_size) for step in range(WARM_UP_STEPS + steps)]
    )
    config = (GRPOConfig if upstream else EntropyGRPOConfig)(output_directory, **options | case.options)
    trainer = (GRPOTrainer if upstream else EntropyGRPOTrainer)(
        *(model, compute_rewards, config, Dataset.from_dict({"prompt": prompts})),
        processing_class=tokenizer,
        callbacks=[recorder := StepRecorder()],
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if case.lora else None,
        rollout_func=None if case.generate else get_fixed_rollouts,
    )
    trainer.remove_callback(PrinterCallback)
    model.get_input_embeddings().register_forward_pre_hook(recorder.count_tokens)
    return trainer, recorder
