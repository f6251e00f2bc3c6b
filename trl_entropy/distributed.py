"""Collectives over the data-parallel ranks. With a single rank they use no device."""

import pickle
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from numpy.typing import ArrayLike

from .logprobs import to_device


class DataParallelGroup:
    """The data-parallel ranks. The processes of a tensor-parallel group hold the same data, and count as one rank.

    Every process must call the same methods in the same order.
    """

    def __init__(self, accelerator: Accelerator, tensor_parallel_size: int = 1) -> None:
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.tensor_parallel_size = tensor_parallel_size
        self.tensor_parallel_rank: int = accelerator.process_index % tensor_parallel_size
        self.rank: int = accelerator.process_index // tensor_parallel_size
        self.size: int = accelerator.num_processes // tensor_parallel_size

    def sum(self, values: ArrayLike | list[Any]) -> np.ndarray:
        """All-reduce `values`, which has the same shape on every rank, and return the elementwise float64 sum."""
        array = np.asarray(values, dtype=np.float64)
        if self.size == 1:
            return array
        local = np.zeros_like(array) if self.tensor_parallel_rank else array
        return self.accelerator.reduce(to_device(local, self.device), "sum").cpu().numpy().reshape(array.shape)

    def gather[T](self, value: T) -> list[T]:
        """All-gather the picklable `value`, and return the values in rank order."""
        return [value] if self.size == 1 else gather_object([value])[:: self.tensor_parallel_size]

    def all_to_all[T](self, outgoing: list[T]) -> list[T]:
        """Send the picklable `outgoing[rank]` to each rank, and return the value received from each rank."""
        if self.size == 1:
            return outgoing
        peers = slice(self.tensor_parallel_rank, None, self.tensor_parallel_size)
        messages = [b""] * self.accelerator.num_processes
        messages[peers] = [pickle.dumps(value) for value in outgoing]
        send_sizes = [len(message) for message in messages]
        ones = [1] * len(messages)
        receive_sizes = self._all_to_all_array(np.array(send_sizes), ones, ones).tolist()
        payload = self._all_to_all_array(np.frombuffer(bytearray().join(messages), np.uint8), send_sizes, receive_sizes)
        return [pickle.loads(message.data) for message in np.split(payload, np.cumsum(receive_sizes)[:-1])[peers]]

    def _all_to_all_array(self, values: np.ndarray, send_sizes: list[int], receive_sizes: list[int]) -> np.ndarray:
        sent = to_device(values, self.device)
        received = sent.new_empty(sum(receive_sizes))
        torch.distributed.all_to_all_single(received, sent, receive_sizes, send_sizes)
        return received.cpu().numpy()

    def all_ranks_true(self, condition: bool) -> bool:
        """Return whether `condition` is true on every process, tensor-parallel peers included."""
        return all(gather_object([condition]))
