"""The temporary patches of a trainer and its model, one context manager each."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from trl import GRPOTrainer

from ..logprobs import LogProbOutput
from ..patching import patch_attributes
from .batch_format import RolloutBatch
from .sampler import get_generation_option, uses_generate

type Patch = AbstractContextManager[None]


@contextmanager
def record_results(trainer: GRPOTrainer, method_name: str) -> Iterator[list[Any]]:
    """Yield a list that receives the result of each call of the method `method_name` of `trainer`."""
    method, results = getattr(trainer, method_name), []

    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        results.append(method(*args, **kwargs))
        return results[-1]

    with patch_attributes(trainer, **{method_name: call_and_record}):
        yield results


def intercept_prepare_inputs(trainer: GRPOTrainer, get_micro_batch: Callable[[Any], RolloutBatch]) -> Patch:
    """Make `training_step` call `get_micro_batch` in place of `_prepare_inputs`. It can call the original itself."""
    original = trainer._prepare_inputs

    def call_unpatched(inputs: Any) -> RolloutBatch:
        with patch_attributes(trainer, _prepare_inputs=original):
            return get_micro_batch(inputs)

    return patch_attributes(trainer, _prepare_inputs=call_unpatched)


def disable_truncation_mask(trainer: GRPOTrainer) -> Patch:
    """Make TRL keep the tokens of truncated completions in its batch."""
    return patch_attributes(trainer, mask_truncated_completions=False)


def disable_entropy_bonus(trainer: GRPOTrainer) -> Patch:
    """Make TRL's loss omit its per-micro-batch entropy bonus and the update of its adaptive coefficient."""
    return patch_attributes(trainer, _entropy_bonus_enabled=False)


def use_precomputed_logprobs(trainer: GRPOTrainer, logprobs: LogProbOutput, top_entropy_mask: Tensor | None) -> Patch:
    """Make TRL's loss use the `(sequences, width)` `logprobs`, and `top_entropy_mask` unless it is None."""
    methods = {} if top_entropy_mask is None else {"get_high_entropy_mask": lambda *_: top_entropy_mask}
    return patch_attributes(trainer, _get_per_token_logps_and_entropies=lambda *_, **__: logprobs, **methods)


def pass_tokenizer_to_generate(trainer: GRPOTrainer, model: PreTrainedModel) -> Patch:
    """Make `model.generate` receive the tokenizer, which it needs for stop strings and which TRL omits."""
    if not uses_generate(trainer) or get_generation_option(trainer, "stop_strings") is None:
        return nullcontext()
    return patch_attributes(model, generate=partial(model.generate, tokenizer=trainer._tokenizer))
