"""The parts of the GPU check that sample: parity, the full step beside upstream, and the decoding step."""

import gc
import logging
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.profiler import ProfilerActivity, profile
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer

from tests.rollouts.recording import OperatorRecorder
from trl_entropy import EntropyGRPOConfig, EntropyGRPOTrainer
from trl_entropy.compat.continuous_batching import preserve_model_state
from trl_entropy.rollouts.fast_sampling import fast_sampling
from trl_entropy.rollouts.fast_sampling.decoder import disable_cudnn_attention
from trl_entropy.rollouts.fast_sampling.policy import POLICY_BY_DEVICE

from ..host_operators import count_host_operators
from ..measure import DEVICE, get_peak_megabytes, get_synchronized_time, measure_min_seconds, reset_peak_memory
from ..sampling import set_mean_length
from .results import ResultLog

_QWEN = {"vocab_size": 151_936, "num_hidden_layers": 28, "tie_word_embeddings": True, "pad_token_id": 0}
_QWEN |= {"eos_token_id": 2, "bos_token_id": None, "max_position_embeddings": 32_768}
_QWEN2 = {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
_QWEN3 = {"model_type": "qwen3", "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
SHAPES = {
    "Qwen2.5-1.5B": _QWEN | _QWEN2 | {"num_key_value_heads": 2},
    "Qwen3-1.7B": _QWEN | _QWEN3 | {"num_key_value_heads": 8, "head_dim": 128},
}
_TINY = {"vocab_size": 1000, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_LORA = {"r": 16, "target_modules": "all-linear", "lora_dropout": 0.05, "task_type": "CAUSAL_LM"}
_POLICY = POLICY_BY_DEVICE["cuda"]
if DEVICE.type != "cuda":
    _POLICY = replace(_POLICY, create_recorder=OperatorRecorder)


def _build_model(log: ResultLog, shape_name: str, **overrides: Any) -> Any:
    gc.collect()
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape_name] | overrides | (_TINY if log.is_rehearsal else {}))
    with DEVICE:
        return AutoModelForCausalLM.from_config(config)


@contextmanager
def _record_fallbacks(log: ResultLog) -> Iterator[None]:
    """Record a failure if the package leaves the path that is being measured. The measurement continues."""
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: log.record(error=record.getMessage())
    logger = logging.getLogger("trl_entropy.rollouts")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _make_prompts(prompt_count: int, copy_count: int, width: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, 1000, (prompt_count, width), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(width) >= torch.arange(prompt_count)[:, None] % 4
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    return {name: value.repeat_interleave(copy_count, 0).to(DEVICE) for name, value in inputs.items()}


class _StepTimer(TrainerCallback):
    """Runs a warm-up step of 16 tokens, then times `step_count` steps at full length, and stops the run."""

    def __init__(self, trainer: Any, step_count: int) -> None:
        self._generation_config = trainer.generation_config
        self._max_new_tokens = trainer.generation_config.max_new_tokens
        self._step_count = step_count
        self.seconds: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._generation_config.max_new_tokens = self._max_new_tokens if state.global_step else 16
        torch.manual_seed(state.global_step)  # the same draws, and so nearly the same lengths, for each trainer
        self._start = get_synchronized_time()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(get_synchronized_time() - self._start)
        control.should_training_stop = state.global_step > self._step_count


def time_full_step(log: ResultLog, shape_name: str, uses_lora: bool, sampler: str, **options: Any) -> dict[str, Any]:
    """Time the second step of a 500-step run of 64 completions. `sampler` is ours, generate or continuous batching."""
    model = _build_model(log, shape_name)
    max_length = 24 if log.is_rehearsal else 2048
    set_mean_length(model, max_length / 3)
    vocabulary = {f"w{index}": index for index in range(1000)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    rng = random.Random(0)
    prompt_lengths = [rng.randint(100, 200) // (20 if log.is_rehearsal else 1) for _ in range(64)]
    prompts = [" ".join(rng.choices(list(vocabulary)[3:], k=length)) for length in prompt_lengths]
    options |= {"gradient_accumulation_steps": 8, "max_completion_length": max_length, "max_steps": 500}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    if DEVICE.type == "cpu":
        options |= {"use_cpu": True, "bf16": False}
    if sampler == "continuous batching":  # space for every sequence; the default takes most of the device
        cache = {"num_blocks": 64 * (max_length + 256) // 256 + 8, "block_size": 256, "max_batch_tokens": 2048}
        options |= {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    is_ours = sampler == "ours"
    sampling: dict[str, float] = {}

    class TimedTrainer(EntropyGRPOTrainer if is_ours else GRPOTrainer):
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            # Upstream's continuous batching fails under mixed precision without our guard. cuDNN would build a plan
            # for each new length, which only a run's first steps pay for.
            guard = preserve_model_state(self.model) if sampler == "continuous batching" else nullcontext()
            initial_megabytes, start = reset_peak_memory(), get_synchronized_time()
            with guard, disable_cudnn_attention():
                result = super()._generate_single_turn(*args, **kwargs)
            sampling.update(
                sampling_seconds=get_synchronized_time() - start,
                sampling_peak_gb=(get_peak_megabytes() - initial_megabytes) / 1e3,
            )
            sampling.update(mean_length=sum(map(len, result[0])) / 64, max_length=max(map(len, result[0])))
            sampling.update(retained_gb=(reset_peak_memory() - initial_megabytes) / 1e3)
            return result

    def compute_reward(prompts: list[str], **_: Any) -> list[float]:
        return [rng.random() for _ in prompts]

    with tempfile.TemporaryDirectory() as output_directory, _record_fallbacks(log):
        config = (EntropyGRPOConfig if is_ours else GRPOConfig)(output_directory, **options)
        trainer = TimedTrainer(
            *(model, compute_reward, config, Dataset.from_dict({"prompt": prompts})),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w2"),
            peft_config=LoraConfig(**_LORA) if uses_lora else None,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(timer := _StepTimer(trainer, step_count=1))
        trainer.train()
    return {"step_seconds": timer.seconds[1], "warm_up_seconds": timer.seconds[0], **sampling}


def compare_full_steps(log: ResultLog, shape_name: str, uses_lora: bool, samplers: list[str]) -> None:
    """Record our step, then that of upstream with each of `samplers`."""
    conditions = {"model": shape_name, "lora": uses_lora}
    ours = time_full_step(log, shape_name, uses_lora, "ours")
    log.record(**conditions, sampler="ours", **ours)
    for sampler in samplers:
        upstream = time_full_step(log, shape_name, uses_lora, sampler)
        log.record(**conditions, sampler=sampler, **upstream, speedup=upstream["step_seconds"] / ours["step_seconds"])


def check_samples(log: ResultLog) -> None:
    """Require upstream's tokens and random stream in float32, over several captures of four full-width layers."""
    model = _build_model(log, "Qwen3-1.7B", num_hidden_layers=4, vocab_size=1000).eval()
    set_mean_length(model, 8 if log.is_rehearsal else 100)
    inputs = _make_prompts(4, 8, 40)
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=400, eos_token_id=2, pad_token_id=0)
    results = []
    for context in (fast_sampling(model, _POLICY), disable_cudnn_attention()):
        torch.manual_seed(0)
        with _record_fallbacks(log), context:
            tokens = model.generate(**inputs, generation_config=config)
        results.append((tokens.tolist(), torch.rand(1, device=DEVICE).item()))
    (actual, actual_number), (expected, expected_number) = results
    equal_count = sum(first == second for first, second in zip(actual, expected, strict=True))
    operator_count = count_host_operators(model, _POLICY)
    log.record(equal_sequences=f"{equal_count} of 32", host_operators_per_token=operator_count)
    if equal_count < 32 or actual_number != expected_number:
        log.record(error="The samples or the random stream differ from upstream's.")


def _time_decoding_step(log: ResultLog, model: Any, inputs: dict[str, Any], compile_layers: bool) -> tuple[float, Any]:
    """Return the seconds per token of `generate`, sampling included, and a profile of ten further tokens."""
    times: list[float] = []
    profiler = profile(activities=[ProfilerActivity.CUDA if DEVICE.type == "cuda" else ProfilerActivity.CPU])
    token_count = 4 if log.is_rehearsal else 80

    def read_clock(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        index = input_ids.size(1) - inputs["input_ids"].size(1) - 4
        if index in (0, token_count, token_count + 10):
            times.append(get_synchronized_time())
            (lambda: None, profiler.start, profiler.stop)[len(times) - 1]()
        return scores

    options = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0}  # no sequence finishes
    config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=token_count + 15, **options)
    with _record_fallbacks(log), fast_sampling(model, _POLICY, compile_layers):
        model.generate(**inputs, generation_config=config, logits_processor=[read_clock])
    return (times[1] - times[0]) / token_count, profiler


def time_decoding(log: ResultLog, shape_names: tuple[str, ...] = tuple(SHAPES), uses_lora: bool = False) -> None:
    """Time a decoding step of 64 distinct sequences against the time to read the weights and the cache once."""
    source = torch.randn(2**12 if log.is_rehearsal else 2**29, device=DEVICE)
    bandwidth = 2 * source.nbytes / measure_min_seconds(source.clone)
    for shape_name in shape_names:
        model = _build_model(log, shape_name).train()
        config, element_size = model.config, 4 if uses_lora else 2  # TRL samples a LoRA model without autocast
        weight_bytes = element_size * model.num_parameters()
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token_bytes = element_size * 2 * config.num_hidden_layers * config.num_key_value_heads * head_dim
        model = get_peft_model(model, LoraConfig(**_LORA)) if uses_lora else model
        for compile_layers in (False,) if log.is_rehearsal else (False, True):
            for width in (8,) if log.is_rehearsal else (256, 1000):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not uses_lora):
                    seconds, profiler = _time_decoding_step(log, model, _make_prompts(64, 1, width), compile_layers)
                read_seconds = (weight_bytes + 64 * (width + 44) * token_bytes) / bandwidth
                kernel_times: Counter[str] = Counter()
                events = [x for x in profiler.profiler.kineto_results.events() if x.device_type().name != "CPU"]
                for event in events:
                    kernel_times[event.name()[:110]] += event.duration_ns() / 1e7
                log.record(
                    **{"model": shape_name, "lora": uses_lora, "compile_layers": compile_layers, "context": width + 44},
                    **{"step_ms": 1e3 * seconds, "read_ms": 1e3 * read_seconds, "ratio": seconds / read_seconds},
                    **{"kernel_ms": kernel_times.total(), "kernel_count": len(events) // 10},
                    details={"bandwidth": bandwidth, "kernel_ms": dict(kernel_times.most_common(24))},
                )
