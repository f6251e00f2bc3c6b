"""`EntropyState`: the controller, the replay buffer and the reward statistics, which persist across steps."""

import logging
import math
from dataclasses import replace
from typing import Any

from .checkpoint.files import RunId
from .checkpoint.snapshot import Snapshot
from .config import EntropyGRPOConfig
from .data.rollout import REFERENCE_LOGPS, SAMPLER_LOGPS, Rollout
from .data.step import StepResult
from .distributed import DataParallelGroup
from .entropy_trend import EntropyTrend
from .methods.control import Action, AdaptiveFloor, Controller, TruncationPenalty, get_controller_class
from .methods.replay import SSRReplayBuffer
from .methods.weighting import RewardScale
from .trl_adapter.batch_format import RolloutBatch
from .update.batch_metadata import BatchAnnotator
from .update.replay_sampling import get_compatibility_key

logger = logging.getLogger(__name__)


def _compute_progress(global_step: int, max_steps: int) -> float:
    """Return 0 for the first step and 1 for the last."""
    return min(1.0, max(0, global_step) / max(1, max_steps - 1))


class EntropyState:
    """The state is identical on every rank, because only all-reduced or all-gathered values change it."""

    def __init__(self, config: EntropyGRPOConfig, group: DataParallelGroup, run_id: RunId | None) -> None:
        self.config = config
        self.group = group
        self.run_id = run_id  # distinguishes this call of `train` from others in the same output directory
        self.controller: Controller = get_controller_class(config)(config)
        self.replay: SSRReplayBuffer[Rollout] | None = None
        self.annotator = BatchAnnotator(group)
        self.last_action: Action | None = None

    def apply_config(self, config: EntropyGRPOConfig, start_entropy: float | None, last_entropy: float) -> None:
        """Adopt `config`, which may replace the controller, or enable, resize or disable the replay buffer.

        Args:
            config: The current options.
            start_entropy: The starting entropy of the run, for a new controller.
            last_entropy: The trainer's last measurement, for `use_adaptive_entropy`.
        """
        config.emit_warnings(self.config)
        if type(self.controller) is not (expected_class := get_controller_class(config)):
            self.controller = expected_class(config)
            self.controller.start_afresh(start_entropy)
            self.last_action = None
        self.config = self.controller.args = config
        if isinstance(self.controller, AdaptiveFloor):
            self.controller.coef, self.controller.last_entropy = config.entropy_coef, last_entropy
        if config.replay_buffer_class:
            sequences_per_generation = config.generation_batch_size / self.group.tensor_parallel_size
            capacity = math.ceil(config.ssr_capacity_scalar * sequences_per_generation)
            rollouts = self.replay.stored_rollouts[-capacity:] if self.replay else ()
            self.replay = SSRReplayBuffer(capacity, config.ssr_alpha, config.seed, rollouts)
        else:
            self.replay = None

    def _log_warning(self, message: str) -> None:
        if self.group.accelerator.is_main_process:
            logger.warning(message)

    def get_action(self, global_step: int, max_steps: int, training: bool) -> Action:
        """Return the action of the next step or, for an evaluation, that of the last step."""
        if not training and self.config.entropy_control and self.last_action:
            return self.last_action
        return self.controller.action(_compute_progress(global_step - (not training), max_steps))

    def get_truncation_penalty(self, global_step: int, max_steps: int) -> TruncationPenalty | None:
        return self.controller.get_truncation_penalty(_compute_progress(global_step, max_steps))

    def update_controller(self, result: StepResult, trend: EntropyTrend, global_step: int, max_steps: int) -> None:
        """Pass the reading of `result` to the controller if it is finite. `trend` already includes that step."""
        self.last_action = result.action
        reading = result.reading
        if reading and result.policy_loss is not None and math.isfinite(reading.entropy + result.policy_loss):
            self.controller.observe(reading.with_trend(trend), _compute_progress(global_step, max_steps))

    def update_replay_buffer(self, candidates: list[Rollout]) -> dict[str, float]:
        """Add the `candidates` of all ranks to the replay buffer, if there is one, and return its metrics."""
        if self.replay is None:
            return {}
        if gathered := [rollout for rollouts in self.group.gather(candidates) for rollout in rollouts]:
            newest_key = get_compatibility_key(max(gathered, key=lambda rollout: rollout.row_id))
            if self.replay.stored_rollouts and get_compatibility_key(self.replay.stored_rollouts[0]) != newest_key:
                self._log_warning("`beta`, the sampler or its temperature has changed, so replay starts empty.")
                self.replay = replace(self.replay, stored_rollouts=())
            self.replay = self.replay.with_rollouts(r for r in gathered if get_compatibility_key(r) == newest_key)
        return {"replay/size": len(self.replay.stored_rollouts)}

    def _get_batch_sizes(self) -> list[int]:
        """Return the sizes that must match for a stored rollout position to be valid."""
        config = self.config
        sizes = (config.per_device_train_batch_size, config.gradient_accumulation_steps, config.steps_per_generation)
        return [self.group.size, *sizes, config.num_iterations]

    def _is_between_generations(self, micro_step: int) -> bool:
        return micro_step % (self.config.steps_per_generation * self.config.num_iterations) == 0

    def create_snapshot(
        self, global_step: int, monitor_state: dict[str, Any], micro_step: int, batches: list[RolloutBatch] | None
    ) -> Snapshot:
        """Capture the state, with TRL's `micro_step` and buffered `batches`. No rollout is copied, so it is cheap."""
        saves_rollouts = not self.config.save_only_model
        return Snapshot(
            global_step=global_step,
            run_id=self.run_id,
            controller={self.controller.name: self.controller.state_dict()},
            reward_scales=self.annotator.reward_scales,
            partial_rewards=self.annotator.partial_rewards,
            alarms=monitor_state,
            rows_sampled=self.annotator.sequence_count,
            micro_step=micro_step,
            batching=self._get_batch_sizes(),
            replay_rows=self.replay.stored_rollouts if self.replay and saves_rollouts else None,
            rollouts=tuple(batches or ()) if saves_rollouts and not self._is_between_generations(micro_step) else (),
        )

    def get_resume_position(self, snapshot: Snapshot) -> tuple[int, list[RolloutBatch]] | None:
        """Return TRL's micro-step and buffered micro-batches from `snapshot`, or None if TRL must sample again."""
        if snapshot.batching is None or self.config.ignore_data_skip:
            return None
        if snapshot.batching == self._get_batch_sizes():
            if self._is_between_generations(snapshot.micro_step):
                return snapshot.micro_step, []
            is_required = {REFERENCE_LOGPS: self.config.beta, SAMPLER_LOGPS: self.config.use_vllm}
            has_keys = all(key in batch for batch in snapshot.rollouts for key in is_required if is_required[key])
            if self.group.all_ranks_true(has_keys and bool(snapshot.rollouts)):
                return snapshot.micro_step, list(snapshot.rollouts)
        self._log_warning(
            "The checkpoint holds no rollouts in progress for these ranks, batch sizes, `beta` and `use_vllm` "
            "(rollouts with images are never saved). Sampling restarts and will not repeat the original run. The "
            "controller state is restored."
        )
        return None

    def load_snapshot(self, snapshot: Snapshot, start_entropy: float | None, restored_by_trl: bool) -> None:
        """Restore the state from `snapshot`, and warn about missing parts that TRL has not restored either."""
        self.annotator.sequence_count = snapshot.rows_sampled
        self.annotator.reward_scales = {name: RewardScale(*scale) for name, scale in snapshot.reward_scales.items()}
        self.annotator.partial_rewards = list(snapshot.partial_rewards)
        if self.controller.name in snapshot.controller:
            self.controller.load_state_dict(snapshot.controller[self.controller.name])
        elif self.controller.state_dict() and not restored_by_trl:
            description = self.controller.start_afresh(start_entropy)
            self._log_warning(f"The checkpoint holds no state for this entropy controller. {description}")
        if self.replay and snapshot.replay_rows is None:
            self._log_warning("The checkpoint holds no replay buffer, so replay starts empty.")
        elif self.replay:
            self.replay = replace(
                self.replay, stored_rollouts=tuple(snapshot.replay_rows or ())[-self.replay.capacity :]
            )
