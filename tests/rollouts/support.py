"""Sampling with and without `fast_sampling`, from one seed."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers import GenerationConfig

from trl_entropy.rollouts.fast_sampling import fast_sampling, selection
from trl_entropy.rollouts.fast_sampling.capture import CudaGraphRecorder
from trl_entropy.rollouts.fast_sampling.decoder import DynamicDecoder
from trl_entropy.rollouts.fast_sampling.policy import DecodingPolicy

from ..support.models import PAD_TOKEN_ID, VOCAB_SIZE
from .recording import OperatorRecorder

EAGER = DecodingPolicy(min_growth=4)
# A GPU's cache layout and replay, with a resize every few tokens.
RECORDED = DecodingPolicy(
    max_kept_fraction=0.5, check_interval=4, min_growth=4, ragged_cache=True, create_recorder=OperatorRecorder
)
# One token in eight finishes a sequence. The padding token is not among them, so unfinished sequences draw it too.
END_IDS = list(range(2, VOCAB_SIZE, 8))


def get_replay_policy(device):
    return replace(RECORDED, create_recorder=CudaGraphRecorder) if device.type == "cuda" else RECORDED


def make_prompts(lengths=(7, 3, 5), copy_count=4, seed=0):
    """Return left-padded prompts, with the copies of each scattered over the batch."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, VOCAB_SIZE, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    order = torch.randperm(len(lengths) * copy_count, generator=generator) % len(lengths)
    return {"input_ids": ids.masked_fill(mask == 0, PAD_TOKEN_ID)[order], "attention_mask": mask[order]}


@contextmanager
def record_batch_sizes():
    """Yield the slot count of each forward pass of the latest decoder. A forward hook would disable the capture."""
    batch_sizes = []
    call, set_slots = DynamicDecoder.__call__, DynamicDecoder._set_slots
    slot_counts = []

    def set_slots_and_count(decoder, sequences, *args):
        slot_counts.append(len(sequences))
        set_slots(decoder, sequences, *args)

    def call_and_count(decoder, *args, **inputs):
        is_prefill = not decoder.call_count
        if is_prefill:
            batch_sizes.clear()
            slot_counts.clear()
        output = call(decoder, *args, **inputs)
        batch_sizes.append(slot_counts[0 if is_prefill else -1])
        return output

    with patch.multiple(DynamicDecoder, __call__=call_and_count, _set_slots=set_slots_and_count):
        yield batch_sizes


class Sample(NamedTuple):
    tokens: list
    next_random_number: float
    batch_sizes: list


def generate_sample(model, policy=None, inputs=None, seed=0, compile_layers=False, generate_kwargs=None, **options):
    """Sample under `policy`, or on upstream's path if it is None."""
    defaults = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": 24,
        "eos_token_id": END_IDS,
        "pad_token_id": PAD_TOKEN_ID,
    }
    config = GenerationConfig(**defaults | options, disable_compile=True)
    inputs = {name: value.to(model.device) for name, value in (inputs or make_prompts()).items()}
    torch.manual_seed(seed)
    with fast_sampling(model, policy, compile_layers) if policy else nullcontext(), record_batch_sizes() as batch_sizes:
        tokens = model.generate(**inputs, generation_config=config, **generate_kwargs or {})
    return Sample(tokens.tolist(), torch.rand((), device=model.device).item(), batch_sizes)


def assert_same_samples(model, policy=EAGER, **options):
    """Assert upstream's tokens and random stream, and return our batch sizes."""
    actual = generate_sample(model, policy, **options)
    expected = generate_sample(model, **options)
    assert actual.tokens == expected.tokens
    assert actual.next_random_number == expected.next_random_number
    return actual.batch_sizes


def get_decoding_paths(model):
    """Return the path of each structure of `model` that has sampled."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return [plan.path for plan in selection._records[model].plans.values()]


def get_fallback_messages(caplog):
    return [record.getMessage() for record in caplog.records if ".fast_sampling" in record.name]
