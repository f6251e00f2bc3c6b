"""`GRPOTrainerAdapter`: all overrides of private methods, and all access to the private state of the trainer."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length
from trl import GRPOConfig, GRPOTrainer
from trl.extras.profiling import profiling_context

from ..compat import copied_model, presharded
from ..compat.stream_resume import read_stream_position
from ..config import EntropyGRPOConfig
from ..data.generation import GenerationBatch
from ..data.rollout import Rollout
from ..data.step import MicroBatchSource
from ..distributed import DataParallelGroup
from ..logprobs import LogProbOptions, LogProbOutput, TokenSequence
from ..logprobs.compilation.policy import should_compile_layers
from ..logprobs.computer import LogProbComputer
from ..methods.selection import TopEntropy
from ..rollouts.fast_sampling import fast_sampling
from ..rollouts.prompts import require_prompt
from . import patches, sampler, sampling_rounds, stop_strings
from .batch_format import RolloutBatch, get_selection_mask, pad_token_values
from .generation_output import read_generation_batch
from .override_detection import LOGPROB_METHOD, Overrides
from .padded_logprobs import PaddedLogprobs, call_upstream_method, concatenate_sampler_candidates, unpad_input_ids
from .runtime_config import resolve_config

logger = logging.getLogger(__name__)

SAMPLING_REPLACED_MESSAGE = (
    "A subclass replaces `_generate_and_score_completions`, which `dynamic_sampling` needs. Have it call `super()`."
)


class GRPOTrainerAdapter(GRPOTrainer):
    """Maps the private hooks and state of `GRPOTrainer` to stable methods. `EntropyGRPOTrainer` builds on them."""

    _step: int
    _buffered_inputs: list[RolloutBatch] | None
    _last_world_entropy: float
    entropy_coef: float

    def __init__(self, model: str | nn.Module, args: GRPOConfig, **kwargs: Any) -> None:
        if isinstance(model, nn.Module):
            copied_model.remove_stale_forward_patches(model)
        with presharded.bypass_save_only_model_check(model, args):
            super().__init__(model=model, args=args, **kwargs)
        if "_entropy_bonus_enabled" not in vars(self):
            raise RuntimeError("The entropy bonus of this TRL version cannot be disabled. Install 'trl>=1.21,<1.22'.")
        self._group = DataParallelGroup(self.accelerator, self._tp_size)
        self._logprob_computer = LogProbComputer(self.accelerator, self._group.all_ranks_true)
        self._overrides = Overrides([], [], False, False)

    # Hooks that `EntropyGRPOTrainer` implements

    @abstractmethod
    def _sample_generation_batch(self, examples: list[dict[str, Any]]) -> RolloutBatch: ...

    @abstractmethod
    def _compute_micro_batch_loss(self, model: nn.Module, batch: RolloutBatch) -> Tensor: ...

    @abstractmethod
    def _start_run(self, checkpoint_directory: Path | None) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _save_entropy_state(self, checkpoint_directory: Path) -> None: ...

    # Private state

    @property
    def _text_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    @property
    def _adaptive_rule_entropy(self) -> float:
        """The last entropy that `use_adaptive_entropy` measured, which TRL saves in its checkpoints."""
        return self._last_world_entropy

    @_adaptive_rule_entropy.setter
    def _adaptive_rule_entropy(self, entropy: float) -> None:
        self._last_world_entropy = entropy

    @property
    def _rollout_position(self) -> tuple[int, list[RolloutBatch] | None]:
        """TRL's count of micro-batches, and the micro-batches of its current generation batch."""
        return self._step, self._buffered_inputs

    @_rollout_position.setter
    def _rollout_position(self, position: tuple[int, list[RolloutBatch] | None]) -> None:
        self._step, self._buffered_inputs = position

    def _get_logged_metrics(self, training: bool) -> dict[str, list[float]]:
        """Return the lists of values that the next `log` call averages."""
        return self._metrics["train" if training else "eval"]

    def _detect_overrides(self) -> None:
        """Update `_overrides`, and log which optimizations they disable whenever that changes."""
        previous, self._overrides = self._overrides, Overrides.from_trainer(self, GRPOTrainerAdapter)
        message = self._overrides.describe_disabled_optimizations()
        if message and message != previous.describe_disabled_optimizations() and self.accelerator.is_main_process:
            logger.warning(message)

    # Log-probs

    def _get_logprob_options(self, config: EntropyGRPOConfig) -> LogProbOptions:
        memory_gb = config.activation_memory_gb
        return LogProbOptions(
            pad_id=self._tokenizer.pad_token_id,
            temperature=config.temperature,
            float32_head=config.cast_lm_head_to_fp32,
            pad_to_multiple_of=config.pad_to_multiple_of,
            # NEFTune divides its noise by the square root of the sequence length, which would be the packed length.
            pack=config.pack_sequences and not config.neftune_noise_alpha,
            # A custom loss may run its own forwards, whose memory use is unknown.
            activation_memory_gb=0 if memory_gb is None and self._overrides.loss_methods else memory_gb,
            compile_layers=should_compile_layers(config, self.model, self.state.max_steps),
        )

    def _compute_rollout_logprobs(
        self, model: nn.Module, options: LogProbOptions, rollouts: list[Rollout], **outputs: bool
    ) -> LogProbOutput:
        """Compute the log-probs and entropy of the loss tokens of `rollouts`, with one call of the wrapped `model`.

        All `rollouts` must have the same temperature. `outputs` are the flags of `LogProbComputer.compute_logprobs`.
        Only TRL's method supports noncontiguous attention masks.
        """
        device = self._group.device
        if self._overrides.has_logprob_mixin or any(rollout.attention_mask is not None for rollout in rollouts):
            method = partial(super()._get_per_token_logps_and_entropies, model)
            return call_upstream_method(method, rollouts, options.pad_id, device, outputs.get("with_aux_loss", False))
        images = [rollout.per_sequence.get("images") for rollout in rollouts]
        with profiling_context(self, LOGPROB_METHOD):
            return self._logprob_computer.compute_logprobs(
                model,
                [TokenSequence(rollout.prompt, rollout.completion, rollout.loss_positions) for rollout in rollouts],
                replace(options, temperature=rollouts[0].sampler_temperature),
                support=concatenate_sampler_candidates(rollouts, device),
                image_inputs=(lambda part, ids: self._get_image_inputs(images[part], ids)) if any(images) else None,
                **{"train_entropy": False} | outputs,
            )

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: list[Any] | None = None,
        sampling_mask: Tensor | None = None,
    ) -> PaddedLogprobs:
        options = self._get_logprob_options(resolve_config(self))
        self._logprob_computer.get_forward_path(model, options)
        inputs = (input_ids, attention_mask, logits_to_keep)
        has_mixin = self._overrides.has_logprob_mixin
        if has_mixin or not (rollouts := unpad_input_ids(*inputs, images, sampling_mask, options.temperature)):
            flags = {"compute_entropy": compute_entropy, "compute_aux_loss": compute_aux_loss}
            extras = {"batch_size": batch_size, "images": images, "sampling_mask": sampling_mask}
            return super()._get_per_token_logps_and_entropies(model, *inputs, **flags, **extras)
        size = batch_size or len(rollouts)
        flags = {"with_entropy": compute_entropy, "train_entropy": compute_entropy, "with_aux_loss": compute_aux_loss}
        chunks = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        results = [self._compute_rollout_logprobs(model, options, chunk, **flags) for chunk in chunks]
        logps, entropy, aux_losses = zip(*results, strict=True)
        return (
            pad_token_values(rollouts, logits_to_keep, torch.cat(logps))[0],
            pad_token_values(rollouts, logits_to_keep, torch.cat(entropy))[0] if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    # Sampling

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> RolloutBatch:
        return self._sample_generation_batch(inputs)

    def _sample_upstream_batch(
        self, inputs: list[dict[str, Any]], keep_truncated: bool
    ) -> tuple[RolloutBatch, GenerationBatch | None]:
        """Sample and reward completions for the dataset rows `inputs` with TRL's method.

        Returns TRL's batch, and the rewards and tokens that it omits, or None if a mixin bypassed TRL's sampling.
        `keep_truncated` disables `mask_truncated_completions` for this batch.
        """
        if self.environment_factories is None and not self._overrides.has_sampling_mixin:
            require_prompt(inputs[0])
        examples = [dict(example) for example in inputs]  # TRL adds keys to `inputs`
        has_stop_strings = bool(sampler.get_stop_strings(self))
        with (
            patches.record_results(self, "_generate") as outputs,
            patches.record_results(self, "_calculate_rewards") as rewards,
            patches.disable_truncation_mask(self) if keep_truncated or has_stop_strings else nullcontext(),
        ):
            batch = super()._generate_and_score_completions(inputs)
        if not (outputs and rewards):
            return batch, None
        generation = read_generation_batch(self, examples, outputs[-1], rewards[-1], batch.get("images"))
        if has_stop_strings:
            stop_strings.correct_truncation_metrics(self, generation)
            if self.mask_truncated_completions and not keep_truncated:
                stop_strings.apply_truncation_mask(self, batch, generation.is_truncated)
        return batch, generation

    def _sample_round(
        self, inputs: list[dict[str, Any]]
    ) -> tuple[list[sampling_rounds.SampledSequence], GenerationBatch]:
        """Sample, reward and log completions for `inputs`, as candidates for `_build_batch_from_sequences`."""
        examples = copy.deepcopy(inputs)  # TRL and reward functions may mutate `inputs`
        with patches.record_results(self, "_generate") as outputs, sampling_rounds.skip_logprobs(self):
            batch, generation = self._sample_upstream_batch(inputs, keep_truncated=False)
        if generation is None:
            raise RuntimeError(SAMPLING_REPLACED_MESSAGE)
        return sampling_rounds.split_sequences(examples, outputs[-1], batch), generation

    def _build_batch_from_sequences(
        self, sequences: list[sampling_rounds.SampledSequence], rewards: np.ndarray, keep_truncated: bool
    ) -> tuple[RolloutBatch, GenerationBatch | None]:
        """Return the result of `_sample_upstream_batch` for this rank's `sequences` and the `rewards` of all ranks."""
        with sampling_rounds.substitute_sequences(self, sequences, rewards) as inputs:
            return self._sample_upstream_batch(inputs, keep_truncated)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        config = resolve_config(self)
        model = self.accelerator.unwrap_model(self.model_wrapped)
        compile_layers = should_compile_layers(config, self.model, self.state.max_steps)
        is_fast = config.fast_sampling and sampler.uses_generate(self)
        with (
            sampler.cache_or_undo_weight_casts(self),
            fast_sampling(model, compile_layers=compile_layers) if is_fast else nullcontext(),
            patches.pass_tokenizer_to_generate(self, model),
        ):
            completions, *others = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        return list(map(partial(stop_strings.trim_completion, self), prompt_ids, completions)), *others

    def _fetch_micro_batches(self, step_inputs: list[Any]) -> Iterator[tuple[RolloutBatch, MicroBatchSource]]:
        """Yield TRL's micro-batch for each data loader batch in `step_inputs`, sampling where TRL would."""
        for inputs in step_inputs:
            previous_buffer = self._buffered_inputs
            batch = self._prepare_inputs(inputs)
            inner_epoch = self._step // self.args.steps_per_generation
            is_first_use = inner_epoch % self.num_iterations == 0
            sampled_examples = None if self._buffered_inputs is previous_buffer else inputs
            yield batch, MicroBatchSource(inner_epoch, self.args.steps_per_generation, is_first_use, sampled_examples)
            self._step += 1
        self._step -= len(step_inputs)  # TRL's `training_step` counts them again
        # This affects only a subclass's copy of TRL's loss, because `_compute_upstream_loss` disables the bonus.
        self._entropy_bonus_enabled = bool(self.entropy_coef or self.use_adaptive_entropy)

    # Loss

    def _compute_loss(self, model: nn.Module, inputs: RolloutBatch) -> Tensor:
        return self._compute_micro_batch_loss(model, inputs)

    def _compute_upstream_loss(
        self, model: nn.Module, batch: RolloutBatch, logprobs: LogProbOutput
    ) -> tuple[Tensor, Tensor | None]:
        """Call TRL's loss without its entropy bonus, on the precomputed `logprobs` unless an override prevents that.

        Returns the loss, and the `top_entropy_quantile` mask if TRL computed one itself.
        """
        precomputed = patches.use_precomputed_logprobs(self, logprobs, get_selection_mask(batch, TopEntropy.name))
        with (
            patches.disable_entropy_bonus(self),
            patches.record_results(self, "get_high_entropy_mask") as masks,
            nullcontext() if self._overrides.logprob_methods else precomputed,
        ):
            loss = super()._compute_loss(model, batch)
        return loss, masks[-1] if masks else None

    # Starting, saving and resuming

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epochs: int, path: Any, trial: Any) -> Any:
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, path, trial)
        is_stream = not has_length(self.train_dataset) and steps_per_epoch == max_steps
        if path and is_stream and not self.args.ignore_data_skip:
            return read_stream_position(Path(path) / TRAINER_STATE_NAME, self.args.gradient_accumulation_steps)
        return position

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._group = DataParallelGroup(self.accelerator, self._tp_size)  # a hyperparameter search replaces it
        with self._start_run(Path(resume_from_checkpoint) if resume_from_checkpoint else None):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._save_entropy_state(Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}")
        super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if presharded.is_presharded(self.model):
            return presharded.save_optimizer(self, Path(output_dir))
        return super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, path: str | None) -> None:
        super()._load_optimizer_and_scheduler(path)
        if path and (Path(path) / presharded.OPTIMIZER_DIRECTORY).exists():
            presharded.load_optimizer(self, Path(path))

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the file that marks the checkpoint as complete is written next
