"""Connecting a decoder to `generate`: it replaces the model's `forward`, and observes the stopping criteria."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from ...patching import patch_attributes
from .decoder import DynamicDecoder

# (the model's forward, the final generation config) -> a decoder, or None for upstream's path
DecoderFactory = Callable[[Callable[..., Any], GenerationConfig], DynamicDecoder | None]


class _ObservedCriteria(StoppingCriteriaList):
    """Reports each result to `decoder`, so that stop strings and custom criteria shrink the batch too."""

    decoder: DynamicDecoder

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        is_finished = super().__call__(*args, **kwargs)
        self.decoder.mark_finished(is_finished)
        return is_finished


@contextmanager
def install_decoder(model: Any, create_decoder: DecoderFactory) -> Iterator[None]:
    """Run each decoding loop that `model.generate` starts on a new decoder from `create_decoder`.

    The decoder is created when `generate` builds its stopping criteria. Its config is final by then, whatever a wrapper
    around `generate` has changed.
    """
    forward, get_stopping_criteria = model.forward, model._get_stopping_criteria

    def start_decoding(generation_config: GenerationConfig, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        loop_stack.close()
        criteria = get_stopping_criteria(generation_config, *args, **kwargs)
        decoder = create_decoder(forward, generation_config)
        if decoder is None:
            return criteria
        loop_stack.callback(decoder.close)
        # `generate` reads the signature of `forward`.
        loop_stack.enter_context(patch_attributes(model, forward=wraps(forward)(lambda *a, **k: decoder(*a, **k))))
        if not any(hasattr(criterion, "eos_token_id") for criterion in criteria):
            return criteria  # `generate` then keeps the tokens that finished sequences draw
        observed_criteria = _ObservedCriteria(criteria)
        observed_criteria.decoder = decoder
        return observed_criteria

    with ExitStack() as loop_stack, patch_attributes(model, _get_stopping_criteria=start_decoding):
        yield
