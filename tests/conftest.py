import functools
import gc
import os

import pytest
import torch
from accelerate.utils import imports

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
# TRL rejects several GPUs in one process.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
torch.set_num_threads(1)  # the models are tiny, and the suite runs in several processes
# Each `unwrap_model` would parse the metadata of PEFT and DeepSpeed again, which takes as long as a tiny model's step.
imports._is_package_available = functools.cache(imports._is_package_available)


def pytest_collection_finish():
    """Freeze existing objects, so that the `gc.collect` in each `train` call skips the imported modules."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Unfreeze the objects, which Triton would otherwise report as leaks at interpreter exit."""
    gc.unfreeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
