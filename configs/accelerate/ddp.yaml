# DDP: a full replica of the model on each GPU.
#
#   accelerate launch --config_file configs/accelerate/ddp.yaml -m trl_entropy train --config run.yaml

distributed_type: MULTI_GPU
mixed_precision: bf16
num_processes: 2 # one for each GPU
