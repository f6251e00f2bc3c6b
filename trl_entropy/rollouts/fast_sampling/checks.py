"""Checks of `generate`'s options and of a model's structure. Each raises `UnsupportedError` with the reason."""

from torch import nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from .errors import UnsupportedError

# Hooks defined in these modules keep no Python state in a decoding step.
_STATELESS_HOOK_MODULES = (
    *("transformers.modeling_utils", "transformers.utils.output_capturing", "peft.utils.other", "peft.peft_model"),
    *("trl.trainer.grpo_trainer", "trl_entropy."),
)


def check_generation_config(config: GenerationConfig) -> None:
    """Require one forward pass per token, on the dynamic cache."""
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
        raise UnsupportedError(f"`generate` runs {mode.value.replace('_', ' ')}")
    if not config.use_cache or config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedError("`generate` does not use its dynamic cache")
    if config.guidance_scale not in (None, 1) or config.prefill_chunk_size:
        raise UnsupportedError("guidance or a chunked prefill calls the model several times for one token")
    if config.return_dict_in_generate:
        raise UnsupportedError("`generate` returns the state of every sequence")


def check_batch_can_shrink(model: nn.Module) -> None:
    """Reject the dependences on the batch that the parity check is too short to show."""
    for module in model.modules():
        rope_type = str(vars(module).get("rope_type"))  # may be a dict by layer type; see `dynamic_rope_update`
        if "dynamic" in rope_type or "longrope" in rope_type:
            raise UnsupportedError("the model's RoPE depends on the longest sequence in the batch")
        if module._compiled_call_impl is not None or "_orig_mod" in module._modules:
            raise UnsupportedError("the model is compiled, and would be recompiled for each batch size")


def check_weights_are_local(model: nn.Module) -> None:
    """Require that a forward pass runs on one device, without collectives or weight transfers."""
    weights = list(model.parameters())
    is_sharded = any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in weights)
    has_wrapper = any(type(module).__module__.startswith("torch.distributed") for module in model.modules())
    if is_sharded or has_wrapper or getattr(model, "tp_size", None) not in (None, 1):
        raise UnsupportedError("its weights are sharded")
    if len({weight.device for weight in weights}) > 1 or weights[0].is_meta:
        raise UnsupportedError("its weights are on several devices, or offloaded")


def check_no_user_hooks(model: nn.Module) -> None:
    """Require that no hook would be skipped by a replay. Those of `model` itself run outside the captured step."""
    registry = nn.modules.module
    hooks = [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    for module in list(model.modules())[1:]:
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    if not all(str(getattr(hook, "__module__", "")).startswith(_STATELESS_HOOK_MODULES) for hook in hooks):
        raise UnsupportedError("a module has a forward hook, which a replay would skip")
