"""A `rollout_func` may return tensors or arrays wherever it may return lists."""

import numpy as np
import pytest
import torch

from trl_entropy.monitoring import runlog

from ..support.models import PAD_TOKEN_ID, make_tiny_model
from ..support.training import compute_max_relative_error, make_rollouts, make_trainer, train_and_record_gradients

CONVERTERS = {
    "tensor": torch.tensor,
    "array": np.array,
    "tensor per sequence": lambda sequences: [torch.tensor(values) for values in sequences],
    "array per sequence": lambda sequences: [np.array(values) for values in sequences],
    "tensor per token": lambda sequences: [list(torch.tensor(values)) for values in sequences],
}


def make_masked_rollouts(pad_completions):
    """Return rollouts with an `env_mask` of width 8. Every third is truncated, and the others end in EOS."""
    rollouts = []
    for index, rollout in enumerate(make_rollouts(prompt=(4, 4), completion=(3, 8))):
        completion = rollout.completion
        if index % 3 == 0:
            completion = (completion[:-1] * 4)[: 8 if pad_completions else 6]
        padding = 8 - len(completion)
        env_mask = [1, 0, *[1] * (len(completion) - 2), *[int(not pad_completions)] * padding]
        rollouts.append(
            rollout._replace(completion=completion + [PAD_TOKEN_ID] * padding * pad_completions, env_mask=env_mask)
        )
    return rollouts


def train_with_converter(directory, rollouts, convert):
    """Return the gradients of one step, and the metrics of that step and of an evaluation in the run log."""
    options = {"mask_truncated_completions": True, "entropy_control": "target", "eval_strategy": "steps"}
    trainer = make_trainer(make_tiny_model(), rollouts, directory, per_device_eval_batch_size=16, **options)
    rollout_func = trainer.rollout_func

    def converted_rollout_func(prompts, trainer):
        output = rollout_func(prompts, trainer)
        output["logprobs"] = [[-1.0] * len(ids) for ids in output["completion_ids"]]
        return output | {key: convert(output[key]) for key in ("prompt_ids", "completion_ids", "logprobs", "env_mask")}

    trainer.rollout_func = converted_rollout_func
    (gradients,) = train_and_record_gradients(trainer)
    records = runlog.read(directory / runlog.FILE_NAME)
    return gradients, [record["metrics"] for record in records if "metrics" in record]


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("name", CONVERTERS)
def test_tensors_and_arrays_train_and_log_as_lists(name, tmp_path):
    rollouts = make_masked_rollouts(pad_completions="per" not in name)
    expected_gradients, expected_metrics = train_with_converter(tmp_path / "lists", rollouts, list)
    gradients, metrics = train_with_converter(tmp_path / "converted", rollouts, CONVERTERS[name])
    assert compute_max_relative_error(gradients, expected_gradients) == 0
    assert metrics == expected_metrics and len(metrics) == 2
    assert metrics[0]["completions/clipped_ratio"] == 6 / 16
