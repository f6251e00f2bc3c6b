"""Handles a deep copy of a TRL-patched model, whose `forward` still runs the original model.

TRL replaces `forward` on the model, and on a float32 head, with a closure over that object, and `copy.deepcopy` does
not copy closures. Remove once TRL's replacements access the model through `self`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

# accelerate keeps a second reference, from which it restores `forward`.
_FORWARD_ATTRIBUTES = ("forward", "_original_forward")


def _find_captured_modules(function: Any, visited_ids: set[int]) -> Iterator[nn.Module]:
    """Yield the modules that TRL's closures capture in `function` or in any function that it wraps."""
    if id(function) in visited_ids or not callable(function) or isinstance(function, nn.Module | type):
        return
    visited_ids.add(id(function))
    wrapped_objects = [getattr(function, name, None) for name in ("__func__", "__wrapped__")]
    is_trl_function = getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # an empty closure cell
            wrapped_objects.append(cell.cell_contents)
            owner = getattr(cell.cell_contents, "__self__", cell.cell_contents) if is_trl_function else None
            if isinstance(owner, nn.Module):
                yield owner
    for wrapped in wrapped_objects:
        yield from _find_captured_modules(wrapped, visited_ids)


def find_stale_forward_patches(model: nn.Module) -> list[str]:
    """Return the names of the modules of `model` whose patched `forward` runs a module of another model."""
    own_modules = set(model.modules())
    captured = {name: _find_captured_modules(vars(x).get("forward"), set()) for name, x in model.named_modules()}
    return [name for name, modules in captured.items() if not own_modules.issuperset(modules)]


def _pop_forward_patches(module: nn.Module) -> dict[str, Any]:
    """Remove the instance-level `forward` attributes of `module`, and return them by name."""
    return {name: vars(module).pop(name) for name in _FORWARD_ATTRIBUTES if name in vars(module)}


def remove_stale_forward_patches(model: nn.Module) -> None:
    """Remove the `forward` patches of `model` that run another model, so that it samples with its own weights.

    Call this before TRL patches `model`.
    """
    for name in find_stale_forward_patches(model):
        _pop_forward_patches(model.get_submodule(name))


@contextmanager
def suspend_forward_patches(model: nn.Module, names: list[str]) -> Iterator[None]:
    """Temporarily remove the `forward` patches of the submodules `names` of a read-only `model`, such as a teacher."""
    removed_patches = {module: _pop_forward_patches(module) for module in map(model.get_submodule, names)}
    try:
        yield
    finally:
        for module, forwards in removed_patches.items():
            vars(module).update(forwards)
