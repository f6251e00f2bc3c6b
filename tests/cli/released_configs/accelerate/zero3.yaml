# DeepSpeed ZeRO-3: the weights are sharded too.
#
#   accelerate launch --config_file configs/accelerate/zero3.yaml -m trl_entropy train --config run.yaml

distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
mixed_precision: bf16
num_processes: 2 # one for each GPU
