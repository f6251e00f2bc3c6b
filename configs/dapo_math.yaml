# The usual GPU recipe: a small instruction-tuned model on competition math, with Selective Sample Replay.
#
#   pip install math-verify
#   trl-entropy train --config configs/dapo_math.yaml
#
# For a smoke test that any model can learn (completions of 20 characters), add:
#
#   --reward_funcs length_reward --max_completion_length 64 --max_steps 50
#
# How it was tested: tests/cli/test_train.py trains this file on a CPU with each of the two rewards, with a tiny local
# Qwen2 model, a local Parquet file that has this dataset's columns, and a few tokens for a few steps. It has not been
# run with the real model and data, so the learning rate and the batch sizes are starting points.

model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
output_dir: runs/dapo_math

# `prompt` contains the problem as text and `solution` its answer. There is only a train split.
dataset_name: open-r1/DAPO-Math-17k-Processed
dataset_config: all # or en, cn
prompt_column: prompt
prompt_as_chat: true

# 1 if the completion's final answer equals `solution`, and otherwise 0.
reward_funcs: [accuracy_reward]

num_generations: 4
max_completion_length: 4000
beta: 0 # no KL penalty, so no reference model in memory

# 32 completions of 8 prompts for each step and GPU.
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1e-6
num_train_epochs: 1

# Most early groups are all incorrect, so they give no gradient. Replay samples completions by absolute advantage.
replay_buffer_class: SSRReplayBuffer
ssr_capacity_scalar: 4 # buffer capacity, in generation batches
ssr_alpha: 1

logging_steps: 1
save_steps: 100
save_total_limit: 2
