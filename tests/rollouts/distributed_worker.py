"""Trains under one distributed backend on CPU ranks, and saves samples with and without `fast_sampling`.

torchrun --nproc-per-node 2 -m tests.rollouts.distributed_worker BACKEND OUTPUT_DIRECTORY
"""

from dataclasses import replace

import torch

from trl_entropy.compat.gloo_exit import register_gloo_exit_delay
from trl_entropy.rollouts.fast_sampling.policy import POLICY_BY_DEVICE

from ..support.distributed_worker import BACKEND, OUTPUT_DIRECTORY, get_active_backend, load_model, patch_backend
from ..support.training import make_sampling_trainer
from .support import END_IDS, RECORDED, get_decoding_paths, record_batch_sizes


def patch_sampling_to_run_twice(trainer, turns):
    sample = trainer._generate_single_turn

    def sample_twice(prompts, *args, **kwargs):
        if trainer.state.global_step and trainer.accelerator.process_index and BACKEND != "tp":
            prompts = [[*prompt, 2 + index] for index, prompt in enumerate(prompts)]  # this rank has nothing to share
        trainer.args.ds3_gather_for_generation = trainer.state.global_step == 2
        turns.append(turn := {})
        random_state = torch.get_rng_state()
        for name in ("ours", "upstream"):
            torch.set_rng_state(random_state)
            trainer.args.fast_sampling = name == "ours"
            with record_batch_sizes() as batch_sizes:
                result = sample(prompts, *args, **kwargs)
            turn[name] = {"tokens": result[0], "batch_sizes": batch_sizes}
        return result

    trainer._generate_single_turn = sample_twice


def main():
    POLICY_BY_DEVICE["cpu"] = replace(RECORDED, check_interval=1, max_kept_fraction=1.0)
    settings = {"batch": 8, "max_steps": 3, "max_completion_length": 32} | patch_backend()()
    settings |= {"generation_kwargs": {"eos_token_id": END_IDS}}
    trainer = make_sampling_trainer(load_model("tied"), OUTPUT_DIRECTORY / "run", **settings)
    turns = []
    patch_sampling_to_run_twice(trainer, turns)
    trainer.train()
    result = {"backend": get_active_backend(trainer), "turns": turns, "path": get_decoding_paths(trainer.model)[0].name}
    torch.save(result, OUTPUT_DIRECTORY / f"rank{trainer.args.process_index}.pt")
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
    register_gloo_exit_delay()
