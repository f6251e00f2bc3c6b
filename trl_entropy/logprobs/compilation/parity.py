"""The parity check of compiled decoder layers against eager ones, in forward and backward."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from transformers.utils.output_capturing import _active_collector

from ...patching import patch_attributes
from .hooks import collect_layer_outputs, has_dropout
from .layers import LayerFunction, call_compiled_layer, call_eager_layer

# Bounds on the relative error. Fused kernels skip intermediate roundings, so half precision differs by design.
FLOAT32_TOLERANCE = 2e-3
HALF_PRECISION_TOLERANCE = 0.1


class LayerParityCheck:
    """A `LayerFunction` that compares compiled with eager results, and returns the eager output.

    It runs inside the model's forward, where sharded weights are gathered, and leaves their `.grad` alone. It also
    builds the graphs with and without gradients, so that no later pass waits for the compiler.
    """

    def __init__(self, with_backward: bool, is_half_precision: bool) -> None:
        self.with_backward = with_backward
        self.tolerance = HALF_PRECISION_TOLERANCE if is_half_precision else FLOAT32_TOLERANCE
        self.error: Exception | None = None  # raised after the forward: an exception inside it corrupts a sharded model

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if self.error is None:
                self._check_layer(layer, args, kwargs)
        except Exception as error:  # the compiler and the kernels that it builds can fail in any way
            self.error = error
        return call_eager_layer(layer, *args, **kwargs)

    def _check_layer(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        dropouts = list(filter(has_dropout, layer.modules()))
        for with_backward in (False, True)[: 1 + self.with_backward]:
            with ExitStack() as stack:
                for module in dropouts:  # compiled dropout draws other masks
                    stack.enter_context(patch_attributes(module, training=False))
                expected = _compute_results(call_eager_layer, layer, with_backward, *args, **kwargs)
                actual = _compute_results(call_compiled_layer, layer, with_backward, *args, **kwargs)
            for name, reference in expected.items():
                error = ((actual[name] - reference).norm() / reference.norm().clamp(min=1e-30)).item()
                if not error <= self.tolerance:
                    raise ValueError(f"the compiled layer's {name} has a relative error of {error:.2g}")
            if dropouts:
                _compute_results(call_compiled_layer, layer, with_backward, *args, **kwargs)


def _compute_results(
    function: LayerFunction, layer: Any, with_backward: bool, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> dict[str, Tensor]:
    """Return the output of `function` and, `with_backward`, its gradients, each flattened to float32."""
    hidden_states = hidden_states.detach().clone().requires_grad_(with_backward)
    with torch.set_grad_enabled(with_backward), collect_layer_outputs(list(_active_collector.get())):
        output = tree_leaves(function(layer, hidden_states, *args, **kwargs))[0]
    results = {"output": [output.detach()]}
    if with_backward:
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        d_output = torch.arange(output.numel(), device=output.device).sin().view_as(output).to(output.dtype)
        with torch.autocast(output.device.type, enabled=False):
            d_input, *d_weights = torch.autograd.grad(output, [hidden_states, *weights], d_output, allow_unused=True)
        results["input gradient"] = [d_input]
        # Norms, so that the check does not hold further copies of a layer's gradients.
        norms = [(x.to_local() if isinstance(x, DTensor) else x).norm() for x in d_weights if x is not None]
        results["weight gradient"] = [d_input.new_zeros(()), torch.stack(norms).norm()] if norms else [d_input]
    return {name: torch.cat([x.flatten().float() for x in tensors]) for name, tensors in results.items()}
