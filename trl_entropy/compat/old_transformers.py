"""Names that transformers has moved or renamed. Remove once the minimum transformers version is 5.23."""

from transformers import TrainingArguments

try:
    from transformers.distributed.checkpoint import load_optimizer_distributed, save_optimizer_distributed
except ModuleNotFoundError:
    from transformers.distributed.utils import (  # type: ignore[no-redef]
        load_optimizer_distributed,
        save_optimizer_distributed,
    )

# Where `activation_checkpointing` exists, `gradient_checkpointing` gives a deprecation warning.
CHECKPOINTING_OPTION = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)

__all__ = ["CHECKPOINTING_OPTION", "load_optimizer_distributed", "save_optimizer_distributed"]
