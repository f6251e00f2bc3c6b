"""The replayed decoding step: what makes it fall back, what it costs the host, and how much memory it holds."""

import gc
import weakref
from dataclasses import replace
from unittest.mock import patch

import peft
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import DynamicCache, TrainerCallback
from transformers.integrations import moe

from benchmarks.host_operators import count_host_operators
from trl_entropy.rollouts.fast_sampling.kv_cache import StaticKVCache
from trl_entropy.rollouts.fast_sampling.policy import POLICY_BY_DEVICE
from trl_entropy.rollouts.fast_sampling.selection import DecodingPath
from trl_entropy.rollouts.fast_sampling.static_decoder import StaticDecoder

from ..support.models import make_tiny_model
from ..support.training import make_sampling_trainer
from .recording import OperatorRecorder
from .support import (
    EAGER,
    RECORDED,
    assert_same_samples,
    generate_sample,
    get_decoding_paths,
    get_fallback_messages,
    get_replay_policy,
    make_prompts,
)

GPU_POLICY = replace(POLICY_BY_DEVICE["cuda"], create_recorder=OperatorRecorder)


def transform_final_norm(model, transform):
    """Make `transform` part of the model's own code, which unlike a hook is captured."""
    norm = model.model.norm
    forward = norm.forward
    norm.forward = lambda hidden: transform(forward(hidden))


class StepCounter:
    def __init__(self):
        self.count = 0

    def __call__(self, hidden):
        self.count = 0 if hidden.size(1) > 1 else self.count + 1
        return hidden * (1 + self.count)


@pytest.mark.parametrize(
    "transform",
    [
        lambda hidden: hidden * (hidden.abs().max().item() > 0),
        lambda hidden: hidden * len(hidden.abs().sum().view(1).nonzero()),
        lambda hidden: hidden * torch.tensor([2.0], device=hidden.device),
        StepCounter(),
    ],
    ids=["item", "nonzero", "copy from the host", "python counter"],
)
def test_step_that_cannot_be_captured_runs_eagerly(transform, caplog, device):
    model = make_tiny_model().to(device)
    transform_final_norm(model, transform)
    batch_sizes = assert_same_samples(model, get_replay_policy(device))
    assert batch_sizes[0] == 3
    assert get_decoding_paths(model) == [DecodingPath.STATIC]
    (message,) = get_fallback_messages(caplog)
    assert "without a CUDA graph" in message


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_invalidated_capture_leaves_the_device_usable(caplog):
    model = make_tiny_model().cuda()
    policy = get_replay_policy(model.device)
    transform_final_norm(model, lambda hidden: (torch.cuda.current_stream().query(), hidden)[1])
    assert_same_samples(model, policy)
    assert get_decoding_paths(model) == [DecodingPath.STATIC]
    caplog.clear()
    assert_same_samples(make_tiny_model().cuda(), policy)
    assert get_fallback_messages(caplog) == []


