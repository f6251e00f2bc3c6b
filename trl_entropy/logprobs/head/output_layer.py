"""Replaces a model's output layer with the tiled head, for one forward.

The model's own forward still runs, with all that precedes the layer. The layer is still called, so the hooks of
FSDP, ZeRO-3 and offloading fetch its weights.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from ...patching import patch_attributes
from ..data import LogitRule
from .functions import VocabularyShard, linear_logprobs_and_entropy


def find_output_linears(model: Any) -> list[nn.Module]:
    """Return the `nn.Linear` layers of which one computes the logits, or none if the output layer is another module."""
    head = model.get_output_embeddings()
    if isinstance(head, ModulesToSaveWrapper) and "forward" in vars(head) and "_hf_hook" not in vars(head):
        return [head]  # TRL's float32 head calls none of the layers inside, and reads the active one's weights
    layers = (
        [head.original_module, *head.modules_to_save.values()] if isinstance(head, ModulesToSaveWrapper) else [head]
    )
    is_plain = all(isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward for layer in layers)
    return layers if is_plain else []


@contextmanager
def patch_output_linears(layers: list[nn.Module], forward: Callable[[Any, Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Run `forward(layer, hidden)` in `layers`, and yield a list of its results. The model gets placeholder logits."""
    results: list[Tensor] = []

    def collect_result(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        results.append(output)
        return args[0].new_zeros(*args[0].shape[:-1], 1)

    with ExitStack() as stack:
        for layer in layers:
            # Stay inside accelerate's offload hook, unless TRL's float32 head has replaced it.
            is_hooked = "_hf_hook" in vars(layer) and isinstance(vars(layer).get("forward"), partial)
            name = "_old_forward" if is_hooked else "forward"
            stack.enter_context(patch_attributes(layer, **{name: partial(forward, layer)}))
            stack.enter_context(layer.register_forward_hook(collect_result))
        yield results


def compute_head_logprobs(
    weight: Tensor, bias: Any, hidden: Tensor, targets: Tensor, rule: LogitRule, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Call `linear_logprobs_and_entropy` with `kwargs`, without gathering a `weight` sharded over the vocabulary."""
    shard = None
    row_count = rule.vocab_size
    if isinstance(weight, DTensor) and weight.placements == (Shard(0),):
        mesh = weight.device_mesh
        start = math.ceil(len(weight) / mesh.size()) * mesh.get_local_rank()
        shard = VocabularyShard(start, rule.vocab_size, mesh.get_group())
        row_count -= start
        weight = weight.to_local()
        bias = None if bias is None else bias.to_local()
    elif isinstance(weight, DTensor):
        weight = weight.full_tensor()
        bias = None if bias is None else bias.full_tensor()
    if len(weight) > row_count:
        weight = weight[:row_count]
        bias = None if bias is None else bias[:row_count]
    kwargs = {name: x.to(weight.device) if isinstance(x, torch.Tensor) else x for name, x in kwargs.items()}
    kwargs |= {"bias": bias, "logit_scale": rule.scale, "softcap": rule.softcap, "shard": shard}
    return linear_logprobs_and_entropy(hidden.to(weight.device), weight, targets, **kwargs)
