"""The definition of a built-in task."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback

from ..compat.old_transformers import CHECKPOINTING_OPTION
from ..config import EntropyGRPOConfig
from ..hardware import device_settings
from ..trainer import EntropyGRPOTrainer

Policy = tuple[PreTrainedModel, PreTrainedTokenizerBase]

# Held-out accuracy is measured halfway and at the end.
_SHARED_SETTINGS: dict[str, Any] = {
    "eval_strategy": "steps",
    "eval_steps": 0.5,
    "per_device_eval_batch_size": 256,
    "logging_steps": 0.05,
    CHECKPOINTING_OPTION: False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class Task:
    """An initial policy, a dataset, a reward function and default training options."""

    load_policy: Callable[[], Policy]  # returns a new copy of the same weights on each call
    dataset: DatasetDict  # "train", and the held-out "test"
    reward: Callable[..., list[float]]
    settings: dict[str, Any]  # keyword arguments of `EntropyGRPOConfig`

    def trainer(self, output_dir: str | Path, **options: Any) -> EntropyGRPOTrainer:
        """Create a trainer for this task that prints no metrics.

        Args:
            output_dir: The directory of the run.
            **options: `EntropyGRPOConfig` options, which override `settings`.

        Returns:
            A trainer with a new copy of the initial policy.
        """
        config = EntropyGRPOConfig(str(output_dir), **_SHARED_SETTINGS | device_settings() | self.settings | options)
        model, tokenizer = self.load_policy()
        trainer = EntropyGRPOTrainer(
            model, self.reward, config, self.dataset["train"], self.dataset["test"], processing_class=tokenizer
        )
        trainer.remove_callback(PrinterCallback)
        return trainer
