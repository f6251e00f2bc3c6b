"""`fast_sampling` around plain `generate` gives upstream's tokens and leaves upstream's random stream."""

import random
from dataclasses import replace

import peft
import pytest
import torch
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList

from trl_entropy.rollouts.fast_sampling import fast_sampling
from trl_entropy.rollouts.fast_sampling.policy import POLICY_BY_DEVICE, DecodingPolicy
from trl_entropy.rollouts.fast_sampling.selection import DecodingPath

from ..support.models import FAMILY_CONFIGS, PAD_TOKEN_ID, make_tiny_model, make_tokenizer
from .recording import OperatorRecorder
from .support import (
    EAGER,
    END_IDS,
    RECORDED,
    assert_same_samples,
    generate_sample,
    get_decoding_paths,
    get_fallback_messages,
    get_replay_policy,
    make_prompts,
)

DYNAMIC_FAMILIES = {"gemma2": "`softcap`", "bloom": "attention interface"}


def assert_batch_is_reduced(model, caplog, policy=EAGER, fallback_reason=None, **options):
    batch_sizes = assert_same_samples(model, policy, **options)
    assert [fallback_reason in message for message in get_fallback_messages(caplog)] == [True] * bool(fallback_reason)
    assert batch_sizes[0] == 3
    assert batch_sizes[-1] < 12


def assert_upstream_path(model, caplog, reason, **options):
    for _ in range(2):
        assert_same_samples(model, **options)
    message = get_fallback_messages(caplog)[-1]
    assert "as upstream TRL does" in message and reason in message
    assert get_fallback_messages(caplog).count(message) == 1


def make_lora_config(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)


@pytest.mark.parametrize("is_replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_model_family_samples_upstream_tokens(family, is_replayed, caplog, device):
    policy = get_replay_policy(device) if is_replayed else EAGER
    assert_batch_is_reduced(make_tiny_model(family).to(device), caplog, policy, DYNAMIC_FAMILIES.get(family))


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_and_policies_sample_upstream_tokens(seed, caplog):
    rng = random.Random(seed)
    inputs = make_prompts([rng.randint(1, 20) for _ in range(rng.randint(1, 5))], rng.randint(1, 5), seed)
    policy = DecodingPolicy(
        max_kept_fraction=rng.choice([0.5, 0.9, 1.0]),
        min_slot_count=rng.randint(1, 4),
        check_interval=rng.randint(1, 5),
        min_growth=rng.randint(1, 8),
        ragged_cache=rng.random() < 0.5,
        create_recorder=rng.choice([None, OperatorRecorder]),
    )
    options = {"max_new_tokens": rng.choice([1, 2, 40, 40]), "eos_token_id": END_IDS[: rng.randint(2, 12)]}
    model = make_tiny_model(rng.choice(["llama", "gemma3_text", "lfm2"]))
    assert_same_samples(model, policy, inputs=inputs, seed=seed, **options)
    assert get_fallback_messages(caplog) == []


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_model_runs_exactly_the_unfinished_sequences(family):
    model = make_tiny_model(family)
    batch_sizes = []
    model.lm_head.register_forward_hook(lambda _, __, logits: batch_sizes.append(len(logits)))
    completions = [tokens[7:] for tokens in generate_sample(model, EAGER).tokens]
    step_count = len(completions[0])
    unfinished = [sum(not set(ids[:step]) & set(END_IDS) for ids in completions) for step in range(1, step_count)]
    assert batch_sizes[-step_count:] == [3, *unfinished]


def test_prompts_without_padding_share_their_prefill(caplog):
    assert_batch_is_reduced(make_tiny_model(), caplog, inputs=make_prompts((5, 5, 5)))


def test_prompts_that_differ_only_in_their_mask_are_distinct():
    inputs = {
        "input_ids": torch.tensor([[PAD_TOKEN_ID, 5, 6]] * 4),
        "attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]] * 2),
    }
    assert assert_same_samples(make_tiny_model(), inputs=inputs)[0] == 2


def test_mask_with_a_gap_uses_the_dynamic_cache(caplog):
    inputs = make_prompts((6, 6, 6))
    inputs["attention_mask"][:, 2] = 0
    assert_batch_is_reduced(make_tiny_model(), caplog, fallback_reason="left-padded", inputs=inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.4, "top_k": 30, "top_p": 0.95, "min_p": 0.01},
        {"typical_p": 0.9, "epsilon_cutoff": 1e-3, "eta_cutoff": 1e-3, "renormalize_logits": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.2},
        {"min_new_tokens": 5, "forced_eos_token_id": 2, "exponential_decay_length_penalty": (8, 1.1)},
        {"suppress_tokens": [4], "begin_suppress_tokens": [5], "bad_words_ids": [[6, 7]]},
        {"sequence_bias": [[[2], 4.0]], "eos_token_id": 2},
        {"do_sample": False, "top_k": None},
        {"num_return_sequences": 2},
        {"max_new_tokens": None, "max_length": 30},
        {"cache_implementation": "dynamic"},
    ],
    ids="-".join,
)
def test_generation_options_sample_upstream_tokens(options, caplog):
    assert_batch_is_reduced(make_tiny_model(), caplog, RECORDED, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam sample"),
        ({"guidance_scale": 1.5}, "guidance"),
        ({"prefill_chunk_size": 3}, "chunked"),
        ({"cache_implementation": "static"}, "dynamic cache"),
        ({"use_cache": False}, "dynamic cache"),
    ],
)
def test_unsupported_options_take_the_upstream_path(options, reason, caplog):
    assert_upstream_path(make_tiny_model(), caplog, reason, max_new_tokens=8, **options)


