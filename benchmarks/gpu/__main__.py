"""The GPU check: samples and gradients, then speed, memory and profiles beside upstream TRL. It needs no network.

python -m benchmarks.gpu [PART ...] [--output FILE] [--rehearse]

The first part is sized for about four minutes on an H100. Each result is printed and appended to the output
file as soon as it is known. `--rehearse` runs the same code at a tiny size, on a CPU if there is no GPU.
"""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
# TRL rejects several GPUs in one process.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

from ..measure import DEVICE
from . import full_step, parts
from .results import ResultLog


def run_headline(log: ResultLog) -> None:
    full_step.check_samples(log)
    parts.check_gradients(log)
    full_step.compare_full_steps(log, "Qwen2.5-1.5B", False, ["generate"])


def run_decoding(log: ResultLog) -> None:
    for uses_lora in (False, True):
        full_step.time_decoding(log, uses_lora=uses_lora)


def run_full_steps(log: ResultLog, uses_lora: bool) -> None:
    for shape_name in full_step.SHAPES:
        full_step.compare_full_steps(log, shape_name, uses_lora, ["generate", "continuous batching"])


PARTS: dict[str, Callable[[ResultLog], None]] = {
    "headline": run_headline,
    "decoding": run_decoding,
    "steps": lambda log: run_full_steps(log, uses_lora=False),
    "lora_steps": lambda log: run_full_steps(log, uses_lora=True),
    **parts.PARTS,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.jsonl"))
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is called {', '.join(unknown_names)}. Choose from {', '.join(PARTS)}.")
    if DEVICE.type != "cuda" and not arguments.rehearse:
        parser.error("PyTorch sees no CUDA GPU. To run the check at a tiny size on the CPU, add --rehearse.")
    log = ResultLog(arguments.output, arguments.rehearse)
    print(log.conditions)
    for log.part in arguments.parts or PARTS:
        print(f"\n## {log.part}\n", flush=True)
        start = time.perf_counter()
        try:
            PARTS[log.part](log)
        except Exception:  # the other parts are independent
            log.record(error=traceback.format_exc())
        log.record(part_seconds=round(time.perf_counter() - start))
    return log.has_error


if __name__ == "__main__":
    sys.exit(main())
