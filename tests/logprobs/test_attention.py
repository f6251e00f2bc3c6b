"""Compares the packed attention kernels with float64 attention on each sequence."""

import gc
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trl_entropy.logprobs import TokenSequence
from trl_entropy.logprobs.cpu import attention as cpu_attention
from trl_entropy.logprobs.packing import cuda_kernels, kernels, operator
from trl_entropy.logprobs.packing.layout import pack_sequences

from ..support.flash_attention import compute_sequence_attention
from ..support.training import compute_max_relative_error

aten = torch.ops.aten


def sample_pack(seed, multiple=1):
    rng = random.Random(seed)

    def sample_tokens(*lengths):
        return np.full(rng.choice(lengths), rng.randrange(3))

    system = sample_tokens(0, 4, 150)
    prompts = [np.r_[system, sample_tokens(1, 5, 90, 300)] for _ in range(rng.randint(1, 3))]
    completions = [sample_tokens(1, 2, 20, 70, 290) for _ in range(rng.randint(1, 6))]
    sequences = [
        TokenSequence(rng.choice(prompts), completion, np.arange(len(completion))) for completion in completions
    ]
    return pack_sequences(sequences, multiple=multiple).segments, rng.choice([None, None, 3, 100])


def assert_matches_float64(make_kernel, segments, window, device, dtype, tolerance):
    torch.manual_seed(0)
    token_count = segments[-1].tokens.stop
    leaves = [torch.randn(token_count, heads, 16).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    query, key, value = (leaf.double() for leaf in leaves)
    indices = [(list(x.tokens), [*x.prefix, *x.tokens]) for x in segments if not x.is_padding]
    expected = torch.cat([compute_sequence_attention(query[q], key[k], value[k], 0.3, window) for q, k in indices])
    inputs = [leaf.transpose(0, 1)[None] for leaf in leaves]
    actual = make_kernel(segments, window, inputs[1])(*inputs, 0.3)[0, : len(expected)]
    d_output = torch.randn_like(expected)
    results = [dict(enumerate([x, *torch.autograd.grad((x * d_output).sum(), leaves)])) for x in (actual, expected)]
    assert compute_max_relative_error(*results) < tolerance


def make_sdpa_kernel(segments, window, key):
    return kernels.select_sdpa_kernel(segments, window, 0.0, key)


def make_operator(segments, window, key):
    return partial(operator.call_packed_attention, operator.register_segments(segments), window)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make_kernel", [make_sdpa_kernel, make_operator])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_selected_kernel_matches_float64(seed, make_kernel, dtype, tolerance, device):
    assert_matches_float64(make_kernel, *sample_pack(seed), device, dtype, tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_matmul_attention_with_recomputed_weights_matches_float64(seed, monkeypatch):
    monkeypatch.setattr(cpu_attention, "MAX_SAVED_KEYS", 0)
    assert_matches_float64(cpu_attention.MatmulAttention, *sample_pack(seed), "cpu", torch.float32, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_blockwise_attention_matches_float64(seed, device):
    def make_kernel(segments, window, key):
        return kernels.BlockwiseSDPAAttention(segments, window, 0.0, key)

    assert_matches_float64(make_kernel, *sample_pack(seed), device, torch.float32, 1e-5)


def run_cpu_forward(query, key, value, bias, with_logsumexp, dropout, is_causal, scale):
    results = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, is_causal, scale=scale)
    return results[0], results[1].contiguous()[..., None]


def run_cpu_backward(d_output, query, key, value, output, logsumexp, *args, scale):
    tensors = (d_output, query, key, value, output, logsumexp[..., 0])
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, *args[-2:], scale=scale)


def patch_cudnn_operators(monkeypatch, forward=run_cpu_forward, backward=run_cpu_backward):
    operators = {
        "_scaled_dot_product_cudnn_attention": forward,
        "_scaled_dot_product_cudnn_attention_backward": backward,
    }
    monkeypatch.setattr(cuda_kernels, "aten", SimpleNamespace(**operators))


def raise_unsupported(*args, **kwargs):
    raise RuntimeError("no execution plan")


def run_inaccurate_backward(*args, **kwargs):
    return [1.2 * gradient for gradient in run_cpu_backward(*args, **kwargs)]


@pytest.mark.parametrize(
    ("operators", "warning"),
    [
        ({}, None),
        ({"forward": raise_unsupported}, "no execution plan"),
        ({"backward": run_inaccurate_backward}, "relative error of 0.2"),
    ],
)
def test_kernel_parity_check_rejects_a_faulty_kernel(operators, warning, monkeypatch, caplog):
    patch_cudnn_operators(monkeypatch, **operators)
    check = operator._passes_parity_check.__wrapped__
    assert check(cuda_kernels.CuDNNAttention, torch.device("cpu"), torch.bfloat16, 4, (2, 16)) == (warning is None)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("seed", range(8))
def test_cudnn_attention_matches_float64(seed, device, monkeypatch):
    """On a CPU, PyTorch's fused CPU kernel replaces the two cuDNN calls, which have the same contract."""
    dtype, tolerance = (torch.float32, 1e-5) if device.type == "cpu" else (torch.bfloat16, 2e-2)
    if device.type == "cpu":
        patch_cudnn_operators(monkeypatch)
    elif torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("cuDNN attention is used from Hopper on")
    segments, _ = sample_pack(seed, multiple=(1, 128)[seed % 2])
    monkeypatch.setattr(operator, "_get_kernel", lambda *_: cuda_kernels.CuDNNAttention(segments, None, device))
    assert_matches_float64(make_operator, segments, None, device, dtype, tolerance)


@pytest.mark.parametrize(
    ("capability", "prompt_length", "completion_length", "window", "expected"),
    [
        (9, 150, 7000, None, True),
        (10, 150, 7000, 8192, True),
        (8, 150, 7000, None, False),
        (9, 150, 7000, 4096, False),
        (9, 150, 300, None, False),
        (9, 7000, 500, None, False),
    ],
)
def test_cudnn_is_selected_for_long_completions_on_hopper(
    capability, prompt_length, completion_length, window, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    completions = [np.full(completion_length, index) for index in range(4)]
    layout = pack_sequences([TokenSequence(np.arange(prompt_length), x, np.arange(len(x))) for x in completions])
    assert cuda_kernels.is_cudnn_faster(layout.segments, window, torch.empty(1, 2, 128)) == expected


def test_bucket_lengths_are_few_and_add_little_padding():
    buckets = {length: cuda_kernels.round_up_to_bucket(length) for length in range(1, 32_769)}
    assert len(set(buckets.values())) <= 40
    assert all(length <= bucket <= max(length + 255, 1.125 * length) for length, bucket in buckets.items())


@pytest.mark.parametrize("seed", range(6))
def test_varlen_metadata_describes_the_pack(seed):
    """The kernel itself needs a GPU. This reads its arguments as its documentation defines them."""
    segments, window = sample_pack(seed)
    metadata = cuda_kernels.VarlenMetadata.from_segments(segments, torch.device("cpu"))
    queries, keys = metadata.cu_seq_lens_q.tolist(), metadata.cu_seq_lens_k.tolist()
    for index, (tokens, prefix, _) in enumerate(segments):
        assert range(*queries[index : index + 2]) == tokens
        assert metadata.key_indices[slice(*keys[index : index + 2])].tolist() == [*prefix, *tokens]
    assert (metadata.max_length_q, metadata.max_length_k) == (np.diff(queries).max(), np.diff(keys).max())
    inputs = [torch.empty(queries[-1], heads, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2, 2)]
    kernel = cuda_kernels.VarlenFlashAttention(segments, window, torch.device("meta"))
    output, logsumexp = kernel.forward(*inputs, 0.3)
    assert output.shape == (queries[-1], 4, 16)
    assert [x.shape for x in kernel.backward(output, inputs, output, logsumexp, 0.3)] == [x.shape for x in inputs]


def test_registered_segments_are_released_with_the_autograd_graph():
    segments, _ = sample_pack(0)
    gc.collect()
    pack_count = len(operator._PACKS)
    inputs = [torch.randn(1, 2, segments[-1].tokens.stop, 8, requires_grad=True) for _ in range(3)]
    output = make_operator(segments, None, None)(*inputs, None)
    assert len(operator._PACKS) == pack_count + 1
    output.sum().backward()
    assert len(operator._PACKS) == pack_count
