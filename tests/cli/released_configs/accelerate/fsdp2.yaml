# FSDP2: weights, gradients and optimizer state are sharded, a layer at a time.
#
#   accelerate launch --config_file configs/accelerate/fsdp2.yaml -m trl_entropy train --config run.yaml

distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
mixed_precision: bf16
num_processes: 2 # one for each GPU