def test_option_from_the_model_generation_config_is_checked(caplog):
    model = make_tiny_model()
    model.generation_config.num_beams = 2
    assert_upstream_path(model, caplog, "beam sample", max_new_tokens=8)


def test_no_sequence_is_dropped_without_an_eos_token():
    model = make_tiny_model()
    model.generation_config.eos_token_id = None
    criteria = StoppingCriteriaList([lambda input_ids, _: input_ids[:, -1] % 16 == 0])
    batch_sizes = assert_same_samples(model, eos_token_id=None, generate_kwargs={"stopping_criteria": criteria})
    assert set(batch_sizes[1:]) == {12}


@pytest.mark.parametrize("kind", ["stop_strings", "stopping_criteria"])
def test_stopping_criteria_shrink_the_batch(kind, caplog):
    criteria = StoppingCriteriaList([lambda input_ids, _: input_ids[:, -1] % 8 == 0])
    text_tokenizer = make_tokenizer()
    text_tokenizer.add_tokens(["abcdef"])  # `StopStringCriteria` needs this string to survive encoding
    options = {
        "stop_strings": {"stop_strings": ["w3", "w4"], "generate_kwargs": {"tokenizer": text_tokenizer}},
        "stopping_criteria": {"generate_kwargs": {"stopping_criteria": criteria}},
    }
    assert_batch_is_reduced(make_tiny_model(), caplog, RECORDED, eos_token_id=0, suppress_tokens=[0], **options[kind])


class PromptLengthProcessor:
    """Keeps the prompt length and a count for each sequence, both from its first call."""

    def __init__(self):
        self.shapes = []

    def __call__(self, input_ids, scores):
        if not self.shapes:
            self.counts = torch.zeros(len(input_ids), 1)
        self.shapes.append(input_ids.shape)
        self.counts += input_ids[:, -1:] % 2
        return scores * (1 + 0.1 * self.counts + 0.1 * (input_ids.size(1) - self.shapes[0][1]))


