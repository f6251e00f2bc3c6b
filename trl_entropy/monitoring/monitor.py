"""`Monitor` receives the trainer's events, and produces the metrics, the alarms and the run log."""

import logging
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedTokenizerBase

from ..config import EntropyGRPOConfig
from ..data.generation import GenerationBatch
from ..data.rollout import Rollout
from ..data.step import StepResult
from ..distributed import DataParallelGroup
from ..entropy_trend import EntropyTrend, StepMeasurement
from ..methods.control import Action
from .alarms import Alarms
from .evaluation import Evaluation
from .log_writer import LogWriter
from .metrics import CompletionFractions, TokenStatistics
from .records import Redactor, build_sample_records, build_step_record, round_metrics, should_log_samples
from .rewards import TOTAL, RewardRange, get_reward_columns
from .run_start import RunMetadata
from .runlog import Alarm, Record, RunStatus
from .token_entropy import TokenEntropyTracker

logger = logging.getLogger(__name__)


class Monitor:
    """Every process has one and must call its methods in the same order. Returned metrics go to TRL's trackers."""

    def __init__(self, group: DataParallelGroup, tokenizer: PreTrainedTokenizerBase, redact: Redactor) -> None:
        self._group = group
        self._decode = tokenizer.decode
        self._redact = redact
        self._is_main_process: bool = group.accelerator.is_main_process
        self._run: RunMetadata | None = None  # set during `train`
        self._log: LogWriter | None = None  # set on the main process
        self._token_entropy: TokenEntropyTracker | None = None  # set on every process, with `entropy_log`
        self._evaluation: Evaluation | None = None
        # One entry for each generation batch since the last optimizer step:
        self._generation_metrics: dict[str, list[float]] = defaultdict(list)
        self._masked_token_fractions: list[float] = []
        self._secret_flags: list[bool] = []
        self._previous_secret_flag = True  # of the batch before those, which a resumed run has not inspected
        self.load_state_dict({})

    @property
    def current_trend(self) -> EntropyTrend:
        """The entropy trend, including the last step passed to `add_step`."""
        return self._trend_estimator.get_trend()

    @property
    def start_entropy(self) -> float | None:
        """The run's starting entropy in nats, or None before its first step."""
        return self._trend_estimator.get_start_entropy()

    def state_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable copy of the state. It is called before every step, so it must be cheap."""
        reward_range = [dict(self._reward_range.lowest), dict(self._reward_range.highest)]
        return self._alarms.state_dict() | {"reward_range": reward_range}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, which is empty for a new run and for a checkpoint of upstream TRL."""
        self._alarms = Alarms.from_state_dict(state)
        self._trend_estimator = self._alarms.trend_estimator
        self._reward_range = RewardRange(*map(dict, state.get("reward_range", ())))

    def start_training(self, run: RunMetadata) -> None:
        """Start the log of `run`. Call it once per monitor, after `load_state_dict`."""
        self._run = run
        if run.config.entropy_log:
            self._token_entropy = TokenEntropyTracker(self._group, self._decode)
        if self._is_main_process and run.config.entropy_log:
            self._log = LogWriter(Path(run.config.output_dir))
            self._log.start_log(run.build_header(self._redact), run.checkpoint, run.checkpoint_run_id)
        elif self._is_main_process:  # otherwise the report would attribute an earlier run's log to this run
            LogWriter(Path(run.config.output_dir)).rotate_log()

    def add_generation(self, generation: GenerationBatch) -> dict[str, float]:
        """Record a generation batch.

        Args:
            generation: A batch sampled in training, in evaluation, or by a direct call outside both.

        Returns:
            The batch's metrics that TRL does not compute itself.
        """
        fractions = CompletionFractions.from_generation(generation, self._group)
        metrics = {"completions/distinct_ratio": fractions.distinct}
        if generation.training:
            columns = get_reward_columns(generation)
            metrics |= self._reward_range.update_and_classify_groups(columns, generation.group_size)
            trl_metrics = {"completions/clipped_ratio": fractions.truncated}  # only for the run log
            for name, column in columns.items():
                if rewards := list(filter(math.isfinite, column.tolist())):
                    trl_metrics["reward" if name == TOTAL else f"rewards/{name}/mean"] = fmean(rewards)
            for name, value in (metrics | trl_metrics).items():
                self._generation_metrics[name].append(value)
            self._secret_flags.append(generation.has_secret)
            self._masked_token_fractions.append(fractions.truncated_tokens if generation.masks_truncated else 0.0)
        elif self._evaluation:
            self._evaluation.add_generation(generation)
        return metrics

    def add_step(
        self, step: int, result: StepResult, metrics: dict[str, float], config: EntropyGRPOConfig
    ) -> dict[str, float]:
        """Record a training step after its last backward and before its optimizer update.

        Args:
            step: The step's number, from 1.
            result: The step's tokens, loss and controller action.
            metrics: Metrics computed by the caller. They override those of the same name.
            config: The option values of this step.

        Returns:
            All metrics of the step, including `metrics`.
        """
        statistics = TokenStatistics.from_tokens(result.tokens, config.num_generations).all_reduce(self._group)
        values = statistics.compute_entropy_metrics() | metrics
        if result.policy_loss is not None:
            values |= statistics.compute_loss_metrics(result.action, result.policy_loss) | metrics

        non_finite = [name for name in ("entropy", "policy_loss") if not math.isfinite(values.get(name, 0.0))]
        measurement = StepMeasurement(
            None if "entropy" in non_finite else values.get("entropy"),
            *statistics.compute_standard_error(),
            reused=not self._masked_token_fractions and not config.updates_are_on_policy,
            masked_fraction=fmean(self._masked_token_fractions or [0.0]),
            non_finite=bool(non_finite),
        )
        records = self._report_alarms(self._alarms.check_step(measurement, result.action.target, vars(config)))

        logs_samples = self._run is not None and should_log_samples(step, self._run.max_steps)
        if self._token_entropy:
            if not self._may_contain_secret(step, config):
                self._token_entropy.add_tokens(step, result.tokens, statistics)
            if logs_samples:
                records += self._token_entropy.flush_records()
        if self._log:
            if logs_samples:
                records += build_sample_records(list(result.tokens.rollouts), self._decode, self._redact)
            means = {name: fmean(per_batch) for name, per_batch in self._generation_metrics.items()}
            best_reward = self._reward_range.highest.get(TOTAL, math.nan)
            record = build_step_record(values | means, measurement, non_finite, best_reward)
            self._write_records(step, [record | statistics.get_distributions(), *records])
        self._generation_metrics.clear()
        self._masked_token_fractions.clear()
        self._previous_secret_flag = (self._secret_flags or [self._previous_secret_flag])[-1]
        self._secret_flags.clear()
        return values

    def _may_contain_secret(self, step: int, config: EntropyGRPOConfig) -> bool:
        """Return whether `step` may have trained on a generation batch in which TRL redacted a secret."""
        uses_only_new_batches = bool(self._secret_flags) and (step == 1 or config.updates_are_on_policy)
        return any(self._secret_flags) or (self._previous_secret_flag and not uses_only_new_batches)

    def end_training(self, step: int, error: BaseException | None) -> None:
        """Log that `train` returned at `step`, or raised `error`. It runs no collective, as other ranks may be dead."""
        run, self._run = self._run, None
        if run is None or not self._is_main_process:
            return
        records = []
        with suppress(RuntimeError):  # after a CUDA error, the weights are unreadable
            records = self._report_alarms(self._alarms.check_weights(_has_finite_weights(run.model)))
        early_status = RunStatus.STOPPED if error is None else RunStatus.INTERRUPTED
        status = RunStatus.FINISHED if step >= run.max_steps else early_status
        records.append({"kind": "end", "status": RunStatus.FAILED if isinstance(error, Exception) else status})
        self._write_records(step, records)

    def _report_alarms(self, messages: dict[Alarm, str]) -> list[Record]:
        """Log `messages` as warnings on the main process, and return their `alarm` records."""
        for message in messages.values() if self._is_main_process else ():
            logger.warning(message)
        return [{"kind": "alarm", "alarm": alarm, "message": message} for alarm, message in messages.items()]

    def _write_records(self, step: int, records: list[Record]) -> None:
        if self._log:
            self._log.append_records([{"kind": record["kind"], "step": step} | record for record in records])

    def start_evaluation(self, prefix: str, prompt_count: int | None) -> None:
        """Start evaluating `prompt_count` prompts (None for an iterable dataset) under the metric prefix `prefix`."""
        self._evaluation = Evaluation(prefix, prompt_count, self._group)

    def add_evaluation_rollouts(self, rollouts: list[Rollout]) -> None:
        """Record this rank's `rollouts` of the last generation batch, in sampling order and with their entropy."""
        if self._evaluation:
            self._evaluation.add_rollouts(rollouts)

    def end_evaluation(self, step: int, action: Action, policy_loss: float | None) -> dict[str, float]:
        """Finish the current evaluation, and write its `eval` record.

        Args:
            step: The number of optimizer steps taken.
            action: The controller action under which the loss is reported.
            policy_loss: The evaluation loss without the entropy bonus, if one was computed.

        Returns:
            The metrics without their prefix. They replace TRL's metrics of the same name.
        """
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            return {}
        results, statistics = evaluation.gather_results()
        values = results.metrics
        if statistics is not None and policy_loss is not None:
            loss_metrics = statistics.compute_loss_metrics(action, policy_loss)
            values = statistics.compute_entropy_metrics() | loss_metrics | values
        if values:
            record = {"kind": "eval", "name": evaluation.prefix, "metrics": round_metrics(values)}
            self._write_records(step, [record | results.record])
        return values


def _has_finite_weights(model: torch.nn.Module) -> bool:
    """Return whether this process's shard of the trainable weights of `model` is finite."""
    weights = (weight.detach() for weight in model.parameters() if weight.requires_grad)
    return all((weight.to_local() if isinstance(weight, DTensor) else weight).isfinite().all() for weight in weights)
