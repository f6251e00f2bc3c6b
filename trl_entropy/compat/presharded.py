"""Checkpoints for a model that transformers sharded at load time, as with tensor parallelism.

`Trainer` saves the weights of such a model, but can neither load them nor save its optimizer. Remove once it does both.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.trainer import SCHEDULER_NAME, Trainer

from ..patching import patch_attributes
from .old_transformers import load_optimizer_distributed, save_optimizer_distributed

# transformers treats any directory with "optimizer" in its name as FSDP optimizer state.
OPTIMIZER_DIRECTORY = "sharded_moments"


def is_presharded(model: Any) -> bool:
    """Return whether transformers sharded `model` at load time."""
    return getattr(model, "is_distributed_loading_by_transformers", False)


def bypass_save_only_model_check(model: Any, args: Any) -> AbstractContextManager[None]:
    """Temporarily set `args.save_only_model` if `model` is presharded; `Trainer.__init__` rejects it otherwise."""
    return patch_attributes(args, save_only_model=True) if is_presharded(model) else nullcontext()


def shard_weights_on_load(model: torch.nn.Module) -> Any:
    """Return a context manager in which `model.load_state_dict` shards full tensors, if `model` is presharded."""

    def shard_state_dict(module: torch.nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
        for name, parameter in model.named_parameters(remove_duplicate=False):
            weight = state_dict.get(name)
            if isinstance(parameter, DTensor) and weight is not None and not isinstance(weight, DTensor):
                state_dict[name] = distribute_tensor(
                    weight, parameter.device_mesh, parameter.placements, src_data_rank=None
                )

    return model.register_load_state_dict_pre_hook(shard_state_dict) if is_presharded(model) else nullcontext()


def save_optimizer(trainer: Trainer, directory: Path) -> None:
    """Save the sharded optimizer state and the scheduler state of `trainer` in the checkpoint `directory`."""
    save_optimizer_distributed(trainer.model, trainer.optimizer.optimizer, str(directory / OPTIMIZER_DIRECTORY))
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), directory / SCHEDULER_NAME)


def load_optimizer(trainer: Trainer, directory: Path) -> None:
    """Load the sharded optimizer state and the scheduler state of `trainer` from the checkpoint `directory`."""
    load_optimizer_distributed(trainer.model, trainer.optimizer.optimizer, str(directory / OPTIMIZER_DIRECTORY))
    trainer.lr_scheduler.load_state_dict(torch.load(directory / SCHEDULER_NAME, weights_only=True))
