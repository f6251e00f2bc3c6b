"""Overhead relative to upstream TRL: host synchronizations, device memory and host memory."""

import tracemalloc
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..support.models import EOS_TOKEN_ID, make_tiny_model
from ..support.training import make_rollouts, make_trainer
from ..support.upstream import EventCallback

REPLAY_OPTIONS = {"replay_buffer_class": "SSRReplayBuffer"}
_HOST_READ_OPS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_DATA_DEPENDENT_SHAPE_OPS = {"nonzero", "masked_select", "unique", "bincount"}


class HostSyncCounter(TorchFunctionMode):
    """Counts the torch calls that would cause a host synchronization on a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        is_mask_or_list_index = any(isinstance(x, list) or getattr(x, "dtype", None) is torch.bool for x in indices)
        # The string "cpu" is the host on any machine. A `torch.device` stands for the accelerator.
        is_host_to_device_copy = name == "new_tensor" or (
            name in ("tensor", "as_tensor") and kwargs.get("device") not in (None, "cpu")
        )
        self.count += (
            name in _HOST_READ_OPS
            or name in _DATA_DEPENDENT_SHAPE_OPS
            or is_mask_or_list_index
            or is_host_to_device_copy
        )
        return function(*args, **kwargs)


def count_host_syncs_per_step(output_directory, is_upstream, accumulation, **options):
    rollouts = make_rollouts(8, completion=(35, 45), zero_variance_groups=[0, 1, 4, 5])
    options |= {"batch": 16 // accumulation, "accumulation": accumulation, "max_steps": 2, "learning_rate": 0.01}
    trainer = make_trainer(make_tiny_model(), rollouts, output_directory, is_upstream, **options)
    counts = []
    trainer.add_callback(EventCallback(step_end=lambda _: counts.append(sync_counter.count)))
    with HostSyncCounter() as sync_counter:
        trainer.train()
    return counts[1] - counts[0]


@pytest.mark.parametrize(
    ("options", "max_extra_syncs"),
    [
        ({}, 4),
        ({"entropy_control": "auto"}, 4),
        ({"entropy_coef": 0.1, "clip_cov_ratio": 0.1}, 4),
        (REPLAY_OPTIONS | {"entropy_control": "target", "clip_cov_ratio": 0.1}, 5),
    ],
)
def test_extra_host_syncs_are_bounded_and_independent_of_micro_batch_count(options, max_extra_syncs, tmp_path):
    upstream_counts = [count_host_syncs_per_step(tmp_path, True, accumulation) for accumulation in (2, 8)]
    plugin_counts = [count_host_syncs_per_step(tmp_path, False, accumulation, **options) for accumulation in (2, 8)]
    assert upstream_counts[1] > upstream_counts[0] + 6 * 5
    assert plugin_counts[0] <= upstream_counts[0] + max_extra_syncs
    assert plugin_counts[1] - plugin_counts[0] <= upstream_counts[1] - upstream_counts[0]


class BatchTensorMemoryTracker(TorchDispatchMode):
    """Records the peak bytes held by tensors whose first dimension is `batch_size`."""

    def __init__(self, batch_size):
        super().__init__()
        self.batch_size, self.storage_bytes, self.peak_bytes = batch_size, {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dim() > 1 and result.shape[0] == self.batch_size:
            storage = result.untyped_storage()
            if id(storage) not in self.storage_bytes:
                self.storage_bytes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.storage_bytes.pop, id(storage))
                self.peak_bytes = max(self.peak_bytes, sum(self.storage_bytes.values()))
        return result


def make_trainer_with_long_completion(output_directory, is_upstream, length, **options):
    rollouts = make_rollouts(groups=25, completion=(2, 4), zero_variance_groups=[3])
    rollouts[5] = rollouts[5]._replace(completion=[7] * (length - 1) + [EOS_TOKEN_ID])
    model = make_tiny_model(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, hidden_size=8)
    options |= {"batch": 10, "accumulation": 10, "num_iterations": 2, "top_entropy_quantile": 0.5}
    return make_trainer(model, rollouts, output_directory, is_upstream, **options)


def test_long_completion_uses_no_more_tensor_memory_than_upstream(tmp_path):
    peaks = []
    for is_upstream in (False, True):
        trainer = make_trainer_with_long_completion(tmp_path, is_upstream, 300, **{} if is_upstream else REPLAY_OPTIONS)
        with BatchTensorMemoryTracker(100) as tracker:
            trainer.train()
        peaks.append(tracker.peak_bytes)
    assert 16 * 100 * 300 < peaks[0] <= peaks[1]


def test_long_completion_does_not_pad_other_sequences_on_host(tmp_path):
    peaks = []
    for length in (1000, 2000):
        trainer = make_trainer_with_long_completion(tmp_path, False, length, **REPLAY_OPTIONS)
        trace_memory = EventCallback(
            step_begin=lambda _: tracemalloc.start(),
            step_end=lambda _: peaks.append(tracemalloc.get_traced_memory()[1]),
        )
        trainer.add_callback(trace_memory)
        trainer.train()
        tracemalloc.stop()
    assert 0 < peaks[1] - peaks[0] < 4 * 100 * 1000  # bytes of one float32 array padded to the longest sequence
