# DeepSpeed ZeRO-2: gradients and optimizer state are sharded.
#
#   accelerate launch --config_file configs/accelerate/zero2.yaml -m trl_entropy train --config run.yaml

distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
mixed_precision: bf16
num_processes: 2 # one for each GPU
