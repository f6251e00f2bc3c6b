import os
import subprocess
import sys

import pytest

# The script holds the GIL from the collective until exit, and keeps the group alive, as imports in a real run do.
RANK_SCRIPT = """
import sys, time, torch, torch.distributed as dist
from trl_entropy.compat.gloo_exit import register_gloo_exit_delay

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = dist.group.WORLD
register_gloo_exit_delay()
sys.setswitchinterval(100)
dist.all_reduce(torch.ones(3), async_op=True)
end = time.monotonic() + 0.2
while time.monotonic() < end:
    pass
dist.destroy_process_group()
"""


@pytest.mark.engines
def test_rank_exits_cleanly_while_gloo_thread_waits_for_gil():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    for _ in range(3):  # without the exit delay, most attempts abort
        result = subprocess.run([sys.executable, "-c", RANK_SCRIPT], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
