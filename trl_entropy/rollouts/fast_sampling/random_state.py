"""A snapshot of PyTorch's random generators."""

import torch


class RandomState:
    """The state of the generators of the CPU and of `device`. Reading it needs no host synchronization."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states = [generator.get_state() for generator in self._generators]

    def has_changed(self) -> bool:
        """Return whether a random number has been drawn since the snapshot."""
        pairs = zip(self._generators, self._states, strict=True)
        return not all(torch.equal(generator.get_state(), state) for generator, state in pairs)

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
