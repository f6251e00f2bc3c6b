"""Prepares the hooks inside a decoder layer for `torch.compile`, which would otherwise build one graph per layer."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.utils.output_capturing import _active_collector

from ...patching import patch_attributes
from ..packing.attention import SWITCH_HOOKS, has_switch_hooks

# Hooks from these packages record outputs or redistribute tensors, and can be traced.
_TRACEABLE_PACKAGES = ("transformers.", "torch.distributed.tensor.")


def get_traceable_attributes(layer: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Return the attribute values that the submodules of `layer` need to share one graph with other layers.

    Raises:
        ValueError: if `layer` has a hook or a replaced `forward` whose side effects compilation could change.
    """
    if "forward" in vars(layer):
        raise ValueError(f"`{type(layer).__name__}.forward` is replaced on the instance")
    attributes: dict[nn.Module, dict[str, Any]] = {}
    for name, module in list(layer.named_modules())[1:]:
        for registry in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"):
            if not (registered := getattr(module, registry)):
                continue
            hooks = {key: hook for key, hook in registered.items() if hook not in SWITCH_HOOKS}
            if not all(getattr(hook, "__module__", "").startswith(_TRACEABLE_PACKAGES) for hook in hooks.values()):
                raise ValueError(f"`{name}` has a hook")
            # Dynamo guards on the ids of the hooks, so number them alike in all layers.
            values = attributes.setdefault(module, {})
            values[registry] = OrderedDict(enumerate(hooks.values()))
            for flag in (f"{registry}_with_kwargs", f"{registry}_always_called"):
                if flagged := getattr(module, flag, None):
                    values[flag] = OrderedDict((index, True) for index, key in enumerate(hooks) if key in flagged)
        # Dynamo guards on which PEFT layers share this list, which changes when the reference pass switches adapters.
        if isinstance(adapters := vars(module).get("_active_adapter"), list):
            attributes.setdefault(module, {})["_active_adapter"] = list(adapters)
        # Attention reads `training` only for dropout. Without dropout, evaluation then needs no graph of its own.
        if has_switch_hooks(module) and not has_dropout(module):
            attributes[module]["training"] = False
    return attributes


def has_dropout(module: nn.Module) -> bool:
    """Return whether `module` has a positive dropout or jitter rate. GPT-2's attention reads it from a child."""
    rates = [value for name, value in vars(module).items() if "drop" in name or "jitter" in name]
    rates += [child.p for child in (module, *module.children()) if isinstance(child, nn.Dropout)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


@contextmanager
def collect_layer_outputs(output_names: list[str]) -> Iterator[dict[str, list[Any]]]:
    """Yield empty lists that transformers' hooks fill with outputs such as router logits, in a traceable way.

    Dynamo cannot read the context variable that holds the model's lists, and would guard on their lengths.
    """
    outputs: dict[str, list[Any]] = {name: [] for name in output_names}
    with patch_attributes(_active_collector, compiling=True, global_var=outputs):
        yield outputs
