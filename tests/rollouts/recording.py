"""A CUDA graph's semantics on any device: a step's operators are recorded once, and replayed on the same tensors."""

from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
INDEXING_OPERATORS = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class CaptureError(RuntimeError):
    pass


class RejectHostReads(TorchFunctionMode):
    """Rejects the host reads that never reach the dispatcher on a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise CaptureError(f"`{function.__name__}` is a host synchronization")
        if function in (torch.tensor, torch.as_tensor) and "device" in (kwargs or {}) and not torch.is_tensor(args[0]):
            raise CaptureError("a tensor is copied from the host")
        return function(*args, **kwargs or {})


def needs_host_synchronization(operator, args, kwargs):
    if operator in INDEXING_OPERATORS:
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return has_mask and (operator is aten.index.Tensor or args[2].ndim > 0)
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


class Recording(TorchDispatchMode):
    """Python values are frozen, and a tensor that the step did not create is read at the address that it had."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []  # (tensor, its values before)
        self.tensors = {}  # by the id of the recorded object

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if needs_host_synchronization(operator, args, kwargs):
            raise CaptureError(f"`{operator}` is a host synchronization")
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            if id(tensor) not in self.tensors:
                self.tensors[id(tensor)] = tensor.detach()
        for argument, value in zip(operator._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write and torch.Tag.inplace_view not in operator.tags:
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(value)]
        output = operator(*args, **kwargs)
        self.tensors |= {id(tensor): tensor.detach() for tensor in filter(torch.is_tensor, tree_leaves(output))}
        self.calls.append((operator, args, kwargs, output))
        return output

    def undo_writes(self):
        while self.overwritten:
            torch.Tensor.copy_(*self.overwritten.pop())

    def replay(self, output):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, recorded_output in self.calls:
                args, kwargs = tree_map_only(torch.Tensor, lambda tensor: self.tensors[id(tensor)], (args, kwargs))
                pairs = zip(tree_leaves(recorded_output), tree_leaves(operator(*args, **kwargs)), strict=True)
                self.tensors |= {id(recorded): tensor for recorded, tensor in pairs if torch.is_tensor(recorded)}
        return self.tensors[id(output)]


class OperatorRecorder:
    """A `StepRecorder` for the CPU. As on CUDA, the step runs twice, and the recorded run has no effect on tensors."""

    def record(self, step):
        random_state = torch.get_rng_state()
        # transformers skips its optional host reads during a capture.
        with patch("torch.cuda.is_current_stream_capturing", lambda: True), RejectHostReads(), Recording() as recording:
            output = step()
        recording.undo_writes()
        torch.set_rng_state(random_state)
        return step(), lambda: recording.replay(output)

    def close(self):
        pass
