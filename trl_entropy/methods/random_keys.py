"""Counter-based random numbers, which are equal for every rank, micro-batch split and resumed run."""

import numpy as np


def hash_to_uniform(*keys: int | np.ndarray) -> np.ndarray:
    """Hash the broadcast integer `keys` to one float64 in [0, 1) per element, by chaining the SplitMix64 mixer."""
    state = np.zeros(1, dtype=np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return (state >> np.uint64(11)) * 2.0**-53
