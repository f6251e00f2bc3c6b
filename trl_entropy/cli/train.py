"""Runs `trl-entropy train`. Input is validated before the model weights are loaded."""

import shlex
from pathlib import Path

from transformers import PrinterCallback, ProgressCallback
from trl import get_peft_config, get_quantization_config

from ..checkpoint.discovery import find_last_checkpoint, is_complete_checkpoint
from ..compat.gloo_exit import register_gloo_exit_delay
from .arguments import Arguments
from .columns import AnyDataset, decode_json_columns
from .errors import UserError, reraise_as_user_error
from .progress import EntropyProgress
from .prompt_validator import PromptValidator
from .prompts import load_prompt_datasets
from .reward_functions import RewardFunc, load_rewards, prepare_reward_columns


def run_training(args: Arguments) -> None:
    """Load the datasets, reward functions and model that `args` specifies, train in this process and save the model."""
    training, model = args.training, args.model
    register_gloo_exit_delay()
    checkpoint = _resolve_checkpoint(args)
    reward_funcs = load_rewards(args)
    training.model_init_kwargs = {
        "dtype": model.dtype,
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "trust_remote_code": training.trust_remote_code,
    } | (training.model_init_kwargs or {})
    with training.main_process_first(desc="loading the data"):
        train_dataset, eval_dataset = prepare_datasets(args, reward_funcs)
    with reraise_as_user_error(OSError, prefix="Cannot create `output_dir`. Choose another directory:"):
        Path(training.output_dir).mkdir(parents=True, exist_ok=True)

    from ..trainer import EntropyGRPOTrainer

    # The constructor rejects options that the model does not support, and reports missing packages.
    with reraise_as_user_error(ValueError, OSError, ImportError, NotImplementedError, prefix="Cannot start training:"):
        trainer = EntropyGRPOTrainer(
            model=model.model_name_or_path,
            reward_funcs=reward_funcs,
            args=training,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=[EntropyProgress()],
            peft_config=get_peft_config(model),
            quantization_config=get_quantization_config(model),
        )
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    if training.push_to_hub:
        source = args.script.dataset_name
        trainer.push_to_hub(dataset_name=None if source and Path(source).expanduser().exists() else source)
    if trainer.is_world_process_zero():
        print(f"Saved the model in {training.output_dir}. To see the run:")
        print(f"  trl-entropy report {shlex.quote(training.output_dir)}")
    trainer.accelerator.end_training()


def prepare_datasets(args: Arguments, reward_funcs: list[RewardFunc]) -> tuple[AnyDataset, AnyDataset | None]:
    """Return the training and evaluation datasets, validated against `reward_funcs` and the model."""
    train_dataset, eval_dataset = load_prompt_datasets(args)
    train_dataset = prepare_reward_columns(train_dataset, reward_funcs)
    validator = PromptValidator(args)
    train_dataset = decode_json_columns(validator.validate_prompts(train_dataset, args.script.dataset_train_split))
    if eval_dataset is not None:
        eval_dataset = prepare_reward_columns(eval_dataset, reward_funcs)
        eval_dataset = decode_json_columns(validator.validate_prompts(eval_dataset, args.script.dataset_test_split))
    return train_dataset, eval_dataset


def _resolve_checkpoint(args: Arguments) -> str | None:
    """Return the checkpoint directory that `resume_from_checkpoint` selects, or `None` to start a new run."""
    value = str(args.training.resume_from_checkpoint)
    if value.lower() in ("none", "false"):
        return None
    if value.lower() == "true":
        with reraise_as_user_error(ValueError):
            return str(find_last_checkpoint(Path(args.training.output_dir)))
    if not is_complete_checkpoint(Path(value)):
        raise UserError(f"{value} is not a checkpoint. Set `resume_from_checkpoint` to a checkpoint-N path or true.")
    return value