@pytest.mark.parametrize("failure", ["error", "incorrect replay"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_capture_that_fails_in_mid_rollout_continues_eagerly(family, failure, caplog, monkeypatch):
    model = make_tiny_model(family)
    assert_same_samples(model, RECORDED)
    record, recordings = OperatorRecorder.record, []

    def fail_second_recording(recorder, step):
        output, replay = record(recorder, step)
        recordings.append(replay)
        if len(recordings) == 1:
            return output, replay
        torch.rand(3)
        return (output, lambda: replay().flip(0)) if failure == "incorrect replay" else 1 / 0

    monkeypatch.setattr(OperatorRecorder, "record", fail_second_recording)
    for _ in range(2):
        assert_same_samples(model, RECORDED)
    assert len(recordings) == 2
    assert len(get_fallback_messages(caplog)) == 1


def test_out_of_memory_restarts_on_the_dynamic_cache(caplog, monkeypatch):
    model = make_tiny_model()
    assert_same_samples(model, RECORDED)
    resize = StaticKVCache.resize

    def fail_to_grow(cache, slots, capacity, device):
        if capacity > 8:
            raise torch.OutOfMemoryError("out of memory")
        resize(cache, slots, capacity, device)

    monkeypatch.setattr(StaticKVCache, "resize", fail_to_grow)
    for _ in range(2):
        assert_same_samples(model, RECORDED)
    (message,) = get_fallback_messages(caplog)
    assert "on transformers' cache" in message and "out of memory" in message
    assert get_decoding_paths(model) == [DecodingPath.CAPTURED]  # the next batch tries again


def test_experts_are_replayed_whatever_transformers_chooses_in_a_capture(caplog, monkeypatch):
    """On a GPU, transformers switches to `batched_mm` during a capture, which autocast rounds differently."""
    monkeypatch.setattr(moe, "_DEVICE_STRATEGIES", {"cpu": lambda _: (0, False)}, raising=False)
    model = make_tiny_model("qwen3_moe", initializer_range=0.1)
    with torch.autocast("cpu", torch.bfloat16), patch.object(moe, "_batched_linear", side_effect=AssertionError):
        generate_sample(model, RECORDED)
    assert get_fallback_messages(caplog) == []


def test_user_hook_runs_for_every_token(caplog):
    model = make_tiny_model()
    assert_same_samples(model, RECORDED)
    calls = []
    with model.model.layers[0].register_forward_hook(lambda *_: calls.append(1)):
        generate_sample(model, RECORDED, max_new_tokens=1)  # the parity check
        calls.clear()
        sample = generate_sample(model, RECORDED)
    assert len(calls) == len(sample.batch_sizes) > 8
    (message,) = get_fallback_messages(caplog)
    assert "forward hook" in message
    assert get_decoding_paths(model) == [DecodingPath.CAPTURED, DecodingPath.STATIC]


def test_model_that_reads_the_cache_length_only_in_long_sequences_uses_the_dynamic_cache(caplog):
    model = make_tiny_model()
    forward = model.model.forward

    def scale_long_sequences(**inputs):
        cache = next(value for value in inputs.values() if isinstance(value, DynamicCache))
        is_long = cache.get_seq_length() > 14
        output = forward(**inputs)
        output.last_hidden_state *= 1 + is_long
        return output

    model.model.forward = scale_long_sequences
    assert_same_samples(model, RECORDED)
    assert get_decoding_paths(model) == [DecodingPath.DYNAMIC]


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_replay_never_reads_outdated_weights(uses_autocast, caplog, device):
    model, other_model, policy = (
        make_tiny_model().to(device),
        make_tiny_model(seed=1).to(device),
        get_replay_policy(device),
    )

    def sample_tokens(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_autocast):
            return generate_sample(model, policy).tokens

    original_tokens = sample_tokens(model)
    model.load_state_dict(other_model.state_dict())
    assert sample_tokens(model) == sample_tokens(other_model) != original_tokens
    model.load_state_dict(make_tiny_model().to(device).state_dict(), assign=True)
    assert sample_tokens(model) == original_tokens
    assert get_fallback_messages(caplog) == []


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "qwen3_moe"])
def test_autocast_stores_half_precision_and_stays_as_close_to_float32_as_upstream(family, caplog, device, monkeypatch):
    model = make_tiny_model(family, initializer_range=0.1).to(device)
    logits, dtypes, resize = [], set(), StaticKVCache.resize

    def record_dtypes(cache, *args):
        dtypes.update(tensor.dtype for layer in cache.layers for tensor in (layer.keys, layer.values))
        resize(cache, *args)

    def force_tokens(input_ids, scores):
        logits.append(scores)
        return torch.full_like(scores, -torch.inf).scatter(1, (input_ids.sum(1, keepdim=True) % 12) * 8 + 3, 0.0)

    def compute_logits(policy, uses_autocast):
        logits.clear()
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_autocast):
            generate_sample(model, policy, generate_kwargs={"logits_processor": [force_tokens]})
        return torch.stack(logits)

    monkeypatch.setattr(StaticKVCache, "resize", record_dtypes)
    exact = compute_logits(None, False)
    actual, upstream = ((compute_logits(x, True) - exact).abs().median() for x in (get_replay_policy(device), None))
    assert 0 < actual <= 1.1 * upstream
    assert dtypes == {torch.bfloat16}
    assert get_fallback_messages(caplog) == []


def test_host_dispatches_at_most_60_operators_per_token_at_any_depth():
    models = [make_tiny_model(num_hidden_layers=layer_count) for layer_count in (1, 3)]
    models.append(
        peft.get_peft_model(make_tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05)).train()
    )
    counts = [count_host_operators(model, GPU_POLICY) for model in models]
    assert counts[0] == counts[1] == counts[2] <= 60 < count_host_operators(models[0], None)


