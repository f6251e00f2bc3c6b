"""A substitute for the `flash_attn` package, around which transformers' own code runs unchanged.

On a GPU it is PyTorch's build of FlashAttention 2. On a CPU it is plain attention, as that package documents it.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import modeling_flash_attention_utils as flash_utils

IMPLEMENTATION = "flash_attention_2"


def compute_sequence_attention(query, key, value, scale, window):
    """Compute causal attention for the last tokens of one sequence, on `(tokens, heads, head_dim)` tensors."""
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    is_masked = ((distance < 0) | (distance >= (window or len(key)))).to(query.device)
    weights = (scale * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(is_masked, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def compute_varlen_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size=(-1, 0)
):
    assert causal
    if q.is_cuda:
        lengths = (cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
        gqa = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}  # implied in torch 2.11
        return varlen_attn(q, k, v, *lengths, scale=softmax_scale, window_size=(window_size[0], 0), **gqa)
    ranges = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat(
        [
            compute_sequence_attention(q[a:b], k[c:d], v[c:d], softmax_scale, window_size[0] + 1)
            for (a, b), (c, d) in ranges
        ]
    )


def compute_batched_attention(q, k, v, **kwargs):
    lengths = [torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.size(1) for x in (q, k)]
    flattened = (x.flatten(0, 1) for x in (q, k, v))
    return compute_varlen_attention(*flattened, *lengths, q.size(1), k.size(1), **kwargs).unflatten(0, q.shape[:2])


@contextmanager
def install_substitute(varlen_function=compute_varlen_attention):
    """Install the substitute, so that a model runs with `config._attn_implementation_internal = IMPLEMENTATION`."""
    functions = (compute_batched_attention, varlen_function, None, flash_utils._pad_input, flash_utils._unpad_input)
    with (
        patch.object(flash_utils, "_lazy_imports", lambda *_, **__: functions),
        patch.object(flash_utils, "_loaded_implementation", None),
    ):
        yield
