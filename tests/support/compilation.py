"""Observes the compiled decoder layers."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from trl_entropy.logprobs import computer


@contextmanager
def count_compiled_calls():
    """Yield a list that records, for each compiled layer call that returns, whether gradients are enabled."""
    calls, call_layer = [], computer.call_compiled_layer

    def record_call(*args, **kwargs):
        output = call_layer(*args, **kwargs)
        calls.append(torch.is_grad_enabled())
        return output

    with patch.object(computer, "call_compiled_layer", record_call):
        yield calls


def count_graphs():
    """Return the number of graphs that `torch.compile` has built in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
