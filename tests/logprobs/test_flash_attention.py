"""A model that was loaded with FlashAttention is packed on that kernel."""

import pytest
import torch

from ..support import flash_attention, reference
from ..support.models import make_tiny_model
from ..support.training import (
    compute_max_relative_error,
    get_logprob_path,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)


@pytest.mark.parametrize("budget", [0, None])
@pytest.mark.parametrize("family", ["qwen2", "mistral", "gemma3_text"])
def test_packing_calls_the_kernel_that_the_model_was_loaded_with(family, budget, tmp_path):
    model, rollouts, query_counts = make_tiny_model(family), make_rollouts(), []
    expected = reference.compute_objective(reference.copy_to_float64(model), rollouts)

    def kernel(q, k, v, softmax_scale, causal, window_size=(-1, 0), max_seqlen_q=None, max_seqlen_k=None, **cu_seqlens):
        query_counts.append(len(q))
        max_lengths = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        return flash_attention.compute_varlen_attention(
            q, k, v, **cu_seqlens, **max_lengths, softmax_scale=softmax_scale, causal=causal, window_size=window_size
        )

    model.config._attn_implementation_internal = flash_attention.IMPLEMENTATION
    with flash_attention.install_substitute(kernel):
        trainer = make_trainer(model, rollouts, tmp_path, activation_memory_gb=budget)
        query_counts.clear()
        assert compute_max_relative_error(train_and_record_gradients(trainer)[0], expected.gradients) < 1e-4
    assert get_logprob_path(trainer).supports_packing
    assert len(query_counts) == (4 if budget == 0 else 2)
    assert query_counts[0] < sum(len(rollout.prompt) + len(rollout.completion) for rollout in rollouts) - 50
    assert model.config._attn_implementation == flash_attention.IMPLEMENTATION


def test_parity_check_accepts_a_kernel_that_rejects_float32(tmp_path):
    def kernel(q, k, v, softmax_scale, causal, max_seqlen_q=None, max_seqlen_k=None, **cu_seqlens):
        assert q.dtype == torch.bfloat16
        max_lengths = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        return flash_attention.compute_varlen_attention(
            q, k, v, **cu_seqlens, **max_lengths, softmax_scale=softmax_scale, causal=causal
        )

    model = make_tiny_model()
    model.config._attn_implementation_internal = flash_attention.IMPLEMENTATION
    with flash_attention.install_substitute(kernel):
        assert all(get_logprob_path(make_trainer(model, make_rollouts(), tmp_path, bf16=True)))