@pytest.mark.parametrize("target", ["instance", "subclass", "processor list", "peft"])
def test_user_code_around_generate_sees_only_the_real_batch(target, caplog):
    def sample_with_processor(policy):
        model, processor = make_tiny_model(), PromptLengthProcessor()
        base, extra = type(model), {"logits_processor": LogitsProcessorList([processor])}

        def generate(self, *args, **kwargs):
            return base.generate(self, *args, **kwargs | extra)

        def get_logits_processor(self, *args, **kwargs):
            return LogitsProcessorList([*base._get_logits_processor(self, *args, **kwargs), processor])

        if target in ("instance", "peft"):
            model.generate = generate.__get__(model)
        else:
            method = {"generate": generate} if target == "subclass" else {"_get_logits_processor": get_logits_processor}
            model.__class__ = type(base.__name__, (base,), method)
        if target == "peft":
            model = peft.get_peft_model(model, make_lora_config())
        return generate_sample(model, policy), processor.shapes

    (actual, actual_shapes), (expected, expected_shapes) = map(sample_with_processor, (RECORDED, None))
    assert (actual.tokens, actual_shapes) == (expected.tokens, expected_shapes)
    assert actual.batch_sizes[0] == 3
    assert get_fallback_messages(caplog) == []


def test_wrapper_that_changes_the_eos_token_is_followed(caplog):
    model = make_tiny_model()
    generate = model.generate
    model.generate = lambda **kwargs: generate(**kwargs, eos_token_id=list(range(3, 97, 8)))
    assert_batch_is_reduced(model, caplog, RECORDED)


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize(
    ("config", "fallback_reason"),
    [
        (make_lora_config(), None),
        (make_lora_config(use_dora=True), None),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
    ],
    ids=["lora", "dora", "prompt tuning", "prefix tuning"],
)
def test_adapters_sample_upstream_tokens(config, fallback_reason, caplog, device):
    model = peft.get_peft_model(make_tiny_model(), config).to(device)
    assert_batch_is_reduced(model, caplog, get_replay_policy(device), fallback_reason)


def test_adapter_with_arguments_for_each_sequence_takes_the_upstream_path(caplog):
    invocation = make_prompts()["input_ids"][0, -2:].tolist()
    model = peft.get_peft_model(make_tiny_model(), make_lora_config(alora_invocation_tokens=invocation))
    assert_upstream_path(model, caplog, "arguments for each sequence")


@pytest.mark.parametrize(
    ("build_model", "expected_path"),
    [
        (lambda: make_tiny_model(attention_dropout=0.1), DecodingPath.DYNAMIC),
        (lambda: peft.get_peft_model(make_tiny_model(), make_lora_config(lora_dropout=0.1)), DecodingPath.CAPTURED),
        (lambda: make_tiny_model("mixtral", num_local_experts=4, router_jitter_noise=0.01), DecodingPath.CAPTURED),
    ],
    ids=["attention", "lora", "router"],
)
def test_stochastic_model_shares_its_prefill_only_in_evaluation(build_model, expected_path, caplog, device):
    model, policy = build_model().to(device).train(), get_replay_policy(device)
    sample = generate_sample(model, policy)
    assert sample == generate_sample(model, policy)
    assert sample.batch_sizes[0] == 12 > sample.batch_sizes[-1]
    assert get_decoding_paths(model) == [expected_path]
    caplog.clear()
    assert_batch_is_reduced(model.eval(), caplog, policy)


def test_lora_dropout_samples_the_upstream_distribution(device):
    """Each token's frequency at each position is upstream's, and a test of this power tells dropout from none."""
    model = peft.get_peft_model(make_tiny_model(), make_lora_config(lora_dropout=0.5, lora_alpha=64)).to(device).train()
    options = {"inputs": make_prompts((4,), copy_count=4000), "max_new_tokens": 4, "top_k": 3}

    def count_tokens(policy, seed):
        tokens = torch.tensor(generate_sample(model, policy, seed=seed, **options).tokens)[:, 4:]
        return torch.nn.functional.one_hot(tokens, 97).sum(0)

    def compute_chi_square(first, second):  # for each degree of freedom
        is_frequent = first + second >= 10
        return ((first - second).square() / (first + second))[is_frequent].mean()

    expected = count_tokens(None, seed=0)
    assert compute_chi_square(count_tokens(get_replay_policy(device), seed=1), expected) < 1.35
    model.eval()
    assert compute_chi_square(count_tokens(None, seed=1), expected) > 5


