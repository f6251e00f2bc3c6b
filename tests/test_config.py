"""Invalid options are rejected by name, before a model loads."""

import dataclasses
import math
import warnings

import pytest
from datasets import Dataset
from trl import TrlParser

from trl_entropy import EntropyGRPOConfig, EntropyGRPOTrainer

from .support.models import make_tiny_model, make_tokenizer
from .support.training import get_logged_values, make_config, make_rollouts, make_trainer

TARGET = {"entropy_control": "target"}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"entropy_coef": math.nan}, "entropy_coef"),
        ({"entropy_coef": math.inf}, "entropy_coef"),
        ({"entropy_coef": "1e-3"}, "entropy_coef"),
        ({"entropy_coef_min": 0.5, "entropy_coef_max": 0.1}, "entropy_coef_min"),
        ({"top_entropy_quantile": 1.5}, "top_entropy_quantile"),
        ({"activation_memory_gb": -1}, "activation_memory_gb"),
        ({"entropy_target": math.nan, "use_adaptive_entropy": True}, "entropy_target"),
        ({"temperature": 0}, "temperature"),
        ({"clip_cov_ratio": -0.1}, "clip_cov_ratio"),
        ({"kl_cov_ratio": 2, "num_iterations": 2}, "kl_cov_ratio"),
        ({"kl_cov_ratio": 0.1}, "num_iterations"),
        ({"kl_cov_ratio": 0.1, "num_iterations": 2, "steps_per_generation": 1, "accumulation": 2}, "num_iterations"),
        ({"clip_cov_ratio": 0.1, "clip_cov_lb": 6}, "clip_cov_ub"),
        ({"clip_cov_ratio": 0.1, "importance_sampling_level": "sequence"}, "importance_sampling_level"),
        ({"entropy_control": "pid"}, "'target'"),
        ({"entropy_schedule": "step"}, "'cosine'"),
        ({"replay_buffer_class": "Buffer"}, "SSRReplayBuffer"),
        ({"replay_buffer_class": "SSRReplayBuffer", "sync_ref_model": True}, "sync_ref_model"),
        (TARGET | {"use_adaptive_entropy": True}, "use_adaptive_entropy"),
        (TARGET | {"entropy_target": 1, "entropy_target_ratio": 0.5}, "entropy_target_ratio"),
        (TARGET | {"entropy_target_ratio": 1.5}, "entropy_target_ratio"),
        (TARGET | {"entropy_target": 0}, "entropy_target"),
        (TARGET | {"entropy_coef": 0.1}, "entropy_coef"),
        (TARGET | {"entropy_coef_final": 0.1}, "entropy_target_final"),
    ],
)
def test_invalid_options_are_rejected(options, expected_message, tmp_path):
    with pytest.raises(ValueError, match=expected_message):
        make_config(tmp_path, **options)


def test_plain_config_is_validated_before_the_model_loads(tmp_path):
    with pytest.raises(ValueError, match="top_entropy_quantile"):
        EntropyGRPOTrainer(
            str(tmp_path / "no-model"), len, make_config(tmp_path, upstream=True, top_entropy_quantile=2)
        )


@pytest.mark.parametrize("name", ["entropy_target", "entropy_target_final"])
def test_target_above_the_maximum_entropy_is_rejected(name, tmp_path):
    with pytest.raises(ValueError, match=rf"`{name}` is 4\.6.*at most 4\.57"):
        make_trainer(make_tiny_model(), make_rollouts(), tmp_path, **TARGET, **{name: 4.6})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("entropy_target", 0.2),
        ("entropy_target_ratio", 0.5),
        ("entropy_target_final", 0.5),
        ("entropy_coef_delta", 0.1),
        ("entropy_schedule", "cosine"),
        ("clip_cov_ub", 4),
        ("kl_cov_coef", 0.5),
        ("ssr_alpha", 2),
    ],
)
def test_ineffective_option_emits_a_warning(name, value, tmp_path):
    with pytest.warns(UserWarning, match=f"`{name}` has no effect without"):
        make_config(tmp_path, **{name: value})


def test_plain_config_trains_and_is_not_modified(tmp_path):
    args = make_config(tmp_path, upstream=True, use_adaptive_entropy=True, max_completion_length=4)
    before = dataclasses.asdict(args)
    dataset = Dataset.from_dict({"prompt": ["w5"] * 4})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        trainer = EntropyGRPOTrainer(
            make_tiny_model(), lambda prompts, **_: [0.0] * 16, args, dataset, None, make_tokenizer()
        )
    assert trainer.args is args and dataclasses.asdict(args) == before
    trainer.train()
    assert get_logged_values(trainer, "entropy/target") == [0.2]


def test_options_set_on_an_existing_config_are_validated_and_applied(tmp_path):
    dataset = Dataset.from_dict({"prompt": ["w5"] * 4})

    def make_trainer_with(**changes):
        args = make_config(tmp_path, max_completion_length=4)
        vars(args).update(changes)
        return EntropyGRPOTrainer(
            make_tiny_model(), lambda prompts, **_: [0.0] * 16, args, dataset, None, make_tokenizer()
        )

    (trainer := make_trainer_with(use_adaptive_entropy=True)).train()
    assert get_logged_values(trainer, "entropy/target") == [0.2]
    with pytest.raises(ValueError, match=r"`entropy_control` is 'traget'"):
        make_trainer_with(entropy_control="traget")
    with pytest.warns(UserWarning, match="`ssr_alpha` has no effect") as caught:
        make_trainer_with(ssr_alpha=2).train()
    assert sum("ssr_alpha" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("source", ["train", "eval", "named eval", "stream"])
def test_missing_prompt_error_lists_the_dataset_columns(source, tmp_path):
    valid, invalid = (
        Dataset.from_dict({"prompt": ["w5"] * 4}),
        Dataset.from_dict({"question": ["w5"] * 4, "answer": [1] * 4}),
    )
    datasets = {"train": (invalid, None), "eval": (valid, invalid), "named eval": (valid, {"hard": invalid})}
    # Only a stream is validated after the model has loaded.
    model = make_tiny_model() if source == "stream" else str(tmp_path / "no-model")
    train_dataset, eval_dataset = datasets.get(source, (invalid.to_iterable_dataset(), None))
    with pytest.raises(ValueError, match=r"no `prompt` column.*`question`, `answer`.*rename_column"):
        EntropyGRPOTrainer(model, len, make_config(tmp_path), train_dataset, eval_dataset, make_tokenizer()).train()


def parse_compile_layers(text, source, directory):
    (directory / "config.yaml").write_text(f"compile_layers: {text}")
    flags = ["--compile_layers", text] if source == "flag" else ["--config", str(directory / "config.yaml")]
    (config,) = TrlParser(EntropyGRPOConfig).parse_args_and_config([*flags, "--use_cpu", "--bf16", "false"])
    return config.compile_layers


@pytest.mark.parametrize("source", ["flag", "yaml"])
def test_compile_layers_parses_only_auto_true_and_false(source, tmp_path):
    actual = [parse_compile_layers(text, source, tmp_path) for text in ("auto", "true", "false", "True", "False")]
    assert actual == ["auto", True, False, True, False]
    with pytest.raises(SystemExit if source == "flag" else ValueError):
        parse_compile_layers("always", source, tmp_path)
