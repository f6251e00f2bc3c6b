"""What the package assumes about TRL and the libraries below it. After an upgrade, a failure names what has changed."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from transformers.integrations import moe
from transformers.utils import output_capturing
from trl import GRPOTrainer

import trl_entropy
from trl_entropy import EntropyGRPOTrainer, trl_adapter
from trl_entropy.compat.old_transformers import CHECKPOINTING_OPTION
from trl_entropy.trl_adapter import loss_formulas, override_detection, token_metrics
from trl_entropy.trl_adapter.batch_format import RolloutBatch
from trl_entropy.trl_adapter.patches import record_results, use_precomputed_logprobs
from trl_entropy.trl_adapter.runtime_config import TRAINER_OPTIONS, resolve_config
from trl_entropy.trl_adapter.trainer_adapter import GRPOTrainerAdapter

from .support.models import make_tiny_model
from .support.training import get_logged_values, make_rollouts, make_trainer

PACKAGE = Path(trl_entropy.__file__).parent
PRIVATE_METHODS = {
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep batch_size compute_entropy "
    "compute_aux_loss images sampling_mask",
    "_compute_loss": "model inputs",
    "_prepare_inputs": "generation_batch",
    "_generate_and_score_completions": "inputs",
    "_generate_single_turn": "prompt_ids images num_generations",
    "_generate": "prompts",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_get_image_inputs": "images input_ids",
    "_get_output_dir": "trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_save_rng_state": "output_dir",
}
PRIVATE_ATTRIBUTES = {
    *("_buffered_inputs", "_entropy_bonus_enabled", "_last_world_entropy", "_logs", "_metrics", "_step"),
    *("_tokenizer", "_tp_size"),
}
# The private names of other libraries that `logprobs/` and `rollouts/` use, by their owner in `library_objects`.
LIBRARY_ATTRIBUTES = {
    "torch": "_C _dynamo _functorch _softmax_backward_data",
    "torch._C": "_autograd _SetExcludeDispatchKeyGuard",
    "torch._C._autograd": "_top_saved_tensors_default_hooks",
    "aten": "_flash_attention_forward _flash_attention_backward _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_cudnn_attention_backward",
    "global hooks": "_global_forward_hooks _global_forward_pre_hooks",
    "model": "_modules _compiled_call_impl _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks "
    "_forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs _forward_hooks_always_called _original_forward "
    "_supports_attention_backend _can_set_attn_implementation _get_stopping_criteria _get_logits_processor",
    "config": "_attn_implementation _attn_implementation_internal",
    "checkpointed layer": "_gradient_checkpointing_func",
    "LoRA layer": "_active_adapter",
    "hooked layer": "_hf_hook _old_forward",
    "moe": "_grouped_mm",
    "output_capturing": "_active_collector",
    "output collector": "compiling global_var",
}
# Those whose owner needs CUDA, a process group or the compiler, by the file of torch that defines them.
TORCH_SOURCE_NAMES = {
    "_C/__init__.pyi": "_cuda_endAllocateToPool _cuda_releasePool",
    "_dynamo/eval_frame.py": "_orig_mod",
    "distributed/algorithms/_checkpoint/checkpoint_wrapper.py": "_checkpoint_wrapped_module",
    "distributed/tensor/_api.py": "_local_tensor",
    "distributed/fsdp/_fully_shard/_fully_shard.py": "_get_fsdp_state",
    "distributed/fsdp/_fully_shard/_fsdp_state.py": "_fsdp_param_group",
    "distributed/fsdp/_fully_shard/_fsdp_param_group.py": "fsdp_params reduce_grads post_forward_mesh_info "
    "is_unsharded",
    "distributed/fsdp/_fully_shard/_fsdp_param.py": "sharded_param _unsharded_param mp_policy "
    "unsharded_accumulated_grad",
}
# The first sequence has no loss tokens.
ROLLOUTS = make_rollouts(completion=(3, 9))
ROLLOUTS[0] = ROLLOUTS[0]._replace(env_mask=[0] * len(ROLLOUTS[0].completion))


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    options = {"bf16": True, "num_iterations": 2}
    trainer = make_trainer(make_tiny_model(), ROLLOUTS, tmp_path_factory.mktemp("upstream"), True, **options)
    trainer.train()
    return trainer


def find_trainer_names(path):
    """Return the names that the file `path` defines or accesses on a trainer, or passes as a keyword or a string."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    trainer_expressions = {"trainer"}
    if path.name in ("trainer.py", "trainer_adapter.py"):
        trainer_expressions |= {"self", "super()"}
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value, name) if ast.unparse(value) in trainer_expressions:
                names.add(name)
            case ast.FunctionDef(name) if "self" in trainer_expressions:
                names.add(name)
            case ast.keyword(str(name)) | ast.Constant(str(name)) if (
                name in PRIVATE_ATTRIBUTES | PRIVATE_METHODS.keys()
            ):
                names.add(name)
    return names


