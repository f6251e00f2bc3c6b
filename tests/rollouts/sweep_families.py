"""Replays a recorded decoding step of every causal language model in transformers, and compares it with upstream.

python -m tests.rollouts.sweep_families [MODEL_TYPE ...]
"""

import logging
import sys
import warnings
from collections import defaultdict
from unittest.mock import patch

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trl_entropy.rollouts.fast_sampling import selection

from ..support.model_families import build_tiny_family_model
from ..sweep_families import SKIPPED_FAMILIES
from .support import END_IDS, RECORDED, generate_sample, make_prompts


def sample_with_logprobs(model, policy):
    """Return the tokens, the next random number, and the distributions that unfinished sequences drew from."""
    with patch("torch.multinomial", wraps=torch.multinomial) as draw:
        tokens, number, _ = generate_sample(model, policy, make_prompts((13, 3, 8), copy_count=3), max_new_tokens=16)
    is_end = torch.isin(torch.tensor(tokens)[:, 13:], torch.tensor(END_IDS)).long()
    probs = torch.stack([call.args[0] for call in draw.call_args_list[-is_end.shape[1] :]], dim=1)
    return tokens, number, probs[is_end.cumsum(1) == is_end].log()


def classify_family(family):
    try:
        model = build_tiny_family_model(family).eval()
        generate_sample(model, max_new_tokens=1)  # BigBird rebuilds its attention in its first call
        expected = sample_with_logprobs(model, None)
    except Exception:
        return "The tiny model cannot be built, or upstream's `generate` fails on it."
    try:
        actual = sample_with_logprobs(model, RECORDED)
    except Exception as error:
        return f"FAILED with {error!r:.150}"
    if actual[:2] != expected[:2] or not torch.allclose(actual[2], expected[2], rtol=1e-5, atol=1e-4):
        return "FAILED with other tokens or probabilities"
    return min(selection._records[model].logged_messages, default="Replayed.")[:220]


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    families = defaultdict(list)
    for name in sys.argv[1:] or [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in SKIPPED_FAMILIES]:
        families[classify_family(name)].append(name)
    for outcome, names in sorted(families.items()):
        print(f"{len(names)}: {outcome}\n    {', '.join(names)}\n")
    sys.exit(any(outcome.startswith("FAILED") for outcome in families))
