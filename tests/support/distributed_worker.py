"""Trains every scenario under one distributed backend, on CPU ranks, and saves the results of each rank.

torchrun --nproc-per-node 2 -m tests.support.distributed_worker BACKEND OUTPUT_DIRECTORY [compiled]
"""

import os
import pickle
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator, DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, DistributedConfig

from trl_entropy.compat.gloo_exit import register_gloo_exit_delay
from trl_entropy.distributed import DataParallelGroup as Group
from trl_entropy.logprobs.head.functions import VocabularyShard
from trl_entropy.logprobs.memory import activations

from .compilation import count_compiled_calls
from .scenarios import COMPILED_SCENARIOS, SCENARIOS, UNEVEN, add_scenario_adapter
from .training import get_replay_buffer_ids, make_rollouts, make_sampling_trainer, make_trainer
from .upstream import override_in_mixin

BACKEND, OUTPUT_DIRECTORY = sys.argv[1], Path(sys.argv[2])


def patch_backend():
    """Patch the device checks that reject a CPU, and return a function that builds the backend's training options."""
    if BACKEND == "fsdp2":
        initialize = AcceleratorState.__init__

        def initialize_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
            initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
            if fsdp_plugin is not None:
                self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
                self.fsdp_plugin = fsdp_plugin

        AcceleratorState.__init__ = initialize_with_fsdp
        return lambda: {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    if BACKEND.startswith("zero"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        prepare = PartialState._prepare_backend
        PartialState._prepare_backend = lambda self, cpu=False, *args, **kwargs: prepare(self, True, *args, **kwargs)
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = {"stage": int(BACKEND[-1]), "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
        config = dict.fromkeys(automatic, "auto") | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        return lambda: {"use_cpu": False, "deepspeed": config}
    if BACKEND == "tp":
        Accelerator.multi_device = True
        return lambda: {"parallelism_config": ParallelismConfig(tp_size=2)}
    return dict


def load_model(name):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    sharding = {"distributed_config": DistributedConfig(tp_size=2)} if BACKEND == "tp" else {}
    model = AutoModelForCausalLM.from_pretrained(OUTPUT_DIRECTORY / "models" / name, **sharding)
    model.config.name_or_path = str(OUTPUT_DIRECTORY / "models/reference")
    torch.manual_seed(0)
    return add_scenario_adapter(name, model)


def gather_weights(model):
    gathered = nullcontext()
    if BACKEND == "zero3":
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathered:
        return {
            name.replace("._checkpoint_wrapped_module", ""): (p.full_tensor() if isinstance(p, DTensor) else p)
            .detach()
            .clone()
            for name, p in model.named_parameters()
        }


def get_active_backend(trainer):
    wrapped, parameters = trainer.model_wrapped, list(trainer.model.parameters())
    if hasattr(wrapped, "zero_optimization_stage"):
        return f"zero{wrapped.zero_optimization_stage()}"
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        return "fsdp2" if trainer.is_fsdp_enabled else "tp"
    return "ddp" if isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) else "none"


def record_calls(trainer):
    """Return a list that records, for each forward, whether gradients are enabled, and its target token count."""
    compute_logprobs, calls = trainer._logprob_computer.compute_logprobs, []

    def record_call(model, rows, *args, **kwargs):
        calls.append((torch.is_grad_enabled(), sum(len(row.target_indices) for row in rows)))
        return compute_logprobs(model, rows, *args, **kwargs)

    trainer._logprob_computer.compute_logprobs = record_call
    return calls


def measure_collective_bytes(length):
    """Return a step's bytes in sums and gathers, which reach every rank, unlike the exchange of rollouts."""
    sizes = []

    def wrap_collective(collective):
        return lambda group, value: sizes.append(len(pickle.dumps(value))) or collective(group, value)

    options = {"batch": 4, "accumulation": 2, "top_entropy_quantile": 0.5, "clip_cov_ratio": 0.1}
    trainer = make_trainer(
        load_model("bonus"), make_rollouts(completion=(length, length)), OUTPUT_DIRECTORY / "bytes", **options
    )
    with patch.multiple(Group, sum=wrap_collective(Group.sum), gather=wrap_collective(Group.gather)):
        trainer.train()
    return sum(sizes)


def record_pending_bytes(options):
    """Return the size of the model, and the bytes that the budget reserves for weights in each micro-batch."""
    model, sizes = load_model("limited-memory"), []
    model_bytes = sum(weight.nbytes for weight in model.parameters())
    trainer = make_trainer(model, make_rollouts(6), OUTPUT_DIRECTORY / "pending", batch=4, accumulation=3, **options)
    count = activations.count_pending_bytes
    with patch.object(activations, "count_pending_bytes", lambda model: sizes.append(count(model)) or sizes[-1]):
        trainer.train()
    return model_bytes, sizes


def train_compiled_scenarios():
    options, results = patch_backend(), {}
    for name in COMPILED_SCENARIOS:
        _, rollouts, settings = SCENARIOS[name]
        settings = settings | options() | {"batch": 4, "accumulation": 4 if BACKEND == "tp" else 2}
        if name == "tied" and BACKEND == "fsdp2":
            settings["fsdp_config"]["activation_checkpointing"] = True
            settings["gradient_checkpointing"] = False
        trainer = make_trainer(load_model(name), rollouts, OUTPUT_DIRECTORY / name, compile_layers=True, **settings)
        if name == "lora":
            trainer.args.activation_memory_gb = 0
        with count_compiled_calls() as calls:
            trainer.train()
        results[name] = {"weights": gather_weights(trainer.model), "compiled_calls": calls}
    return trainer, results


def train_all_scenarios():
    options, all_reduce, all_reduce_calls = patch_backend(), VocabularyShard.all_reduce, []
    VocabularyShard.all_reduce = lambda *args: all_reduce_calls.append(1) or all_reduce(*args)
    rollouts_per_rank = 16 if BACKEND == "tp" else 8
    results = {}
    for name in [*SCENARIOS, "resumed"]:
        scenario = "everything" if name == "resumed" else name
        _, rollouts, settings = SCENARIOS[scenario]
        settings = {"batch": 4, "accumulation": rollouts_per_rank // settings.get("batch", 4)} | settings
        trainer = make_trainer(load_model(scenario), rollouts, OUTPUT_DIRECTORY / name, **settings, **options())
        if name == "rank-without-memory" and trainer.accelerator.process_index == 1:
            trainer.args.activation_memory_gb = 1e-9
        layer_calls = []
        if name == "limited-memory":
            trainer.args.activation_memory_gb = (0.0024, 0.003)[trainer.accelerator.process_index]
            for layer in trainer.model.model.layers:
                layer.input_layernorm.register_forward_pre_hook(
                    lambda norm, _, calls=layer_calls: calls.append(id(norm))
                )
        if name == "resumed":
            trainer.args.activation_memory_gb = 0
        if name == "mixin":  # its loss computes its own log-probs, so one backward follows two forwards
            override_in_mixin(trainer, _compute_loss=lambda loss, *args: loss(*args))
        calls = record_calls(trainer)
        if name == "rank-force_padding" and trainer.accelerator.process_index == 1 and BACKEND != "tp":
            compute_logprobs = trainer._logprob_computer.compute_logprobs

            def force_padding(
                *args, compute_logprobs=compute_logprobs, **kwargs
            ):  # as a rank whose rollouts hold images does
                return compute_logprobs(*args, **kwargs | {"image_inputs": lambda *_: {}})

            trainer._logprob_computer.compute_logprobs = force_padding
        all_reduce_calls.clear()
        trainer.train(
            resume_from_checkpoint=str(OUTPUT_DIRECTORY / "everything/checkpoint-3") if name == "resumed" else None
        )
        results[name] = {
            "weights": gather_weights(trainer.model),
            "log": trainer.state.log_history,
            "backend": get_active_backend(trainer),
            "fast": all(all(checked.path) for checked in trainer._logprob_computer._parity_results.values()),
            "sharded_head": bool(all_reduce_calls),
            "controller": trainer._entropy_state.controller.state_dict(),
            "replay": get_replay_buffer_ids(trainer),
            "calls": calls,
            "calls_of_each_layer": list(Counter(layer_calls).values()),
        }
    if BACKEND == "ddp":
        for upstream in (False, True):
            trainer = make_trainer(
                load_model("uneven"),
                UNEVEN,
                OUTPUT_DIRECTORY / "bnpo",
                upstream,
                batch=2,
                accumulation=4,
                loss_type="bnpo",
            )
            trainer.train()
            results["bnpo", upstream] = gather_weights(trainer.model)
        results["bytes"] = [measure_collective_bytes(length) for length in (10, 200)]
    if BACKEND == "fsdp2":  # the first forward of a step is the reference's, with the adapters off
        trainer = make_trainer(
            load_model("lora"), UNEVEN, OUTPUT_DIRECTORY / "half", batch=8, beta=0.1, bf16=True, **options()
        )
        trainer.train()
        results["half"] = trainer.state.log_history
        results["pending_bytes"] = record_pending_bytes(options())
    settings = {"batch": 8, "max_steps": 2, "entropy_control": "target"} | options()
    trainer = make_sampling_trainer(load_model("tied"), OUTPUT_DIRECTORY / "sampling", **settings)
    trainer.train()
    results["sampling"] = {"log": trainer.state.log_history}
    return trainer, results


def main():
    trainer, results = train_compiled_scenarios() if "compiled" in sys.argv[3:] else train_all_scenarios()
    torch.save(results, OUTPUT_DIRECTORY / f"rank{trainer.accelerator.process_index}.pt")
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
    register_gloo_exit_delay()