@pytest.fixture(scope="module")
def library_objects(upstream):
    model = make_tiny_model()
    getattr(model, f"{CHECKPOINTING_OPTION}_enable")()
    layer = model.model.layers[0]
    get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    return {
        "torch": torch,
        "torch._C": torch._C,
        "torch._C._autograd": torch._C._autograd,
        "aten": torch.ops.aten,
        "global hooks": torch.nn.modules.module,
        "model": upstream.model,
        "config": upstream.model.config,
        "checkpointed layer": layer,
        "LoRA layer": layer.self_attn.q_proj,
        "hooked layer": add_hook_to_module(layer.mlp, ModelHook()),
        "moe": moe,
        "output_capturing": output_capturing,
        "output collector": output_capturing._active_collector,
    }


def find_foreign_private_names(paths):
    """Return the private names that the files `paths` access, import, patch or quote, and do not define."""
    used, defined = set(), set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))):
        match node:
            case ast.Attribute(ast.Name("self"), name) | ast.FunctionDef(name) | ast.ClassDef(name):
                defined.add(name)
            case ast.Attribute(_, name) | ast.alias(name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                used.add(name)
            case ast.JoinedStr(parts):  # these are suffixes, not names
                defined |= {part.value for part in parts if isinstance(part, ast.Constant)}
    return {name for name in used - defined if re.fullmatch(r"_[a-zA-Z]\w*", name)}


def compute_logprob_gradient(trainer, batch):
    """Return the gradient of TRL's on-policy loss with respect to log-probs of -1."""
    logps = torch.full(batch["completion_ids"].shape, -1.0, requires_grad=True)
    batch = {key: value for key, value in batch.items() if key != "old_per_token_logps"}
    with use_precomputed_logprobs(trainer, (logps, logps.detach(), None), None):
        return torch.autograd.grad(trainer._compute_loss(trainer.model, batch), logps)[0]


@pytest.mark.parametrize("name", PRIVATE_METHODS)
def test_private_method_has_the_expected_parameters(name):
    assert list(inspect.signature(getattr(GRPOTrainer, name)).parameters)[1:] == PRIVATE_METHODS[name].split()


def test_only_the_adapter_uses_private_names_and_all_are_listed(upstream):
    names_by_package = {}
    for path in PACKAGE.rglob("*.py"):
        for name in find_trainer_names(path):
            if name.startswith("_") and not name.endswith("__") and hasattr(upstream, name):
                names_by_package.setdefault(path.parent.name, set()).add(name)
    assert names_by_package == {"trl_adapter": PRIVATE_METHODS.keys() | PRIVATE_ATTRIBUTES}


def test_public_trainer_attributes_exist(upstream):
    paths = [PACKAGE / "trainer.py", *PACKAGE.glob("*/**/*.py")]
    names = {name for path in paths for name in find_trainer_names(path) if not name.startswith("_")}
    names |= {*TRAINER_OPTIONS, *override_detection.MICRO_BATCH_METHODS}
    assert {name for name in names if not hasattr(upstream, name)} == {"vllm_generation"}  # see test_vllm.py


def test_no_upstream_method_counts_as_overridden(tmp_path):
    trainer = make_trainer(make_tiny_model(), ROLLOUTS, tmp_path)
    assert not any(override_detection.Overrides.from_trainer(trainer, GRPOTrainerAdapter))
    assert not override_detection.may_create_prompts(trainer)


def test_sampling_returns_the_expected_tuple_rewards_and_batch_keys(upstream):
    with record_results(upstream, "_generate") as outputs, record_results(upstream, "_calculate_rewards") as rewards:
        batch = upstream._generate_and_score_completions([{"prompt": "0"} for _ in range(4)])
    prompts, completions, rollout_rewards, env_masks = zip(*ROLLOUTS[:4], strict=True)
    assert outputs[0][:2] == (list(prompts), list(completions)) and outputs[0][2][0] == env_masks[0]
    torch.testing.assert_close(rewards[0], torch.tensor(rollout_rewards)[:, None])
    assert RolloutBatch.__required_keys__ | {"tool_mask", "old_per_token_logps"} == batch.keys()
    assert batch["num_items_in_batch"] == sum(map(len, completions[1:]))


def test_the_metrics_that_the_adapter_corrects_are_logged(upstream):
    lengths = [f"completions/{statistic}_terminated_length" for statistic in ("mean", "min", "max")]
    names = ["entropy", *token_metrics.CLIP_METRICS[:3], "completions/clipped_ratio", *lengths]
    assert [name for name in names if not get_logged_values(upstream, name)] == []


@pytest.mark.parametrize("loss_type", ["grpo", "sapo", "luspo", "dr_grpo", "bnpo", "dapo", "cispo"])
def test_loss_normalizer_matches_upstream(loss_type, upstream, monkeypatch):
    monkeypatch.setattr(upstream, "loss_type", loss_type)
    monkeypatch.setattr(upstream, "epsilon_high", 5.0)  # for CISPO it is the cap on the ratio, which is 1 here
    batch = upstream._buffered_inputs[0] | {"advantages": torch.ones(16)}
    mean_length = batch["num_items_in_batch"].item() / 15
    expected = loss_formulas.convert_to_token_mean_scale(1.0, resolve_config(upstream), mean_length, 15 / 16)
    assert -compute_logprob_gradient(upstream, batch).sum().item() == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["token_mask", "token_truncate", "sequence_mask", "sequence_truncate"])
