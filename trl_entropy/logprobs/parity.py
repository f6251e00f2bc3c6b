"""The parity checks: each optimization is used only if it reproduces the model's own forward."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat.quantized import disable_4bit_cpu_repacking, disable_int8_outlier_detection, is_quantized
from .compilation.hooks import get_traceable_attributes
from .compilation.layers import find_decoder_layers
from .compilation.parity import LayerParityCheck
from .data import ForwardPath, LogitRule, TokenSequence
from .forward import ModelForward
from .head.output_layer import find_output_linears
from .packing.attention import register_switch_hooks
from .packing.layout import Layout, pack_sequences, pad_sequences

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# Adapters that act on each token independently. A new adapter is the identity, so no check could detect this.
_TOKENWISE_ADAPTERS = {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "VERA"}

PrecisionContext = Callable[[], AbstractContextManager[Any]]


def has_low_precision_weights(model: nn.Module) -> bool:
    """Return whether `model` is quantized or has a half-precision weight. `model.dtype` covers only the first."""
    return is_quantized(model) or any(x.is_floating_point() and x.element_size() < 4 for x in model.parameters())


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or the name of its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _distributions_differ(actual_logits: Tensor, expected_logits: Tensor, tolerance: float) -> bool:
    """Compare the two distributions, relative to the distance of the expected one from the uniform distribution."""
    actual, expected = actual_logits.softmax(-1), expected_logits.softmax(-1)
    return not (actual - expected).norm() <= tolerance * (expected - 1 / expected.size(-1)).norm()


class _ParityCheck:
    """Runs the model on a few short sequences, in which most tokens are next to a boundary that could leak."""

    def __init__(self, forward: ModelForward, precision: PrecisionContext) -> None:
        self.forward = forward
        self.precision = precision
        self.model = forward.model
        self.config = self.model.config.get_text_config()
        self.random = np.random.default_rng(0)
        self.sequences = self._sample_sequences(self._sample_tokens(4), self._sample_tokens(2))
        self.layout = pad_sequences(self.sequences, forward.options.pad_id)
        self.is_half_precision = False
        with self.model.get_output_embeddings().register_forward_hook(self._record_precision):
            self.reference_logits = self._compute_logits(self.layout)
        uses_tf32 = forward.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.tolerance = 0.25 if self.is_half_precision or uses_tf32 else 1e-3

    def _record_precision(self, layer: nn.Module, args: Any, output: Tensor) -> None:
        self.is_half_precision = output.element_size() < 4 or has_low_precision_weights(self.model)

    def _sample_tokens(self, count: int) -> np.ndarray:
        """Sample ids from the middle of the vocabulary, away from the special tokens at its ends."""
        return self.random.integers(self.config.vocab_size // 8, self.config.vocab_size // 2, count)

    def _sample_sequences(self, shared_prompt: np.ndarray, last_completion: np.ndarray) -> list[TokenSequence]:
        """Sample three sequences, two of them with one prompt. Their fixed first ids fix their order in a pack."""
        first_id = self.config.vocab_size // 8
        return [
            TokenSequence(
                np.r_[first_id + min(index, 1), prompt], np.r_[first_id + index + 1, completion], np.arange(3)
            )
            for index, (prompt, completion) in enumerate(
                [
                    (self._sample_tokens(5), self._sample_tokens(2)),
                    (shared_prompt, self._sample_tokens(2)),
                    (shared_prompt, last_completion),
                ]
            )
        ]

    def _compute_logits(self, layout: Layout) -> Tensor:
        inputs = layout.build_model_inputs(self.forward.device)
        (logits,) = self.forward.call_model(layout, inputs, lambda outputs: (outputs.logits,))
        return layout.select_outputs(logits).float()

    def infer_logit_rule(self) -> LogitRule:
        """Feed known values, large ones too, through what follows the output layer, and fit a scale and a soft cap."""
        if not find_output_linears(self.model):
            raise ValueError("its output layer is not a plain `nn.Linear`")
        small, huge = 2.0**-10, 2.0**40
        injected: list[Tensor] = []

        def inject_values(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
            injected.append(torch.cat([torch.tensor([small, huge]), torch.linspace(-90, 90, output.size(-1) - 2)]))
            return injected[-1].to(output.device).expand_as(output).clone()

        with self.model.get_output_embeddings().register_forward_hook(inject_values):
            actual = self._compute_logits(self.layout)
        if len(injected) != 1:
            raise ValueError("its forward does not call its output layer exactly once")
        scale, maximum = actual[0, 0].item() / small, actual[0, 1].item()
        rule = LogitRule(actual.size(-1), scale, None if math.isclose(maximum, scale * huge, rel_tol=1e-3) else maximum)
        expected = injected[0].to(actual.device)[: rule.vocab_size] * scale
        expected = expected if rule.softcap is None else maximum * torch.tanh(expected / maximum)
        if not torch.allclose(actual, expected.expand_as(actual), rtol=1e-4, atol=1e-4):
            raise ValueError("it transforms its logits by more than a scale and a soft cap")
        self._check_tiled_head(rule)
        return rule

    def _check_tiled_head(self, rule: LogitRule) -> None:
        options = replace(self.forward.options, temperature=1.0, pad_to_multiple_of=None)
        forward = replace(self.forward, options=options, path=ForwardPath(logit_rule=rule))
        actual = forward.compute_logprobs(self.sequences).logps
        targets = torch.from_numpy(np.concatenate([x.completion for x in self.sequences])).to(actual.device)
        logits = self.reference_logits.to(actual.device)
        expected = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
        if not (actual - expected).abs().mean() <= self.tolerance * logits.nan_to_num(neginf=0).std(-1).mean() + 1e-5:
            raise ValueError("the tiled head does not reproduce its log-probs")

    def check_padding(self) -> bool:
        unpadded = self._compute_logits(pad_sequences(self.sequences[-1:], self.forward.options.pad_id))
        if _distributions_differ(self.reference_logits[-len(unpadded) :], unpadded, self.tolerance):
            raise ValueError("padding changes its logits")
        return True

    def check_packing(self) -> bool:
        for adapter in getattr(self.model, "peft_config", {}).values():
            if adapter.peft_type.value not in _TOKENWISE_ADAPTERS or getattr(adapter, "alora_invocation_tokens", None):
                raise ValueError("its adapter may depend on a token's index in the input")
        if getattr(self.config, "attn_temperature_tuning", False):
            raise ValueError("its attention depends on a token's index in the input")
        if other_types := set(getattr(self.config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            raise ValueError(f"it has {' and '.join(sorted(other_types))} layers")
        if not getattr(self.model, "_supports_attention_backend", False):
            raise ValueError("it does not use transformers' attention interface")
        register_switch_hooks(self.model)
        actual = self._compute_logits(pack_sequences(self.sequences))
        # Equal shapes give equal rounding, so a tighter tolerance holds even in half precision. The exception is a
        # mixture of experts, where each expert's batch changes with the tokens.
        leak_tolerance = self.tolerance / (1 if getattr(self.config, "num_experts_per_tok", None) else 8)
        last = self.sequences[-1]
        perturbed = self._compute_logits(pack_sequences(self._sample_sequences(last.prompt[1:], last.completion[1:])))
        tail = slice(-len(last.target_indices), None)
        if _distributions_differ(perturbed[tail], actual[tail], leak_tolerance):
            raise ValueError("packed sequences leak into each other")
        if _distributions_differ(actual, self.reference_logits, self.tolerance):
            raise ValueError("packed sequences do not reproduce its logits")
        return True


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def select_forward_path(
    forward: ModelForward, precisions: list[PrecisionContext], all_ranks_true: Callable[[bool], bool]
) -> tuple[ForwardPath, list[str]]:
    """Return the optimizations that pass on every rank under all `precisions`, and a description of each fallback.

    The last precision is that of training. The model may reject the others, as FlashAttention rejects float32.
    """
    checks: list[_ParityCheck] = []
    fallbacks: list[str] = []

    def run_check[T](method: Callable[[_ParityCheck], T], fallback: str) -> T | None:
        result, reason = None, "the check failed on another rank"
        try:
            for check in checks:
                with check.precision():
                    result = method(check)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that does not support an optimization can fail in any way
            result, reason = None, summarize_error(error)
        if all_ranks_true(result is not None):
            return result
        fallbacks.append(f"{fallback} ({reason})")
        return None

    disable_4bit_cpu_repacking(forward.model)
    with _use_eval_mode(forward.wrapped), torch.no_grad(), disable_int8_outlier_detection(forward.model):
        for precision in precisions:
            ignored = () if precision is precisions[-1] else (RuntimeError, ValueError, AssertionError)
            with suppress(*ignored), precision():
                checks.append(_ParityCheck(forward, precision))
        logit_rule = run_check(_ParityCheck.infer_logit_rule, "full logits")
        pads = bool(run_check(_ParityCheck.check_padding, "one forward per sequence"))
        packs = forward.options.pack and pads and bool(run_check(_ParityCheck.check_packing, "padded batches"))
    return ForwardPath(packs, pads, logit_rule), fallbacks


def check_compiled_layers(forward: ModelForward) -> str | None:
    """Compile the decoder layers and compare them with eager ones. Return why they cannot be used, or None."""
    model, device = forward.model, forward.device
    if not forward.path.supports_packing:
        return "`compile_layers` requires packed sequences"
    if not (layers := find_decoder_layers(model)):
        return "it has no `GradientCheckpointingLayer`"
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_half_precision = uses_tf32 or torch.is_autocast_enabled(device.type) or has_low_precision_weights(model)
    check = LayerParityCheck(model.training, is_half_precision)
    config = model.config.get_text_config()
    ids = np.random.default_rng(0).integers(config.vocab_size // 8, config.vocab_size // 2, (4, 23))
    sequences = [TokenSequence(ids[0], completion, np.arange(len(completion))) for completion in ids[1:]]
    with_aux_loss = bool(getattr(config, "num_experts_per_tok", None) and getattr(config, "router_aux_loss_coef", 0))
    try:
        for layer in layers:
            get_traceable_attributes(layer)
    except ValueError as error:
        check.error = error  # the forward must still run, because the other ranks may have no such hook
    with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        replace(forward, layer_function=check).compute_logprobs(sequences, with_aux_loss=with_aux_loss)
    return summarize_error(check.error) if check.error else None
