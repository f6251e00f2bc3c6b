"""Capturing a decoding step in a CUDA graph, and verifying the replay against the eager step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from .errors import UnsupportedError
from .random_state import RandomState

Step = Callable[[], Tensor]
# Of the error in the logits, relative to their spread. A replay runs the same kernels, but atomic sums may reorder.
_REPLAY_TOLERANCE = 0.02
_MIN_FREE_BYTES = 2**32  # that the driver should have left for the activations and logits of a step


class StepRecorder(Protocol):
    """Records the steps of one call of `generate`. The tests have a recorder for the CPU."""

    def record(self, step: Step) -> tuple[Tensor, Step]:
        """Execute `step` once, and return its output and a function that replays its operators."""

    def close(self) -> None:
        """Release the memory of all recordings."""


def capture_step(recorder: StepRecorder, step: Step, state: list[Tensor]) -> tuple[Tensor, Step]:
    """Record `step`, then run it once through the replay, and return that output and the replay.

    Args:
        recorder: Records and replays the step.
        step: Returns logits, and reads nothing but fixed tensors.
        state: The tensors that `step` both reads and overwrites.

    Raises:
        Exception: Recording failed, or the replay differs. `state` and the random generators are then unchanged.
    """
    saved_state = [tensor.to("cpu", copy=True) for tensor in state]  # recurrent state can take gigabytes
    random_state = RandomState(state[0].device)

    def restore_state() -> None:
        for tensor, saved_tensor in zip(state, saved_state, strict=True):
            tensor.copy_(saved_tensor)
        random_state.restore()

    try:
        expected, replay = recorder.record(step)
        restore_state()
        actual = replay()
        if not _are_logits_close(actual, expected):
            raise UnsupportedError("the replay of a step differs from the eager step")
    except Exception:
        restore_state()
        raise
    return actual, replay


def _are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    if torch.equal(actual, expected):
        return True
    actual, expected = (logits.float().log_softmax(-1).clamp_(min=-100) for logits in (actual, expected))
    return bool(((actual - expected).square().mean(-1) <= _REPLAY_TOLERANCE**2 * expected.var(-1)).all())


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream per device, because cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device_index)


@contextmanager
def _raise_on_host_synchronization() -> Iterator[None]:
    """Raise before a synchronizing call reaches CUDA, where it would invalidate the capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class CudaGraphRecorder:
    """Records on the current device. Only the latest graph stays valid, because all share one memory pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying an earlier graph could release the pool, or a cuBLAS workspace that the latest graph uses.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, step: Step) -> tuple[Tensor, Step]:
        device_index = torch.cuda.current_device()
        if torch.cuda.mem_get_info()[0] < _MIN_FREE_BYTES:
            torch.cuda.empty_cache()  # the allocator cannot release its cache during a capture
        stream = _get_capture_stream(device_index)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # `torch.cuda.graph` would empty the allocator's cache at every capture.
            with torch.cuda.stream(stream):
                eager_output = step()  # also loads kernels and allocates workspaces
                graph, output = self._capture(step, device_index)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return eager_output, replay

    def _capture(self, step: Step, device_index: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[device_index]
        generator_state = generator.clone_state()
        host_random_state = RandomState(torch.device("cpu"))
        # A graph must neither read one of autocast's weight copies, which it does not own, nor leave one behind.
        torch.clear_autocast_cache()
        # In the default mode, the queries of NCCL's watchdog thread would invalidate the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            with _raise_on_host_synchronization():
                output = step()
        finally:
            torch.clear_autocast_cache()
            try:
                graph.capture_end()
            except RuntimeError:
                # An invalidated capture leaves the generator and the allocator in capture mode.
                generator.graphsafe_set_state(generator_state)
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(device_index, self._pool)
                    torch._C._cuda_releasePool(device_index, self._pool)
                raise
        if host_random_state.has_changed():
            raise UnsupportedError("the model draws random numbers on the host, which a replay would repeat")
        return graph, output

    def close(self) -> None:
        self._graphs.clear()
        torch.cuda.empty_cache()  # other allocations cannot use a graph's pool until it returns to the driver
