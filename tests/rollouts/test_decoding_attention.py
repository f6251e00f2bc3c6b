"""Both attention kernels and the cache layout match float64 attention over each sequence's own history."""

import random

import numpy as np
import pytest
import torch

from trl_entropy.rollouts.fast_sampling.attention import SdpaAttention
from trl_entropy.rollouts.fast_sampling.kv_cache import NO_WINDOW, LayerBuffers, StaticKVCache


@pytest.fixture(params=["sdpa", "triton"])
def attend(request, device, monkeypatch):
    if request.param == "sdpa":
        return lambda q, k, v, buffers, ranges, scale: SdpaAttention(ranges, buffers.keys.dtype)(
            q, k, v, buffers, scale
        )
    triton = pytest.importorskip("triton")
    from trl_entropy.rollouts.fast_sampling import triton_attention

    if device.type == "cpu":  # Triton's interpreter runs the same source
        pytest.importorskip("triton", minversion="3.7", reason="an older interpreter fails on current NumPy")
        from triton.runtime.interpreter import InterpretedFunction

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        for module, names in (
            (triton_attention, ("_attend_to_split", "_merge_splits")),
            (triton.language, ("cdiv", "max", "sum", "zeros")),
        ):
            for name in names:
                monkeypatch.setattr(module, name, InterpretedFunction(getattr(module, name).fn))
    return triton_attention.attend_with_triton


def attend_in_float64(query, keys, values, window, scale):
    """Map a `(heads, head_dim)` query and `(key heads, tokens, head_dim)` history to `(heads, head_dim)`."""
    keys, values = (x[:, -window:].double().repeat_interleave(len(query) // len(x), 0) for x in (keys, values))
    weights = (torch.einsum("hd,htd->ht", query.double(), keys) * scale).softmax(-1)
    return torch.einsum("ht,htd->hd", weights, values)


@pytest.mark.parametrize(
    ("dtype", "window", "is_ragged", "group_size", "key_dim", "value_dim"),
    [
        (torch.float32, NO_WINDOW, True, 3, 24, 8),
        (torch.float32, 140, True, 1, 16, 16),
        (torch.float32, 4, False, 2, 8, 8),
        (torch.float16, NO_WINDOW, True, 6, 128, 128),
    ],
)
def test_attention_matches_float64(attend, device, dtype, window, is_ragged, group_size, key_dim, value_dim):
    torch.manual_seed(0)
    width, prompt_indices = 150, np.array([0, 1, 0, 2])
    prompt_lengths = np.array([150, 2, 138])[prompt_indices]
    keys, values = (torch.randn(2, 3 * width, dim).to(device, dtype) for dim in (key_dim, value_dim))
    ends = (prompt_indices + 1) * width
    histories = [
        [tensor[:, end - length : end] for tensor in (keys, values)]
        for end, length in zip(ends, prompt_lengths, strict=True)
    ]
    cache = StaticKVCache([LayerBuffers(keys, values, window)], ends, prompt_lengths, is_ragged)
    for generated_count in range(5):
        if generated_count in (0, 3):
            slots = np.array([0, 2, 3] if generated_count else [0, 1, 2, 3])
            cache.resize(slots, generated_count + 3, device)
            histories = [histories[slot] for slot in slots]
        is_unfinished = torch.tensor([generated_count != 2 or slot != 1 for slot in range(len(slots))], device=device)
        ranges = cache.layouts[window].compute_ranges(torch.tensor(generated_count, device=device), is_unfinished)
        shapes = ((2 * group_size, key_dim), (2, key_dim), (2, value_dim))
        query, key, value = (torch.randn(len(slots), heads, 1, dim).to(device, dtype) for heads, dim in shapes)
        actual = attend(query, key, value, cache.layers[0], ranges, 0.3)
        assert actual.isfinite().all()
        for slot, history in enumerate(histories):
            history[:] = (torch.cat([old, new[slot]], 1) for old, new in zip(history, (key, value), strict=True))
            if is_unfinished[slot]:
                expected = attend_in_float64(query[slot, :, 0], *history, window, 0.3)
                tolerance = 1e-5 if dtype == torch.float32 else 3e-3
                torch.testing.assert_close(actual[slot, 0].double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(5))
def test_ragged_cache_stores_each_prompt_once_without_padding(seed):
    rng = random.Random(seed)
    lengths = np.array([rng.randint(1, 50) for _ in range(4)])
    prompt_indices = np.repeat(np.arange(4), 3)
    layers = [LayerBuffers(torch.zeros(1, 200, 2), torch.zeros(1, 200, 2), window) for window in (NO_WINDOW, 8)]
    cache = StaticKVCache(layers, (prompt_indices + 1) * 50, lengths[prompt_indices], is_ragged=True)
    slots = np.array(sorted(rng.sample(range(12), 5)))
    cache.resize(slots, 16, torch.device("cpu"))
    assert layers[0].keys.size(1) == lengths[np.unique(prompt_indices[slots])].sum() + 5 * 16
    assert layers[1].keys.size(1) == 5 * 8
