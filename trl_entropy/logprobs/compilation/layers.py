"""Runs the decoder layers of a packed forward through compiled graphs that all layers and token counts share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.utils._pytree import tree_leaves
from transformers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector

from ...compat.old_torch import compile_with_limit
from ...patching import patch_attributes
from .. import cpu
from ..packing.attention import IMPLEMENTATION, PACK_KEY
from .hooks import collect_layer_outputs, get_traceable_attributes

# On CUDA, Inductor chooses block sizes and reduction splits for this token count. Its default, the count of the first
# call, would tune them for the parity check, or make a resumed run round differently.
TOKEN_COUNT_HINT = 16_384
INDUCTOR_OPTIONS = {
    "deterministic": True,  # do not choose by timing among kernels that round differently
    "force_pointwise_cat": True,  # fuse the concatenation in rotary embedding, instead of storing its halves
    "triton.mix_order_reduction": False,  # it guards on the token count
}
# The base classes of the failures to compile. Dynamo reports inconsistent guards with an `AssertionError`.
COMPILER_ERRORS = (AssertionError, torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)

# (layer, hidden_states, *args, **kwargs) -> the layer's output
LayerFunction = Callable[..., Any]


def call_eager_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the `forward` of the class of `layer`, bypassing `patch_decoder_layers`."""
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _get_compiled_function() -> LayerFunction:
    options = INDUCTOR_OPTIONS | cpu.get_compiler_options()
    function = compile_with_limit(call_eager_layer, 64, fullgraph=True, dynamic=False, options=options)
    # DDP would split the graph at its gradient buckets, and a lazily compiled backward would fail beyond the fallback.
    function = torch._dynamo.config.patch(optimize_ddp=False)(function)
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)(function)


@torch.compiler.disable
def call_compiled_layer(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the compiled forward of `layer` on `(1, tokens, hidden_size)` inputs, for any token count above 1."""
    trainable = [weight for weight in layer.parameters() if weight.requires_grad]
    needs_gradient = torch.is_grad_enabled() and (hidden_states.requires_grad or bool(trainable))
    if hidden_states.requires_grad != needs_gradient:  # the first layer would need a graph of its own
        hidden_states = hidden_states.detach().requires_grad_(needs_gradient)
    # A hint must satisfy the same guards as the token count: on 32-bit indices, and on a CPU on the summation method.
    hint = TOKEN_COUNT_HINT if hidden_states.is_cuda and hidden_states.size(1) <= 32_768 else None
    for tensor in tree_leaves((hidden_states, args, kwargs)):
        if isinstance(tensor, Tensor) and tensor.shape[:2] == hidden_states.shape[:2]:
            torch._dynamo.mark_dynamic(tensor, 1, hint_override=hint)
    kwargs[PACK_KEY].was_used = True
    with (
        torch.set_grad_enabled(needs_gradient),
        patch_attributes(kwargs[PACK_KEY], in_compiled_layer=True),
        ExitStack() as stack,
    ):
        # Dynamo guards on `requires_grad` even without gradients, and PEFT changes it between passes.
        for weight in trainable:
            if not needs_gradient and weight.is_leaf:
                stack.callback(weight.requires_grad_(False).requires_grad_, True)
        return _get_compiled_function()(layer, hidden_states, *args, **kwargs)


def find_decoder_layers(model: Any) -> list[Any]:
    """Return the layers of the text decoder of `model`."""
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


class _LayerPatch:
    """Routes one forward of `layer`, and its recomputation in backward, to `function`."""

    def __init__(self, layer: Any, config: Any, function: LayerFunction) -> None:
        self.layer = layer
        self.function = function
        self.is_grad_enabled = torch.is_grad_enabled()
        self.uses_checkpointing = layer.gradient_checkpointing and layer.training and self.is_grad_enabled
        self.output_names: list[str] | None = None
        self.attributes = get_traceable_attributes(layer)
        self.attributes[layer] = {"gradient_checkpointing": False}
        self.config = config

    def patch_forward(self) -> Any:
        return patch_attributes(self.layer, forward=self._forward, gradient_checkpointing=False)

    def wrap_checkpoint(self, checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        """Return a `checkpoint` function whose recomputation of the whole module applies this patch again."""
        return lambda function, *args, **kwargs: checkpoint(self.patch_forward()(function), *args, **kwargs)

    @torch.compiler.disable
    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(self._call_with_shared_attributes, **kwargs)
        return self.layer._gradient_checkpointing_func(run, *args) if self.uses_checkpointing else run(*args)

    def _call_with_shared_attributes(self, *args: Any, **kwargs: Any) -> Any:
        model_outputs = _active_collector.get() or {}  # empty in a recomputation
        if self.output_names is None:
            self.output_names = [name for name, value in model_outputs.items() if isinstance(value, list)]
        with ExitStack() as stack:
            for module, values in self.attributes.items():
                stack.enter_context(patch_attributes(module, **values))
            stack.enter_context(patch_attributes(self.config, _attn_implementation_internal=IMPLEMENTATION))
            # A reentrant checkpoint disables gradients, which would select a graph that rounds differently.
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            layer_outputs = stack.enter_context(collect_layer_outputs(self.output_names))
            output = self.function(self.layer, *args, **kwargs)
        for name, outputs in layer_outputs.items():
            model_outputs.get(name, []).extend(outputs)
        return output


@contextmanager
def patch_decoder_layers(model: Any, function: LayerFunction) -> Iterator[None]:
    """Replace the forward of each decoder layer with `function`, for one packed forward and its recomputation.

    Hooks on a layer itself, such as FSDP's, stay outside `function`. A layer with an untraceable hook is not patched.
    """
    config = model.config.get_text_config()
    wrappers = {x._checkpoint_wrapped_module: x for x in model.modules() if isinstance(x, CheckpointWrapper)}
    with ExitStack() as stack:
        for layer in find_decoder_layers(model):
            with suppress(ValueError):
                patch = _LayerPatch(layer, config, function)
                stack.enter_context(patch.patch_forward())
                if wrapper := wrappers.get(layer):
                    stack.enter_context(
                        patch_attributes(wrapper, checkpoint_fn=patch.wrap_checkpoint(wrapper.checkpoint_fn))
                    )
        yield
