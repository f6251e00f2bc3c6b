"""Trains one step of every causal language model that transformers ships, at a tiny size, and compares with float64.

python -m tests.sweep_families [--compiled] [MODEL_TYPE ...]

With `--compiled` it sets `compile_layers=True`, and by default checks the families of docs/compatibility.md.
"""

import copy
import logging
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import redirect_stdout, suppress

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .support import reference
from .support.compilation import count_compiled_calls
from .support.model_families import build_tiny_family_model
from .support.models import FAMILY_CONFIGS, make_tiny_model
from .support.training import (
    compute_max_relative_error,
    get_logprob_path,
    make_rollouts,
    make_trainer,
    train_and_record_gradients,
)

SKIPPED_FAMILIES = {
    "gemma3n": "skipped, as its vision tower needs timm; its text model is gemma3n_text",
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "skipped, as a drafter for another model"),
    **dict.fromkeys(["musicgen", "musicgen_melody"], "skipped, as a model of audio codes"),
}


def check_family(family, output_directory, compile_layers):
    if family in SKIPPED_FAMILIES:
        return SKIPPED_FAMILIES[family]
    rollouts = make_rollouts(groups=2, completion=(2, 14))
    try:
        model = (
            make_tiny_model(family) if compile_layers and family in FAMILY_CONFIGS else build_tiny_family_model(family)
        )
        float32_model = copy.deepcopy(model).train(family == "reformer")  # which rejects a backward in evaluation mode
        float32_gradients = reference.compute_objective(float32_model, rollouts, entropy_coef=0.1).gradients
    except Exception as exception:
        return f"FAILED to build, with {exception!r:.150}"
    expected = float32_gradients
    with suppress(Exception):  # some models reject float64, or overflow their masks in it
        float64_gradients = reference.compute_objective(
            reference.copy_to_float64(model), rollouts, entropy_coef=0.1
        ).gradients
        expected = (
            float64_gradients
            if all(value.isfinite().all() for value in float64_gradients.values())
            else float32_gradients
        )
    options = {"batch": 8, "entropy_coef": 0.1, "gradient_checkpointing": model.supports_gradient_checkpointing}
    try:
        trainer = make_trainer(
            copy.deepcopy(model), rollouts, output_directory, compile_layers=compile_layers, **options
        )
        with count_compiled_calls() as compiled_calls:
            relative_error = compute_max_relative_error(train_and_record_gradients(trainer)[0], expected)
    except Exception as exception:
        try:
            train_and_record_gradients(make_trainer(model, rollouts, output_directory, upstream=True, **options))
        except Exception:
            return "upstream TRL cannot train it either"
        return f"FAILED with {exception!r:.150}"
    # Some random models are so ill-conditioned that their float32 gradient misses 1e-4.
    if not relative_error < max(1e-4, 3 * compute_max_relative_error(float32_gradients, expected)):
        return f"FAILED by {relative_error:.1e}"
    path = get_logprob_path(trainer)
    layout = "packed" if path.supports_packing else "padded" if path.supports_padding else "one forward per sequence"
    return f"{layout}, {'tiled head' if path.logit_rule else 'full logits'}{', compiled' * bool(compiled_calls)}"


if __name__ == "__main__":
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    families = defaultdict(list)
    is_compiled = "--compiled" in sys.argv
    model_types = [argument for argument in sys.argv[1:] if argument != "--compiled"]
    for name in model_types or (FAMILY_CONFIGS if is_compiled else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as output, redirect_stdout(sys.stderr):
            families[check_family(name, output, is_compiled)].append(name)
    for result, names in sorted(families.items()):
        print(f"{result} ({len(names)}): {', '.join(names)}")
    sys.exit(any(result.startswith("FAILED") for result in families))
