"""`compile_layers=True` gives the float64 gradient with a bounded number of graphs, or falls back with one warning."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from trl_entropy import EntropyGRPOConfig
from trl_entropy.logprobs.compilation import layers
from trl_entropy.logprobs.compilation.policy import should_compile_layers

from ..support import reference
from ..support.compilation import count_compiled_calls, count_graphs
from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logged_values,
    make_rollouts,
    make_sampling_trainer,
    make_trainer,
    train_and_record_gradients,
)
from .test_memory import LAYERS, count_saved_bytes

FALLBACK = "falls back to eager layers"


def add_lora(model, **options):
    config = LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return get_peft_model(model, config)


def train_compiled(model, output_directory, rollouts=None, **options):
    """Return the gradients of each step, and the compiled layer calls."""
    trainer = make_trainer(model, rollouts or make_rollouts(), output_directory, compile_layers=True, **options)
    with count_compiled_calls() as calls:
        return train_and_record_gradients(trainer), calls


def assert_matches_float64(model, output_directory, **options):
    expected = reference.compute_objective(reference.copy_to_float64(model), make_rollouts(), entropy_coef=0.1)
    (gradients,), calls = train_compiled(model, output_directory, entropy_coef=0.1, **options)
    assert compute_max_relative_error(gradients, expected.gradients) < 1e-4
    return calls


@pytest.mark.compiled
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_family_matches_float64(family, tmp_path, device, caplog):
    assert assert_matches_float64(make_tiny_model(family), tmp_path, use_cpu=device.type == "cpu") == [True, True]
    assert FALLBACK not in caplog.text


@pytest.mark.compiled
def test_mixture_of_experts_matches_upstream_with_its_load_balancing_loss(tmp_path):
    model = make_tiny_model("qwen3_moe", router_aux_loss_coef=0.5)
    upstream = make_trainer(copy.deepcopy(model), make_rollouts(), tmp_path, True)
    trainer = make_trainer(model, make_rollouts(), tmp_path, compile_layers=True, activation_memory_gb=0)
    with count_compiled_calls() as calls:
        assert (
            compute_max_relative_error(train_and_record_gradients(trainer)[0], train_and_record_gradients(upstream)[0])
            < 1e-4
        )
    assert calls and get_logged_values(trainer, "aux_loss") == pytest.approx(get_logged_values(upstream, "aux_loss"))


@pytest.mark.compiled
def test_no_graph_is_built_after_the_first_step(tmp_path):
    """Lengths, zero-variance groups, the reference pass and evaluation all vary. The depth adds no graph."""
    graph_counts = []

    class GraphCounter(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            graph_counts.append(count_graphs())

    torch.compiler.reset()
    initial_count = count_graphs()
    options = {"max_steps": 4, "beta": 0.1, "eval_strategy": "steps", "eval_steps": 3, "learning_rate": 0.01}
    rollouts = make_rollouts(8, zero_variance_groups=[5, 6], completion=(2, 120))
    model = add_lora(make_tiny_model(num_hidden_layers=4))
    trainer = make_trainer(model, rollouts, tmp_path, batch=4, accumulation=2, compile_layers=True, **options)
    trainer.add_callback(GraphCounter())
    with count_compiled_calls() as calls:
        trainer.train()
    assert get_logged_values(trainer, "eval_entropy") and set(calls) == {False, True}
    # With gradients, without, and with the reference adapter.
    assert graph_counts == [initial_count + 3] * 4


@pytest.mark.compiled
def test_lora_matches_float64(tmp_path):
    assert assert_matches_float64(add_lora(make_tiny_model()), tmp_path) == [True, True]


@pytest.mark.compiled
@pytest.mark.parametrize("variant", ["float32", "bf16 with LoRA dropout"])
def test_kept_and_recomputed_layers_are_bit_identical(variant, tmp_path):
    model = make_tiny_model() if variant == "float32" else add_lora(make_tiny_model(), lora_dropout=0.2)
    runs = []
    for budget, reentrant in ((None, False), (0, False), (0, True)):
        options = {"activation_memory_gb": budget, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        gradients, calls = train_compiled(copy.deepcopy(model), tmp_path, bf16=variant != "float32", **options)
        assert calls
        runs.append(gradients)
    for gradients in runs[1:]:
        torch.testing.assert_close(gradients, runs[0], rtol=0, atol=0)


@pytest.mark.compiled
def test_saved_activations_of_compiled_layers_stay_within_the_limit(tmp_path):
    sizes = []
    for budget in (0, 0.004, None):
        model = make_tiny_model(num_hidden_layers=LAYERS)
        trainer = make_trainer(model, make_rollouts(), tmp_path, compile_layers=True, activation_memory_gb=budget)
        trainer.accelerator.backward = lambda loss, **_: sizes.append(count_saved_bytes(loss))
        trainer.train()
    recomputed, limited, unlimited = sizes
    assert unlimited - recomputed > 4e6 >= limited - recomputed > 0.4 * 4e6


@pytest.mark.compiled
def test_resumed_run_is_bit_identical(tmp_path):
    options = {"compile_layers": True, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "batch": 8}
    options["fast_sampling"] = False
    trainers = [make_sampling_trainer(make_tiny_model(), tmp_path, **options) for _ in range(2)]
    trainers[0].train()
    torch.compiler.reset()
    with count_compiled_calls() as calls:
        trainers[1].train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert calls
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=0)
    assert not any("forward" in vars(layer) for layer in trainers[1].model.model.layers)


@pytest.mark.compiled
def test_layers_are_compiled_under_torch_compile(tmp_path, caplog):
    calls = assert_matches_float64(make_tiny_model(), tmp_path, torch_compile=True, torch_compile_backend="aot_eager")
    assert calls == [True, True] and "skips packed layers" not in caplog.text


@pytest.mark.compiled
def test_hooks_run_in_every_forward(tmp_path):
    """A hook on a layer is outside its graph. A hook added inside a layer makes that layer eager."""
    model, hook_calls = make_tiny_model(), []
    trainer = make_trainer(model, make_rollouts(), tmp_path, compile_layers=True)
    for module in (model.model.layers[0], model.model.layers[1].mlp):
        module.register_forward_hook(lambda module, *_: hook_calls.append(type(module).__name__))
    with count_compiled_calls() as calls:
        trainer.train()
    assert hook_calls[-2:] == ["LlamaDecoderLayer", "LlamaMLP"] and calls == [True]


def test_hook_inside_a_layer_falls_back_with_one_warning(tmp_path, caplog):
    model = make_tiny_model()
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    assert assert_matches_float64(model, tmp_path) == []
    assert caplog.text.count(f"{FALLBACK} (`mlp` has a hook)") == 1


def test_padded_model_falls_back_with_one_warning(tmp_path, caplog):
    assert assert_matches_float64(make_tiny_model(), tmp_path, pack_sequences=False) == []
    assert caplog.text.count(f"{FALLBACK} (`compile_layers` requires packed sequences)") == 1


def test_attention_dropout_in_a_child_module_falls_back(tmp_path, caplog, monkeypatch):
    compiled = torch.compile(layers.call_eager_layer, backend="eager", fullgraph=True)
    monkeypatch.setattr(layers, "_get_compiled_function", lambda: compiled)
    with torch._dynamo.config.patch(recompile_limit=256):
        _, calls = train_compiled(make_tiny_model("gpt2", attn_pdrop=0.5), tmp_path)
    assert calls == [] and caplog.text.count(FALLBACK) == 1


def test_failure_after_the_parity_check_is_not_retried_in_backward(tmp_path, caplog, monkeypatch):
    attempts = []

    def fail_on_long_inputs(layer, hidden_states, *args, **kwargs):
        if hidden_states.size(1) > 100:
            attempts.append(layer)
            raise AssertionError("needs another graph")
        return layers.call_eager_layer(layer, hidden_states, *args, **kwargs)

    monkeypatch.setattr(layers, "_get_compiled_function", lambda: fail_on_long_inputs)
    assert_matches_float64(make_tiny_model(), tmp_path, activation_memory_gb=0)
    assert len(attempts) == 1 and caplog.text.count(FALLBACK) == 1


def test_failure_on_another_rank_disables_compilation(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(layers, "_get_compiled_function", lambda: layers.call_eager_layer)
    trainer = make_trainer(make_tiny_model(), make_rollouts(), tmp_path, compile_layers=True, max_steps=2)
    monkeypatch.setattr(
        trainer._logprob_computer, "_all_ranks_true", lambda value: value and not trainer.state.global_step
    )
    trainer.train()
    assert caplog.text.count(f"{FALLBACK} (compilation failed on another rank)") == 1


def reject_graph(graph, inputs):
    raise RuntimeError("no compiler")


def miscompile_forward(graph, inputs):
    return lambda *args: [1.01 * output for output in graph(*args)]


def miscompile_backward(graph, inputs):
    return lambda *args: [output + 0.01 * (output - output.detach()) for output in graph(*args)]


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (reject_graph, "backend='reject_graph' raised"),
        (miscompile_forward, "output has a relative error"),
        (miscompile_backward, "input gradient has a relative error"),
    ],
)
def test_faulty_compiler_falls_back_with_one_warning(backend, reason, tmp_path, caplog, monkeypatch):
    compiled = torch.compile(layers.call_eager_layer, backend=backend, fullgraph=True)
    monkeypatch.setattr(layers, "_get_compiled_function", lambda: compiled)
    with torch._dynamo.config.patch(recompile_limit=256):
        assert assert_matches_float64(make_tiny_model(), tmp_path) == []
    assert caplog.text.count(FALLBACK) == 1 and reason in caplog.text


@pytest.mark.parametrize(
    ("option", "device_type", "max_steps", "expected"),
    [
        ("auto", "cuda", 500, True),
        ("auto", "cuda", 5, False),
        ("auto", "cpu", 500, False),
        (True, "cpu", 1, True),
        (False, "cuda", 500, False),
    ],
)
def test_auto_compiles_only_large_runs_on_cuda(option, device_type, max_steps, expected, tmp_path, monkeypatch):
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_completion_length": 2048}
    config = EntropyGRPOConfig(str(tmp_path), use_cpu=True, bf16=False, compile_layers=option, **sizes)
    monkeypatch.setattr(EntropyGRPOConfig, "device", torch.device(device_type))
    model = torch.nn.Linear(30_000, 50_000, device="meta")
    assert should_compile_layers(config, model, max_steps) == expected
