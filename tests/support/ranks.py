"""Launcher for multi-process tests."""

import os
import subprocess
import sys
from pathlib import Path


def run_on_two_ranks(module, *arguments):
    """Run `python -m module *arguments` on two CPU ranks under torchrun, and raise if either fails."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", module, *arguments]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed needs ninja on PATH
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PATH": search_path}
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=400)
