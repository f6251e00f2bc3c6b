"""Saves and loads padded micro-batches and unpadded rollouts as safetensors files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from ..data.rollout import Rollout
from ..trl_adapter.batch_format import METADATA_DTYPES, RolloutBatch
from .files import VERSION

_METADATA = {"version": str(VERSION)}
_STORED_NAMES = ("prompt", "completion", "scored", "weights", "advantages", "attention_mask", *METADATA_DTYPES)
_FIELD_BY_STORED_NAME = {"scored": "loss_positions", "per_row": "per_sequence"}  # where `Rollout`'s name differs


def save_batches(path: Path, batches: Sequence[RolloutBatch]) -> None:
    """Write `batches` to `path` with keys `INDEX/KEY`. Write nothing if any value is not a tensor, such as images."""
    tensors: dict[str, Any] = {f"{index}/{key}": x for index, batch in enumerate(batches) for key, x in batch.items()}
    if tensors and all(isinstance(x, torch.Tensor) for x in tensors.values()):
        copies = {name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}
        torch_files.save_file(copies, path, metadata=_METADATA)


def load_batches(path: Path, device: torch.device | str, temperature: float | None) -> list[RolloutBatch]:
    """Read the micro-batches at `path` onto `device`. Pass `temperature` for version 1, whose batches lack it."""
    batches: dict[int, dict[str, torch.Tensor]] = {}
    for name, tensor in torch_files.load_file(path).items():
        index, key = name.split("/", 1)
        batch = batches.setdefault(int(index), {})
        batch[key] = tensor.to(device, copy=True)
        if key == "row_id" and temperature is not None:
            batch["sampler_temperature"] = torch.full_like(batch[key], temperature, dtype=torch.float32)
    return [cast(RolloutBatch, batches[index]) for index in sorted(batches)]


def save_rollouts(path: Path, rollouts: Sequence[Rollout]) -> None:
    """Write `rollouts` to `path` without padding. Values that a trainer subclass added are saved only if numeric.

    For each field, `values/` holds the concatenated values, `shapes/` their shapes, and `rows/` the indices of the
    rollouts that have the field.
    """
    fields: dict[str, dict[int, np.ndarray]] = {}
    for index, rollout in enumerate(rollouts):
        values = {name: getattr(rollout, _FIELD_BY_STORED_NAME.get(name, name)) for name in _STORED_NAMES}
        values |= {f"per_token/{key}": x for key, x in rollout.per_token.items()}
        values |= {f"per_row/{key}": x for key, x in rollout.per_sequence.items()}
        for name, value in values.items():
            if isinstance(value, np.ndarray | np.generic | int | float):
                fields.setdefault(name, {})[index] = np.asarray(value)
    arrays = {}
    for name, by_index in fields.items():
        arrays[f"values/{name}"] = np.concatenate([value.ravel() for value in by_index.values()])
        arrays[f"shapes/{name}"] = np.array([value.shape for value in by_index.values()], np.int64)
        arrays[f"rows/{name}"] = np.array(list(by_index))
    numpy_files.save_file(arrays, path, metadata=_METADATA)


def load_rollouts(path: Path) -> list[Rollout]:
    """Read the rollouts that `save_rollouts` wrote to `path`."""
    arrays = numpy_files.load_file(path)
    rollouts: list[dict[str, Any]] = [{} for _ in arrays["rows/prompt"]]
    for name in (name.removeprefix("values/") for name in arrays if name.startswith("values/")):
        shapes = arrays[f"shapes/{name}"]
        parts = np.split(arrays[f"values/{name}"], shapes.prod(1).cumsum()[:-1])
        field, _, key = name.partition("/")
        field = _FIELD_BY_STORED_NAME.get(field, field)
        for index, shape, part in zip(arrays[f"rows/{name}"], shapes, parts, strict=True):
            value = part.reshape(shape).copy()
            if key:
                rollouts[index].setdefault(field, {})[key] = value
            else:
                rollouts[index][field] = value.item() if field in METADATA_DTYPES else value
    return [Rollout(**fields) for fields in rollouts]
