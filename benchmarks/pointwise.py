"""The bytes that a decoder layer's pointwise operators read and write in forward and backward, compiled and eager.

python -m benchmarks.pointwise

Compiled bytes are Inductor's own count. Eager bytes are the inputs and outputs of each operator. Both exclude matmuls
and attention, and include the casts of the weights, spread over one micro-batch. The counts do not depend on values,
so matmuls are replaced by zeros, which saves much time on a CPU without bfloat16 instructions.
"""

import logging
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch._inductor import metrics
from torch._inductor.select_algorithm import extern_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from trl_entropy.logprobs import ForwardPath, LogProbOptions, TokenSequence
from trl_entropy.logprobs.compilation.layers import call_compiled_layer, call_eager_layer
from trl_entropy.logprobs.forward import ModelForward
from trl_entropy.logprobs.packing.attention import PACK_KEY, register_switch_hooks
from trl_entropy.patching import patch_attributes

from .gpu.full_step import SHAPES
from .measure import DEVICE, print_row

TOKEN_COUNT = 16_384
SEQUENCE_LENGTH = 128  # attention is excluded, so short sequences only save time


def skip_matmul(*args: torch.Tensor, out: torch.Tensor | None = None, **_: Any) -> torch.Tensor:
    return args[-1].new_zeros(len(args[-2]), args[-1].size(1)) if out is None else out.zero_()


class EagerByteCounter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name in ("mm", "addmm"):
            return skip_matmul(*args)
        result = function(*args, **kwargs or {})
        if not function.is_view and function.namespace == "aten" and name != "_unsafe_view":
            tensors = (x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))
            self.total += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)  # a broadcast is read once
        return result


def count_layer_bytes(model_name: str, weights: str) -> tuple[int, int]:
    """Return the eager and the compiled bytes of one layer."""
    config = AutoConfig.for_model(**SHAPES[model_name] | {"num_hidden_layers": 1, "vocab_size": 256})
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype="float32" if weights == "float32" else "bfloat16")
    if weights == "LoRA":
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    counter = EagerByteCounter()

    def measure_layer(layer: Any, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        inputs = [hidden_states.detach().requires_grad_(), *(x for x in layer.parameters() if x.requires_grad)]
        d_output = torch.ones_like(hidden_states)
        with torch.enable_grad():
            with counter, patch_attributes(kwargs[PACK_KEY], in_compiled_layer=True):  # attention as one operator
                torch.autograd.grad(call_eager_layer(layer, inputs[0], **kwargs), inputs, d_output)
            with patch_attributes(extern_kernels, mm=skip_matmul, addmm=skip_matmul):
                torch.autograd.grad(call_compiled_layer(layer, inputs[0], **kwargs), inputs, d_output)
        return hidden_states

    metrics.reset()
    register_switch_hooks(model)
    forward = ModelForward(
        model, model, DEVICE, LogProbOptions(0), ForwardPath(supports_packing=True), None, measure_layer
    )
    completion = np.arange(SEQUENCE_LENGTH)
    sequences = [
        TokenSequence(np.array([index]), completion, completion) for index in range(TOKEN_COUNT // SEQUENCE_LENGTH)
    ]
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
        forward.compute_logprobs(sequences)
    # Inductor reports sizes in units of four bytes.
    return counter.total, sum(4 * size for node, size in metrics.nodes_num_elem if not node.is_extern())


if __name__ == "__main__":
    torch._inductor.config.force_disable_caches = True  # a cached graph reports no sizes
    torch._logging.set_logs(inductor_metrics=True)
    logging.getLogger("torch._inductor.compile_fx.__inductor_metrics").addFilter(lambda record: False)
    print_row("Model", "Weights", "Eager, kB per token", "Compiled", "Ratio", header=True)
    for model_name in SHAPES:
        for weights in ("float32", "bf16", "LoRA"):
            eager, compiled = (size / TOKEN_COUNT / 1e3 for size in count_layer_bytes(model_name, weights))
            print_row(model_name, weights, f"{eager:.0f}", f"{compiled:.0f}", f"{compiled / eager:.2f}")
