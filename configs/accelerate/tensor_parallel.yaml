# Tensor parallelism: each layer, and the vocabulary, is sharded across the GPUs.
#
#   accelerate launch --config_file configs/accelerate/tensor_parallel.yaml your_script.py
#
# The script must load the model already sharded, and pass that model to the trainer:
#
#   AutoModelForCausalLM.from_pretrained(name, distributed_config=DistributedConfig(tp_size=2))
#   EntropyGRPOConfig(..., parallelism_config=ParallelismConfig(tp_size=2))

distributed_type: MULTI_GPU
mixed_precision: bf16
num_processes: 2 # one for each GPU
