"""The parity check: a decoder is used only if it reproduces the logits of upstream's decoding on a small batch."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from ...patching import patch_attributes
from .decoder import DynamicDecoder, disable_cudnn_attention, iterate_tensors
from .errors import UnsupportedError
from .installation import DecoderFactory, install_decoder
from .random_state import RandomState

# Seven sequences of three prompts, of which two finish early: the model runs batches of 3, 7 and then 5.
_PROMPT_INDICES = [0, 1, 0, 2, 2, 1, 0]
_PROMPT_LENGTHS = [6, 3, 5]
_FINISHING_SEQUENCES = [0, 3]
_REDUCED_BATCH_SIZES = (3, 5)
_NEW_TOKEN_COUNT = 5
# Of the error in the log-probs, relative to how much they differ between sequences.
_FLOAT32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.1
# transformers' own functions, so that no wrapper, logits processor or stopping criterion of a user sees the batch.
_generate = inspect.unwrap(GenerationMixin.generate)
_get_stopping_criteria = GenerationMixin._get_stopping_criteria


@contextmanager
def _disable_training_mode(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(patch_attributes(module, training=False))
        yield


def _find_tensor_attributes(model: nn.Module) -> dict[int, Tensor]:
    """Return tensor attributes by identity, without parameters, which sharded backends replace in every forward."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    return {id(tensor): tensor for tensor in iterate_tensors(attributes) if not isinstance(tensor, nn.Parameter)}


def _get_tolerance(model: nn.Module, device: torch.device) -> float:
    # accelerate wraps `forward` in autocast, and keeps the unwrapped method as `_original_forward`.
    uses_autocast = torch.is_autocast_enabled(device.type) or hasattr(model, "_original_forward")
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_float32 = {weight.dtype for weight in model.parameters()} <= {torch.float32, torch.float64}
    return _FLOAT32_TOLERANCE if is_float32 and not uses_autocast and not uses_tf32 else _LOW_PRECISION_TOLERANCE


class ParityCheck:
    """Forces fixed tokens through `model`. Every rank calls the model equally often, and no random stream advances."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._initial_attributes = _find_tensor_attributes(model)
        # Special token ids lie at the ends of a vocabulary, so all ids come from its second quarter.
        vocabulary_size = model.config.get_text_config().vocab_size
        self._eos_id = vocabulary_size // 4
        width = max(_PROMPT_LENGTHS)
        shape = (len(_PROMPT_INDICES), width + _NEW_TOKEN_COUNT)
        tokens = torch.randint(
            self._eos_id + 1, vocabulary_size // 2 + 2, shape, generator=torch.Generator().manual_seed(0)
        )
        tokens[:, :width] = tokens[_PROMPT_INDICES, :width]
        tokens[_FINISHING_SEQUENCES, width + 1] = self._eos_id
        mask = torch.arange(width, 0, -1) <= torch.tensor(_PROMPT_LENGTHS)[_PROMPT_INDICES, None]
        self._tokens, self._attention_mask = tokens.to(device), mask.long().to(device)
        self._expected = torch.empty(0)
        self.is_stochastic = False

    def run_reference(self) -> None:
        """Compute upstream's log-probs. If the model draws random numbers, use evaluation mode, which must not."""
        if _generate.__globals__["__name__"] != GenerationMixin.__module__:
            raise UnsupportedError("`GenerationMixin.generate` has been replaced")
        self._expected, self.is_stochastic = self._compute_logprobs(lambda *_: None)
        if self.is_stochastic:
            with _disable_training_mode(self._model):
                self._expected, is_still_stochastic = self._compute_logprobs(lambda *_: None)
            if is_still_stochastic:
                raise UnsupportedError("the model draws random numbers even in evaluation mode")

    def check_decoder(self, create_decoder: Callable[..., DynamicDecoder], mismatch_reason: str) -> None:
        """Raise `UnsupportedError` with `mismatch_reason` unless `create_decoder`'s decoders match the reference."""

        def create_from_config(forward: Callable[..., Any], config: GenerationConfig) -> DynamicDecoder:
            return create_decoder(forward, is_stochastic=self.is_stochastic, max_length=config.max_length)

        actual, _ = self._compute_logprobs(create_from_config)
        if self.is_stochastic:  # the first run has shown only that training mode raises no error
            with _disable_training_mode(self._model):
                actual, _ = self._compute_logprobs(create_from_config)
        # Each token is compared alone, so that correct ones cannot hide an incorrect one.
        errors = torch.linalg.vector_norm(actual - self._expected, dim=(0, 2))
        spreads = torch.linalg.vector_norm(self._expected - self._expected.mean(dim=0), dim=(0, 2))
        if not (errors <= _get_tolerance(self._model, self._device) * spreads).all():
            raise UnsupportedError(mismatch_reason)
        for key, tensor in _find_tensor_attributes(self._model).items():
            if key not in self._initial_attributes and tensor.ndim and len(tensor) in _REDUCED_BATCH_SIZES:
                raise UnsupportedError("the model keeps state for each sequence outside its cache")

    def _compute_logprobs(self, create_decoder: DecoderFactory) -> tuple[Tensor, bool]:
        """Return the unfinished sequences' log-probs, and whether the model drew random numbers."""
        model, logits = self._model, []

        def force_next_token(input_ids: Tensor, scores: Tensor) -> Tensor:
            logits.append(scores)
            return torch.full_like(scores, -torch.inf).scatter(1, self._tokens[:, input_ids.size(1), None], 0.0)

        token_ids = {"eos_token_id": self._eos_id, "pad_token_id": self._eos_id}
        config = GenerationConfig(max_new_tokens=_NEW_TOKEN_COUNT, use_cache=True, disable_compile=True, **token_ids)
        inputs = {"input_ids": self._tokens[:, :-_NEW_TOKEN_COUNT], "attention_mask": self._attention_mask}
        patches = {
            "generation_config": config,
            "_get_logits_processor": lambda *_, **__: LogitsProcessorList([force_next_token]),
            "_get_stopping_criteria": partial(_get_stopping_criteria, model),
        }
        random_state = RandomState(self._device)
        try:
            with torch.no_grad(), disable_cudnn_attention(), patch_attributes(model, **patches):
                with install_decoder(model, create_decoder):
                    _generate(model, **inputs, generation_config=config, synced_gpus=False)
                is_stochastic = random_state.has_changed()
        finally:
            random_state.restore()
        unfinished = [index for index in range(len(_PROMPT_INDICES)) if index not in _FINISHING_SEQUENCES]
        # Some models exclude tokens with a huge negative logit.
        return torch.stack(logits, dim=1)[unfinished].log_softmax(dim=-1).clamp(min=-100), is_stochastic
