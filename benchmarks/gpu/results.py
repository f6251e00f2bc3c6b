"""The raw results of the GPU check, with their conditions."""

import json
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..measure import DEVICE


class ResultLog:
    """Prints each result, and appends it to `path` as a line of JSON."""

    def __init__(self, path: Path, is_rehearsal: bool) -> None:
        self.path = path
        self.is_rehearsal = is_rehearsal
        self.part = ""
        self.has_error = False
        self.conditions = {
            "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU",
            "date": datetime.now(UTC).date().isoformat(),
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "transformers", "trl", "peft")},
            "rehearsal": is_rehearsal,
        }
        path.parent.mkdir(parents=True, exist_ok=True)

    def record(self, details: Any = None, **values: Any) -> None:
        """Record `values`. `details` go to the file only, and a value named `error` fails the check."""
        self.has_error |= "error" in values
        cells = (f"{name}={value:.3g}" if type(value) is float else f"{name}={value}" for name, value in values.items())
        print(", ".join(cells), flush=True)
        result = {
            "part": self.part,
            **values,
            **({"details": details} if details else {}),
            "conditions": self.conditions,
        }
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)