def test_vllm_importance_weights_match_upstream(mode, upstream, monkeypatch):
    batch = upstream._buffered_inputs[0].copy()
    noise = torch.randn(batch.pop("old_per_token_logps").shape, generator=torch.Generator().manual_seed(0))
    batch["sampling_per_token_logps"] = 0.3 * noise - 1
    unweighted = compute_logprob_gradient(upstream, batch)
    for name, value in {"mode": mode, "correction": True, "clip_min": 0.8, "clip_max": 1.2}.items():
        monkeypatch.setattr(upstream, f"vllm_importance_sampling_{name}", value)
    weights = loss_formulas.compute_vllm_importance_weights(batch, -torch.ones_like(noise), resolve_config(upstream))
    monkeypatch.setattr(upstream, "use_vllm", True)
    torch.testing.assert_close(compute_logprob_gradient(upstream, batch), unweighted * weights)


@pytest.mark.parametrize("owner", LIBRARY_ATTRIBUTES)
def test_private_library_attributes_exist(owner, library_objects):
    assert [name for name in LIBRARY_ATTRIBUTES[owner].split() if not hasattr(library_objects[owner], name)] == []


@pytest.mark.parametrize("file_name", TORCH_SOURCE_NAMES)
def test_private_torch_names_are_defined(file_name):
    source = (Path(torch.__file__).parent / file_name).read_text(encoding="utf-8")
    assert set(TORCH_SOURCE_NAMES[file_name].split()) - set(re.findall(r"\w+", source)) == set()


def test_all_private_library_names_are_listed():
    used = find_foreign_private_names([*PACKAGE.glob("logprobs/**/*.py"), *PACKAGE.glob("rollouts/**/*.py")])
    listed = " ".join([*LIBRARY_ATTRIBUTES.values(), *TORCH_SOURCE_NAMES.values()]).split()
    markers = {"_has_switch_hooks", "_trl_entropy_source"}  # this package sets them on other objects
    # torch 2.11 lacks `_fsdp_param_groups`, and the last two are public in a `NamedTuple`.
    assert used - {*listed, *markers, "_fsdp_param_groups", "_replace", "_asdict"} == set()


def test_private_model_attributes_have_expected_values(upstream):
    assert upstream.model.config._attn_implementation_internal == "sdpa"
    assert upstream.model._supports_attention_backend
    assert "_original_forward" in vars(upstream.model)


def test_constructor_signature_matches_upstream():
    assert inspect.signature(EntropyGRPOTrainer) == inspect.signature(GRPOTrainer)


def test_trl_without_the_bonus_switch_is_rejected(monkeypatch, tmp_path):
    initialize = GRPOTrainer.__init__

    @functools.wraps(initialize)
    def initialize_without_switch(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        del self._entropy_bonus_enabled

    monkeypatch.setattr(GRPOTrainer, "__init__", initialize_without_switch)
    with pytest.raises(RuntimeError, match="cannot be disabled"):
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path)


def test_unsupported_trl_version_is_named(monkeypatch):
    monkeypatch.setattr(trl_adapter, "version", lambda name: "1.22.0")
    with pytest.raises(ImportError, match=r"needs TRL 1\.21, but 1\.22\.0"):
        trl_entropy.EntropyGRPOTrainer  # noqa: B018
