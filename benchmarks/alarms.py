"""Measure the alarms' false positive rate and their lead time on a collapse: `python -m benchmarks.alarms DIRECTORY`.

It trains tiny random models with real sampling, for about six minutes on one core. Each run's log stays in DIRECTORY,
and an existing log is replayed, so a change to the alarms is evaluated in seconds. To tune the alarms, use another
`--first-seed`, and reserve the default one for the reported result.
"""

import argparse
import logging
import random
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from trl_entropy import EntropyGRPOConfig, EntropyGRPOTrainer
from trl_entropy.entropy_trend import StepMeasurement
from trl_entropy.monitoring import runlog
from trl_entropy.monitoring.alarms import Alarms

from .measure import print_row

# The token ids below `EOS_ID` are numbers.
EOS_ID, COMPLETION_LENGTH = 62, 8
FROZEN_SEEDS, FROZEN_STEPS, MAX_STEPS = 50, 60, 100
# A model's output layer is multiplied by its sharpness, which sets its entropy.
FROZEN_SHARPNESS = (1, 80)
COLLAPSING_SHARPNESS = (1, 2.5)
# Whether a token is correct, given the previous one. The reward is the fraction of correct tokens.
TASKS: dict[str, Callable[[int, int], bool]] = {
    "multiple": lambda previous, token: token % 5 == 0,
    "high": lambda previous, token: token >= 50,
    "repeat": lambda previous, token: token // 16 == previous // 16,
}


class AlarmResult(NamedTuple):
    start: float  # from an evaluation before training, which is independent of the alarms' own estimate
    entropy: list[float]
    alarms: list[tuple[int, str]]

    def find_collapse_step(self) -> int | None:
        """Return the first step at which the centered five-step median of entropy is below a fifth of `start`."""
        center_steps = range(3, len(self.entropy) - 1)
        return next((step for step in center_steps if median(self.entropy[step - 3 : step + 2]) < self.start / 5), None)


class StopOnCollapseCallback(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        entropy = [entry["entropy"] for entry in state.log_history if "entropy" in entry]
        if len(entropy) >= 8 and max(entropy[-5:]) < state.log_history[0]["eval_entropy"] / 5:
            control.should_training_stop = True


def train_run(directory: Path, seed: int, sharpness: float, task: str, batch_size: int, learning_rate: float) -> None:
    words = [*map(str, range(EOS_ID)), "<eos>", "<pad>"]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": EOS_ID, "pad_token_id": EOS_ID + 1}
    model = LlamaForCausalLM(LlamaConfig(initializer_range=0.2, **sizes, **tokens))
    model.lm_head.weight.data *= sharpness
    rng = random.Random(seed)
    data = Dataset.from_dict({"prompt": [" ".join(rng.choices(words[:EOS_ID], k=3)) for _ in range(256)]})

    def compute_rewards(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        sequences = ([int(prompt.split()[-1]), *ids] for prompt, ids in zip(prompts, completion_ids, strict=True))
        return [
            sum(map(TASKS[task], row, [token for token in row[1:] if token < EOS_ID])) / COMPLETION_LENGTH
            for row in sequences
        ]

    config = EntropyGRPOConfig(
        str(directory),
        seed=seed,
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        max_steps=MAX_STEPS if learning_rate else FROZEN_STEPS,
        per_device_train_batch_size=batch_size,
        max_completion_length=COMPLETION_LENGTH,
        eval_on_start=True,
        per_device_eval_batch_size=256,
        num_generations_eval=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = EntropyGRPOTrainer(model, compute_rewards, config, data, data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    if learning_rate:
        trainer.add_callback(StopOnCollapseCallback())
    trainer.train()


def replay_run(root: Path, *case: Any) -> AlarmResult:
    directory = root / "-".join(map(str, case))
    path = directory / runlog.FILE_NAME
    if not path.exists() or runlog.get_status(runlog.read(path)) in ("running", "failed"):
        train_run(directory, *case)
    records, alarms = runlog.read(path), Alarms()
    steps = [record for record in records if record["kind"] == "step"]
    return AlarmResult(
        next(record["metrics"]["entropy"] for record in records if record["kind"] == "eval"),
        [record["metrics"]["entropy"] for record in steps],
        [
            (record["step"], name)
            for record in steps
            for name in alarms.check_step(StepMeasurement.from_record(record), None, {})
        ],
    )


def print_frozen_table(root: Path, first_seed: int) -> None:
    print_row("Frozen policy, 8 completions per step", "Range of a step's entropy", "Runs", "Alarms", header=True)
    for sharpness in FROZEN_SHARPNESS:
        results = [replay_run(root, first_seed + seed, sharpness, "multiple", 8, 0.0) for seed in range(FROZEN_SEEDS)]
        entropy = [value for result in results for value in result.entropy]
        alarms = sum(len(result.alarms) for result in results)
        print_row(f"{fmean(entropy):.2g} nats", f"{min(entropy):.1g} to {max(entropy):.2g}", len(results), alarms)


def print_collapse_table(root: Path, first_seed: int) -> None:
    columns = ("Collapsed runs", "Alarm before a fifth", "Median lead, steps", "The other alarms, steps late")
    print_row("Start", "Completions per step", *columns, header=True)
    for sharpness, batch_size in product(COLLAPSING_SHARPNESS, (8, 16, 64)):
        cases = enumerate(product(TASKS, (4e-3, 8e-3, 16e-3)), first_seed)
        results = [
            replay_run(root, seed, sharpness, task, batch_size, learning_rate) for seed, (task, learning_rate) in cases
        ]
        lead_times: list[float] = []
        for result in results:
            if collapse_step := result.find_collapse_step():
                alarm_step = next((step for step, name in result.alarms if name == "collapse"), float("inf"))
                lead_times.append(collapse_step - alarm_step)
        delays = ", ".join(f"{-lead:.0f}" for lead in sorted(lead_times, reverse=True) if lead <= 0)
        delays = delays.replace("inf", "never").replace("-0", "0")
        start = f"{fmean(result.start for result in results):.1f} nats"
        print_row(start, batch_size, len(lead_times), sum(lead > 0 for lead in lead_times), median(lead_times), delays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print_frozen_table(arguments.directory, arguments.first_seed)
    print()
    print_collapse_table(arguments.directory, arguments.first_seed)
