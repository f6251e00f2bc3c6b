"""`EntropyGRPOTrainer`: the order of the work in a run. `trl_adapter/` connects it to TRL's private methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.trainer_utils import has_length
from trl import GRPOTrainer
from trl.trainer.utils import redact_secrets

from .checkpoint import discovery, files, snapshot
from .compat import presharded
from .config import EntropyGRPOConfig
from .data.generation import GenerationBatch
from .data.step import MicroBatchSource
from .logprobs import LogProbOptions
from .logprobs.packing.attention import restore_attention_implementation
from .methods.control import AdaptiveFloor
from .methods.dynamic_sampling import exchange_sequences, select_groups
from .monitoring.monitor import Monitor
from .monitoring.run_start import RunMetadata
from .rollouts.prompt_selection import draw_row_indices, read_local_examples, require_random_access
from .rollouts.prompts import require_prompt_columns
from .state import EntropyState
from .trl_adapter.batch_format import TEMPERATURE, RolloutBatch
from .trl_adapter.override_detection import LOSS_METHOD, may_create_prompts
from .trl_adapter.patches import intercept_prepare_inputs
from .trl_adapter.runtime_config import bind_trainer_arguments, resolve_config
from .trl_adapter.trainer_adapter import SAMPLING_REPLACED_MESSAGE, GRPOTrainerAdapter
from .update.batch_metadata import require_difficulty
from .update.context import StepContext
from .update.step import OptimizerStep, prepare_step
from .update.truncated_completions import measure_or_penalize_truncated


class EntropyGRPOTrainer(GRPOTrainerAdapter):
    """`GRPOTrainer` with exact entropy, entropy control and a faster update. It takes the same arguments."""

    @wraps(GRPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = bind_trainer_arguments(args, kwargs)
        config = EntropyGRPOConfig.from_args(arguments["args"])
        config.emit_warnings()
        if not (may_create_prompts(self) or arguments.get("environment_factory")):
            require_prompt_columns(arguments.get("train_dataset"), arguments.get("eval_dataset"))
        if config.dynamic_sampling and arguments.get("train_dataset") is not None:
            require_random_access(arguments["train_dataset"], "dynamic_sampling")
        super().__init__(**arguments)
        self._configured_coef = self.args.entropy_coef
        self._reset_run_state(config)
        options = self._get_logprob_options(self._sync_config())
        if self.place_model_on_device and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            self._logprob_computer.get_forward_path(self.model, options)  # other models run only once prepared

    def _reset_run_state(self, config: EntropyGRPOConfig, run_id: files.RunId | None = None) -> None:
        self._entropy_state = EntropyState(config, self._group, run_id)
        self._monitor = Monitor(self._group, self._text_tokenizer, redact_secrets)
        self._next_step_inputs: list[Any] = []  # the data loader batch of each micro-batch of the next step
        self._active_step: OptimizerStep | None = None
        self._snapshot_before_step = snapshot.Snapshot()  # for a checkpoint in the middle of a step
        self._detect_overrides()

    def _sync_config(self) -> EntropyGRPOConfig:
        """Resolve the current options, apply them to the controller and the replay buffer, and return them."""
        if self.args.entropy_coef != self._configured_coef:  # a hyperparameter search sets it on `args`
            self.entropy_coef = self._configured_coef = self.args.entropy_coef
        config = resolve_config(self)
        self._entropy_state.apply_config(config, self._monitor.start_entropy, self._adaptive_rule_entropy)
        return config

    # One optimizer step

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self._next_step_inputs, item_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        return self._next_step_inputs, item_count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Run forward and backward for one micro-batch. The first prepares the step, and the last finishes it."""
        if not (self._next_step_inputs or (self._active_step and not self._active_step.is_complete)):
            return super().training_step(model, inputs, num_items_in_batch)  # a call from outside `train`
        with intercept_prepare_inputs(self, partial(self._start_micro_batch, model)):
            loss = super().training_step(model, inputs, num_items_in_batch)  # calls `_compute_micro_batch_loss`
        step = self._active_step
        assert step
        if not step.has_computed_loss:
            step.context.config.reject_options_requiring(LOSS_METHOD)
        step.end_micro_batch()
        if step.is_complete:
            self._finish_step(step)
        return loss

    def _start_micro_batch(self, model: nn.Module, inputs: Any) -> RolloutBatch:
        """Return the next micro-batch of the step. `inputs` is the data loader batch that the trainer has for it."""
        if self._next_step_inputs:
            step_inputs = [inputs, *self._next_step_inputs[1 : self.current_gradient_accumulation_steps]]
            self._next_step_inputs, self._active_step = [], None
            self._active_step = self._prepare_step(model, step_inputs)
        assert self._active_step
        return self._active_step.start_micro_batch(inputs)

    def _prepare_step(self, model: nn.Module, step_inputs: list[Any]) -> OptimizerStep:
        """Fetch all micro-batches of the step from TRL, which samples as needed, and plan their forwards."""
        state = self._entropy_state
        self._detect_overrides()
        self._logprob_computer.synchronize_fallbacks()
        self._snapshot_before_step = self._create_snapshot()
        batches, sources = [], []
        for batch, source in self._fetch_micro_batches(step_inputs):
            if TEMPERATURE not in batch:  # a subclass has replaced the sampling
                if state.config.dynamic_sampling:
                    raise RuntimeError(SAMPLING_REPLACED_MESSAGE)
                sampled_at = self.state.global_step - (not source.is_first_use)
                batch = state.annotator.add_sampling_metadata(batch, sampled_at, self._sync_config(), training=True)
            if source.sampled_examples is not None:
                require_difficulty(batch, state.config)
            batches.append(batch)
            sources.append(source)
        context = self._create_step_context(model, self._sync_config())
        return prepare_step(batches, sources, context, state.replay, self._get_logged_metrics(training=True))

    def _compute_micro_batch_loss(self, model: nn.Module, batch: RolloutBatch) -> Tensor:
        """Return the contribution of `batch` to the loss of the step. TRL's `compute_loss` ends here."""
        step = self._active_step
        if not (step and step.is_in_micro_batch and self.model.training):
            return self._compute_standalone_loss(model, batch)
        if step.context.has_custom_loss:  # it may have changed options
            step.set_context(self._create_step_context(model, self._sync_config()))
        return step.compute_micro_batch_loss(batch, partial(self._compute_upstream_loss, model))

    def _finish_step(self, step: OptimizerStep) -> None:
        """Reduce the statistics of `step` over the ranks, and update the replay buffer, monitor and controller."""
        state = self._entropy_state
        result = step.finish_step()
        metrics = result.metrics | state.update_replay_buffer(result.replay_candidates)
        self._append_metrics(self._monitor.add_step(self.state.global_step + 1, result, metrics, step.context.config))
        state.update_controller(result, self._monitor.current_trend, self.state.global_step, self.state.max_steps)
        if result.policy_loss is not None:
            self._store_adaptive_rule()

    def _compute_standalone_loss(self, model: nn.Module, batch: RolloutBatch) -> Tensor:
        """Return the loss of an evaluation batch, or of a call from outside a step, as a step of its own."""
        if self._active_step is None:
            self._detect_overrides()
        context = self._create_step_context(model, config := self._sync_config())
        if context.training and self.is_in_train and self._active_step is None:
            config.reject_options_requiring("training_step")
        if TEMPERATURE not in batch:
            batch = self._entropy_state.annotator.add_sampling_metadata(batch, context.index, config, context.training)
        scale = 1 / self.current_gradient_accumulation_steps if context.training else 1.0
        step = prepare_step([batch], [MicroBatchSource()], replace(context, standalone_loss_scale=scale), None, {})
        loss = step.compute_micro_batch_loss(batch, partial(self._compute_upstream_loss, model))
        if not context.training:
            self._monitor.add_evaluation_rollouts(step.copy_results_to_host()[0])
        return loss

    def _create_step_context(self, model: nn.Module, config: EntropyGRPOConfig) -> StepContext:
        options = self._get_logprob_options(config)
        return StepContext(
            config=config,
            action=self._entropy_state.get_action(self.state.global_step, self.state.max_steps, self.model.training),
            index=self.state.global_step,
            training=self.model.training,
            group=self._group,
            logprob_function=partial(self._compute_rollout_logprobs, model),
            logprob_options=options,
            packs_sequences=self._logprob_computer.get_forward_path(model, options).supports_packing,
            hidden_size=getattr(self.model.config.get_text_config(), "hidden_size", 1024),
            has_aux_loss=self.aux_loss_enabled,
            backward_requires_forward=self.is_deepspeed_enabled,
            has_custom_loss=bool(self._overrides.loss_methods),
            uses_precomputed_logprobs=not self._overrides.logprob_methods,
        )

    def _get_logprob_options(self, config: EntropyGRPOConfig) -> LogProbOptions:
        """Inside a micro-batch, use the temperature at which it was sampled."""
        options = super()._get_logprob_options(config)
        if (step := self._active_step) and step.is_in_micro_batch:
            return replace(options, temperature=step.micro_batch.rollouts[0].sampler_temperature)
        return options

    def _store_adaptive_rule(self) -> None:
        """Copy the state of `use_adaptive_entropy` to the attributes in which TRL keeps and saves it."""
        if isinstance(controller := self._entropy_state.controller, AdaptiveFloor):
            self.entropy_coef, self._adaptive_rule_entropy = controller.coef, controller.last_entropy

    def _append_metrics(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._get_logged_metrics(self.model.training)[name].append(value)

    # Sampling and evaluation

    def _sample_generation_batch(self, examples: list[dict[str, Any]]) -> RolloutBatch:
        """Sample and reward completions for `examples`, and add the metadata that the entropy methods need."""
        state, training = self._entropy_state, self.model.training
        penalty = None
        if self.mask_truncated_completions and training:
            penalty = state.get_truncation_penalty(self.state.global_step, self.state.max_steps)
        if training and state.config.dynamic_sampling:
            batch, generation = self._sample_with_refill(examples, keep_truncated=penalty is not None)
        else:
            batch, generation = self._sample_upstream_batch(examples, keep_truncated=penalty is not None)
            if generation:
                self._append_metrics(self._monitor.add_generation(generation))
        config = self._sync_config()
        if generation and len(batch["advantages"]) == len(generation.rollouts):  # a mixin may drop sequences
            batch = state.annotator.add_group_metadata(batch, generation, config)
            if training and config.entropy_control and generation.masks_truncated:
                context = self._create_step_context(self.model, config)
                batch = measure_or_penalize_truncated(batch, generation, context, penalty)
        return state.annotator.add_sampling_metadata(batch, self.state.global_step, config, training)

    def _sample_with_refill(
        self, examples: list[dict[str, Any]], keep_truncated: bool
    ) -> tuple[RolloutBatch, GenerationBatch | None]:
        """Sample for `examples`, and for further prompts until their groups can replace the zero-variance ones."""
        config, group_size = self._entropy_state.config, self.num_generations
        require_random_access(self.train_dataset, "dynamic_sampling")
        group_count = len(examples) * self._group.size // group_size
        normalizes_by_function = config.multi_objective_aggregation == "normalize_then_sum"
        sequences, rewards, has_variance = [], [], []
        for round_index in range(1 + config.dynamic_sampling_max_retries):
            if round_index:
                keys = (config.seed, self._entropy_state.annotator.sequence_count, round_index)
                row_indices = draw_row_indices(self.train_dataset, group_count, *keys)
                examples = read_local_examples(self.train_dataset, row_indices, group_size, self._group)
            sampled, generation = self._sample_round(examples)
            self._append_metrics(self._monitor.add_generation(generation))
            sequences += sampled
            rewards.append(generation.rewards)
            has_variance.append(generation.find_groups_with_variance(normalizes_by_function))
            if not (unfilled_count := max(0, group_count - int(np.sum(has_variance)))):
                break
        metrics = {"rounds": len(rewards), "unfilled": unfilled_count / group_count}
        self._append_metrics({f"dynamic_sampling/{name}": value for name, value in metrics.items()})
        indices = (select_groups(has_variance)[:, None] * group_size + np.arange(group_size)).ravel()
        selected = exchange_sequences(sequences, indices, self._group)
        return self._build_batch_from_sequences(selected, np.concatenate(rewards)[indices], keep_truncated)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prefix = kwargs.get("metric_key_prefix", "eval")
        if self._active_step is None:
            self._detect_overrides()
        self._monitor.start_evaluation(prefix, len(dataloader.dataset) if has_length(dataloader.dataset) else None)
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        action = self._entropy_state.get_action(self.state.global_step, self.state.max_steps, training=False)
        values = self._monitor.end_evaluation(self.state.global_step, action, output.metrics.get(f"{prefix}_loss"))
        logged_metrics = self._get_logged_metrics(training=False)
        if "entropy_loss" in values:
            output.metrics[f"{prefix}_loss"] += values["entropy_loss"]
            logged_metrics.pop("entropy", None)  # TRL's per-batch means
        logged_metrics.update({name: [value] for name, value in values.items()})
        return output

    # Starting, saving and resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as `Trainer.train` does, which receives `args` and `kwargs`.

        Args:
            resume_from_checkpoint: A checkpoint directory, or `True` for the last checkpoint of the latest run.

        Returns:
            The `TrainOutput` of transformers.
        """
        if resume_from_checkpoint is True:
            resume_from_checkpoint = discovery.find_last_checkpoint(Path(self.args.output_dir))
        try:
            with presharded.shard_weights_on_load(self.model), restore_attention_implementation(self.model):
                output = super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, *args, **kwargs)
        except BaseException as error:
            self._monitor.end_training(self.state.global_step, error)
            raise
        finally:
            self._next_step_inputs, self._active_step = [], None
        self._monitor.end_training(self.state.global_step, None)
        return output

    @contextmanager
    def _start_run(self, checkpoint_directory: Path | None) -> Iterator[None]:
        """Reset or restore the run state. Inside the context, transformers prepares the model and the optimizer."""
        run_id = discovery.create_run_id(Path(self.args.output_dir))
        self._reset_run_state(self._sync_config(), run_id)
        saved = snapshot.Snapshot()
        if checkpoint_directory:
            saved = snapshot.load_snapshot(checkpoint_directory, dict(vars(self.state)), self._group)
        yield
        config = self._sync_config()  # TRL may just have restored the state of `use_adaptive_entropy`
        if checkpoint_directory:
            restored_by_trl = (
                config.use_adaptive_entropy and (checkpoint_directory / files.TRL_CONTROLLER_FILE).exists()
            )
            with files.report_corruption(checkpoint_directory / files.STATE_FILE):
                self._monitor.load_state_dict(saved.alarms)
                self._entropy_state.load_snapshot(saved, self._monitor.start_entropy, restored_by_trl)
            self._store_adaptive_rule()
            self._rollout_position = self._entropy_state.get_resume_position(saved) or (self._rollout_position[0], None)
        # FSDP2 fixes the gradient dtypes at the first forward, so that must not be the reference's, without adapters.
        self._logprob_computer.get_forward_path(self.model_wrapped, self._get_logprob_options(config))
        self._monitor.start_training(RunMetadata.from_trainer(self, config, run_id, checkpoint_directory, saved.run_id))

    def _create_snapshot(self) -> snapshot.Snapshot:
        self._sync_config()
        monitor_state = self._monitor.state_dict()
        return self._entropy_state.create_snapshot(self.state.global_step, monitor_state, *self._rollout_position)

    def _save_entropy_state(self, checkpoint_directory: Path) -> None:
        # A signal can request a checkpoint before the optimizer has applied the step, which is then trained again.
        is_mid_step = self._snapshot_before_step.global_step == self.state.global_step
        state = self._snapshot_before_step if is_mid_step else self._create_snapshot()
        snapshot.save_snapshot(state, checkpoint_directory, dict(vars(self.state)), self._group, self.args.should_save)
