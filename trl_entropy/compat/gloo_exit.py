"""Prevents a CPU rank from aborting at exit. Remove once `destroy_process_group` joins Gloo's threads.

A Gloo thread needs the GIL to free the tensors of the last collective. If Python shuts down while it waits, the process
aborts with SIGABRT, and the launcher terminates the other ranks, even one that is still saving the model.
"""

import atexit
import time

import torch.distributed as dist

# The threads cannot be joined from Python. Sleeping releases the GIL and the CPU to them.
_EXIT_DELAY_SECONDS = 0.5


def register_gloo_exit_delay() -> None:
    """Register a short sleep at interpreter exit if the initialized process group uses Gloo."""
    if dist.is_initialized() and "gloo" in dist.get_backend_config():
        atexit.register(time.sleep, _EXIT_DELAY_SECONDS)
