"""Computes log-probs and entropy with one forward of the wrapped model."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from . import cpu
from .casts import disable_autocast_cache
from .compilation.layers import LayerFunction, patch_decoder_layers
from .data import ForwardPath, LogProbOptions, LogProbOutput, TokenSequence, to_device
from .head.functions import logprobs_and_entropy
from .head.fusion import call_uncompiled
from .head.output_layer import compute_head_logprobs, find_output_linears, patch_output_linears
from .head.tied_weight import share_tied_gradient
from .memory.activations import ActivationBudget, AllReduceMax
from .packing.attention import use_packed_attention
from .packing.layout import Layout, pack_sequences, pad_sequences


@dataclass
class ModelForward:
    """A model, and the optimizations that its forward uses."""

    model: Any  # without the distributed backend's wrapper
    wrapped: nn.Module
    device: torch.device
    options: LogProbOptions
    path: ForwardPath
    all_reduce_max: AllReduceMax | None = None  # set if all ranks must checkpoint the same layers
    layer_function: LayerFunction | None = None  # replaces the forward of the decoder layers on a packed input

    def call_model(self, layout: Layout, inputs: dict[str, Any], extract_results: Callable[[Any], Any]) -> Any:
        """Return `extract_results(outputs)`, run inside the wrapper, which puts backward hooks on the result."""
        with ExitStack() as stack:
            stack.enter_context(self.model.register_forward_hook(lambda _, __, out: extract_results(out), prepend=True))
            if layout.segments:
                inputs = inputs | stack.enter_context(use_packed_attention(self.model, layout.segments))
                if self.layer_function:
                    stack.enter_context(patch_decoder_layers(self.model, self.layer_function))
            return self.wrapped(**inputs, use_cache=False)

    def _build_layout(self, sequences: list[TokenSequence], has_images: bool, with_aux_loss: bool) -> Layout:
        multiple = (self.path.supports_padding and self.options.pad_to_multiple_of) or 1
        if not self.path.supports_packing or has_images:
            return pad_sequences(sequences, self.options.pad_id, multiple)
        multiple = self.options.pad_to_multiple_of or cpu.get_length_multiple(self.device)
        # A single token would need a compiled graph of its own. A rank that has fallen back must pad alike.
        return pack_sequences(sequences, with_aux_loss, max(multiple, 2 if self.options.compile_layers else 1))

    def compute_logprobs(
        self,
        sequences: list[TokenSequence],
        *,
        with_entropy: bool = True,
        train_entropy: bool = True,
        with_aux_loss: bool = False,
        support: Tensor | None = None,
        image_inputs: Callable[[Tensor], dict[str, Tensor]] | None = None,
    ) -> LogProbOutput:
        """Compute the log-probs and the entropy at the target tokens of `sequences`.

        Args:
            with_entropy: if false, the entropy may be NaN.
            train_entropy: if false, the entropy has no gradient, and costs nothing in backward.
            with_aux_loss: also compute the load-balancing loss of a mixture of experts.
            support: `(target tokens, k)` ids that the sampler could have drawn, padded with -1.
            image_inputs: returns the model's image inputs for the given input ids.
        """
        layout = self._build_layout(sequences, image_inputs is not None, with_aux_loss)
        inputs: dict[str, Any] = layout.build_model_inputs(self.device)
        if image_inputs:
            inputs |= image_inputs(inputs["input_ids"])
        if with_aux_loss:
            inputs["output_router_logits"] = True
        targets = torch.from_numpy(np.concatenate([x.completion[x.target_indices] for x in sequences], dtype=np.int64))
        sampling: dict[str, Any] = {"temperature": self.options.temperature, "support": support}

        def stack_results(logps: Tensor, entropy: Tensor) -> Tensor:
            return torch.stack([logps, entropy if with_entropy and train_entropy else entropy.detach()])

        def run_tiled_head(layer: nn.Linear, hidden: Tensor) -> Tensor:
            assert self.path.logit_rule
            hidden = layout.select_outputs(hidden)
            parameters = (tied_views.get(layer.weight, layer.weight), layer.bias)
            kwargs = sampling | {"with_entropy": with_entropy, "keep_bytes": budget.get_free_bytes() if budget else 0}
            with torch.autocast(hidden.device.type, enabled=False) if self.options.float32_head else nullcontext():
                hidden = hidden.float() if self.options.float32_head else hidden
                return stack_results(*compute_head_logprobs(*parameters, hidden, targets, self.path.logit_rule, kwargs))

        def extract_results(outputs: Any) -> tuple[Tensor, ...]:
            if output_linears:
                (results,) = head_results
            else:
                logits = layout.select_outputs(outputs.logits)
                results = stack_results(*logprobs_and_entropy(logits, targets, **sampling))
            return (results, self._compute_aux_loss(outputs, layout)) if with_aux_loss else (results,)

        budget = None
        if torch.is_grad_enabled() and self.options.activation_memory_gb != 0:
            # The size of a vision tower's activations is unknown. The rank keeps none, but joins the all-reduce.
            max_gb = 0 if image_inputs else self.options.activation_memory_gb
            device = inputs["input_ids"].device  # unlike `self.device`, it has an index
            budget = ActivationBudget(self.model, layout, self.path, device, max_gb, self.all_reduce_max)
        output_linears = find_output_linears(self.model) if self.path.logit_rule else []
        with (
            patch_output_linears(output_linears, partial(call_uncompiled, run_tiled_head)) as head_results,
            share_tied_gradient(self.model, inputs["input_ids"], layout.input_ids) as tied_views,
            disable_autocast_cache(self.model),
            budget.checkpoint_selectively() if budget else nullcontext(),
        ):
            results, *aux_loss = self.call_model(layout, inputs, partial(call_uncompiled, extract_results))
        logps, entropy = results.to(self.device, torch.float32)
        return LogProbOutput(logps, entropy, aux_loss[0] if aux_loss else None)

    def _compute_aux_loss(self, outputs: Any, layout: Layout) -> Tensor:
        """Compute TRL's load-balancing loss, counting a shared token once for each of its sequences."""
        if not outputs.router_logits:
            return torch.zeros((), device=self.device)
        expert_count = outputs.router_logits[0].size(-1)
        top_k = self.model.config.get_text_config().num_experts_per_tok
        token_weights = to_device(layout.multiplicity, self.device)
        return load_balancing_loss_func(outputs.router_logits, expert_count, top_k, token_weights)