def test_finished_sequences_are_read_once_per_interval(monkeypatch):
    model = make_tiny_model()
    policy = replace(EAGER, check_interval=16, min_growth=64)
    generate_sample(model, policy, max_new_tokens=1)  # the parity check
    reads = []
    for name in ("cpu", "item", "__bool__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: reads.append(1) or read(tensor))

    def count_reads(policy, token_count):
        reads.clear()
        generate_sample(model, policy, max_new_tokens=token_count, min_new_tokens=token_count)
        return len(reads)

    assert count_reads(policy, 50) - count_reads(policy, 2) == 48 + 3  # `generate` reads once per token


def measure_peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(
    "options",
    [{"max_new_tokens": 40}, {"max_new_tokens": 40, "min_new_tokens": 40}, {"max_new_tokens": 32_768}],
    ids=["skewed", "nothing finishes", "huge limit"],
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_peak_memory_is_at_most_upstreams(family, options):
    model, policy = make_tiny_model(family, head_dim=128), replace(EAGER, min_growth=POLICY_BY_DEVICE["cpu"].min_growth)
    assert_same_samples(model, policy, max_new_tokens=1)  # the parity check
    actual = measure_peak_bytes(lambda: generate_sample(model, policy, **options))
    random_state_bytes = torch.get_rng_state().nbytes  # 5 kB on the host, for a restart
    assert 0 < actual - random_state_bytes <= measure_peak_bytes(lambda: generate_sample(model, **options))


def test_gpu_policy_reserves_less_than_upstreams_cache_and_releases_it(monkeypatch):
    monkeypatch.setattr(OperatorRecorder, "record", lambda _, step: (step(), step))  # hundreds of replays would be slow
    model = make_tiny_model(num_hidden_layers=1)
    generate_sample(model, GPU_POLICY, max_new_tokens=1)  # the parity check
    token_counts, buffers, resize = [], [], StaticDecoder._resize

    def record_buffer(decoder, *args):
        resize(decoder, *args)
        token_counts.append(decoder._kv_cache.layers[0].keys.size(1))
        buffers.append(weakref.ref(decoder._kv_cache.layers[0].keys))

    monkeypatch.setattr(StaticDecoder, "_resize", record_buffer)
    gc.disable()  # a reference cycle would hold the memory into the update
    try:
        sample = generate_sample(model, GPU_POLICY, make_prompts(copy_count=8), max_new_tokens=32_768, eos_token_id=2)
        assert [buffer() for buffer in buffers] == [None] * len(buffers)
    finally:
        gc.enable()
    assert len(token_counts) > 2
    assert max(token_counts) < 0.5 * len(sample.tokens) * len(sample.tokens[0])


@pytest.mark.compiled
@pytest.mark.parametrize("uses_lora", [False, True])
def test_compiled_layers_share_one_graph_and_sample_upstream_tokens(uses_lora, caplog, device):
    model = make_tiny_model("qwen3", num_hidden_layers=3)
    if uses_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    policy = get_replay_policy(device) if device.type == "cuda" else EAGER
    counters = torch._dynamo.utils.counters["stats"]
    initial_graph_count = counters["unique_graphs"]
    assert_same_samples(model.to(device), replace(policy, min_slot_count=2), compile_layers=True)
    assert get_decoding_paths(model) == [DecodingPath.COMPILED]
    assert counters["unique_graphs"] - initial_graph_count == 1


@pytest.mark.compiled
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_compiled_layers_under_autocast_are_not_recompiled(family, caplog, device):
    model = make_tiny_model(family, num_hidden_layers=3, initializer_range=0.05).to(device)
    policy = replace(get_replay_policy(device) if device.type == "cuda" else EAGER, min_slot_count=2)
    with torch.autocast(device.type, torch.bfloat16):
        generate_sample(model, policy, compile_layers=True, max_new_tokens=1)  # the parity check compiles
        with torch.compiler.set_stance("fail_on_recompile"):
            generate_sample(model, policy, make_prompts(copy_count=9), compile_layers=True)
    assert get_fallback_messages(caplog) == []
    assert get_decoding_paths(model) == [DecodingPath.COMPILED]


@pytest.mark.compiled
def test_compiled_decoding_is_not_recompiled_after_a_reference_pass(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(POLICY_BY_DEVICE, "cpu", replace(EAGER, min_slot_count=2))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05)
    # Without packing, only decoding is compiled.
    options = {"compile_layers": True, "pack_sequences": False, "beta": 0.1, "max_steps": 3}
    trainer = make_sampling_trainer(make_tiny_model(), tmp_path, peft_config=lora, **options)
    counters, graph_counts = torch._dynamo.utils.counters["stats"], []
    trainer.add_callback(callback := TrainerCallback())
    callback.on_step_end = lambda *_, **__: graph_counts.append(counters["unique_graphs"])
    trainer.train()
    assert get_decoding_paths(trainer.model) == [DecodingPath.COMPILED]
    assert graph_counts == [graph_counts[0]] * 3