def test_dropout_that_is_enabled_later_stops_the_shared_prefill(caplog):
    model = make_tiny_model("gpt2")
    assert_batch_is_reduced(model, caplog)
    model.transformer.drop.p = 0.1
    assert generate_sample(model, EAGER).batch_sizes[0] == 12


def test_noise_that_is_enabled_later_restarts_on_the_upstream_path(caplog):
    model = make_tiny_model("mixtral", num_local_experts=4)
    assert_batch_is_reduced(model, caplog)
    model.model.layers[0].mlp.jitter_noise = 0.01
    assert_upstream_path(model, caplog, "random numbers")


def test_dynamic_rope_takes_the_upstream_path(caplog):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    assert_upstream_path(make_tiny_model(rope_parameters=rope, max_position_embeddings=10), caplog, "RoPE")


def test_sequences_that_depend_on_each_other_take_the_upstream_path(caplog):
    model = make_tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden - 0.02 * hidden.mean(0))
    assert_upstream_path(model, caplog, "depend on the other sequences")


def test_state_outside_the_cache_takes_the_upstream_path(caplog):
    model = make_tiny_model()
    model.model.norm.register_forward_hook(lambda norm, _, hidden: setattr(norm, "last_hidden", hidden))
    assert_upstream_path(model, caplog, "outside its cache")


def test_cache_state_that_appears_in_long_sequences_restarts_on_the_upstream_path(caplog):
    def store_summary(_, args, kwargs):
        cache = next(value for value in kwargs.values() if isinstance(value, DynamicCache))
        if kwargs["position_ids"].max() > 11:
            cache.summary = kwargs["input_ids"] + 1

    model = make_tiny_model()
    model.model.register_forward_pre_hook(store_summary, with_kwargs=True)
    assert_upstream_path(model, caplog, "does not move")


def test_model_that_delegates_generation_is_left_unchanged():
    model, part = make_tiny_model(), make_tiny_model(seed=1)
    model.generate = part.generate
    assert_same_samples(model)
    assert model.generate == part.generate


def test_compiled_module_takes_the_upstream_path(caplog):
    model = make_tiny_model()
    model.model.norm.compile(backend="eager")
    assert_upstream_path(model, caplog, "compiled", max_new_tokens=2)


def test_parity_check_accepts_bfloat16(caplog, device):
    model = make_tiny_model().to(device, torch.bfloat16)
    assert generate_sample(model, get_replay_policy(device), max_new_tokens=1).batch_sizes == [3]
    assert get_fallback_messages(caplog) == []


def test_toy_model_on_a_cpu_takes_the_upstream_path(caplog):
    model = make_tiny_model()
    assert generate_sample(model, POLICY_BY_DEVICE["cpu"]) == generate_sample(model)
    assert get_fallback_messages(caplog) == []


@pytest.mark.parametrize("failing_call", [1, 3])
def test_error_leaves_the_model_unchanged(failing_call):
    model = make_tiny_model()
    assert_same_samples(model)
    attributes = [set(vars(module)) for module in model.modules()]
    calls = iter(range(1, failing_call))
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * (1 / bool(next(calls, 0))))
    with pytest.raises(ZeroDivisionError), fast_sampling(model, EAGER):
        model.generate(**make_prompts(), max_new_tokens=4)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.config._attn_implementation == "sdpa"
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_dynamic_decoder_uses_cudnn_only_at_the_upstream_batch_size(device):
    model = make_tiny_model("gemma2").to(device)
    calls = set()
    model.lm_head.register_forward_hook(lambda _, __, x: calls.add((len(x), torch.backends.cuda.cudnn_sdp_enabled())))
    generate_sample(model, replace(RECORDED, create_recorder=None), make_prompts(copy_count=16), max_new_tokens=40)
    assert {size for size, uses_cudnn in calls if uses_cudnn} == {48}
    assert {size for size, uses_cudnn in calls if not uses_cudnn} - {3, 5, 7}  # beyond the parity check
