"""The size thresholds of decoding on each device. No decision reads a clock, so a seeded run repeats."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .capture import CudaGraphRecorder, StepRecorder


@dataclass(frozen=True)
class DecodingPolicy:
    """The defaults take every saving immediately, however small."""

    min_parameter_count: int = 0  # a smaller model uses upstream's path
    min_shared_token_count: int = 0  # prompt tokens that a shared prefill must save
    max_kept_fraction: float = 1.0  # of the slots, for a smaller batch to be worth a copy of the cache
    min_slot_count: int = 1  # the batch does not shrink below this
    check_interval: int = 1  # tokens between two host reads of the finished sequences
    min_growth: int = 16  # tokens that the preallocated cache reserves for each slot at a time
    ragged_cache: bool = False  # store each prompt once and unpadded; PyTorch's attention must then gather a copy
    create_recorder: Callable[[], StepRecorder] | None = None  # with None, every step runs eagerly

    def should_share_prefill(self, prompt_count: int, batch_size: int, prompt_width: int) -> bool:
        saved_token_count = (batch_size - prompt_count) * prompt_width
        return self.should_shrink(prompt_count, batch_size) and saved_token_count >= self.min_shared_token_count

    def should_shrink(self, new_size: int, current_size: int) -> bool:
        return new_size < current_size and new_size <= math.ceil(self.max_kept_fraction * current_size)

    def choose_growth(self, generated_count: int, free_token_count: int) -> int:
        """Return the tokens to reserve for each slot after `generated_count` tokens.

        Each resize needs a new capture, so a captured step reserves more: up to double, within the `free_token_count`
        per slot that upstream's cache would occupy in addition to ours.
        """
        if self.create_recorder is None:
            return self.min_growth
        preferred = max(2 * self.min_growth, generated_count)
        return max(self.min_growth, generated_count // 32, min(preferred, free_token_count))


POLICY_BY_DEVICE = {
    # The time of a step on a CPU is proportional to the batch size.
    "cpu": DecodingPolicy(min_parameter_count=2_000_000, max_kept_fraction=0.9, check_interval=4),
    # On a GPU, a small batch takes about the time to read the weights, whatever its size.
    "cuda": DecodingPolicy(
        min_shared_token_count=512,
        max_kept_fraction=0.5,
        min_slot_count=8,
        check_interval=32,
        min_growth=128,
        ragged_cache=True,
        create_recorder=CudaGraphRecorder,
    ),
}
