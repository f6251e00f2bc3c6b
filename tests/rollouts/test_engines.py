"""Two ranks that share and drop different sequences stay synchronized, and each gets upstream's samples."""

import pytest
import torch

from tests.support.ranks import run_on_two_ranks

from ..support.scenarios import make_base_model

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero3", "tp"])
def test_two_ranks_sample_upstream_tokens(backend, tmp_path):
    make_base_model("tied").save_pretrained(tmp_path / "models/tied")
    run_on_two_ranks("tests.rollouts.distributed_worker", backend, tmp_path)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)]
    for rank, result in enumerate(ranks):
        assert result["backend"] == backend
        assert result["path"] == ("CAPTURED" if backend == "ddp" else "DYNAMIC")
        assert len(result["turns"]) == 3
        for step, turn in enumerate(result["turns"]):
            assert turn["ours"]["tokens"] == turn["upstream"]["tokens"]
            batch_sizes = turn["ours"]["batch_sizes"]
            assert batch_sizes[0] == (8 if rank and step and backend != "tp" else 2)
            assert batch_sizes[-1] < 8
    if backend != "tp":  # one rank must have continued after its own sequences finished
        longest = [[max(map(len, turn["ours"]["tokens"])) for turn in result["turns"]] for result in ranks]
        assert longest[0][:2] != longest[1][:2]
