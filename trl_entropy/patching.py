"""Temporary patches of an object's attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_attributes(target: object, **attributes: Any) -> Iterator[None]:
    """Set `attributes` on the instance `target` inside the context, where they shadow the methods of its classes."""
    namespace = vars(target)
    originals = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del namespace[name]
        namespace.update(originals)
