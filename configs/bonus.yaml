# A fixed entropy bonus: the loss is lowered by `entropy_coef` times the step's mean entropy.
# The useful range is narrow, and on the built-in task it even varies with the seed. With this seed baseline GRPO ends
# near 0.1 nats, and 0.01 keeps entropy above 2. With seed 0, the same bonus does not prevent the collapse.

entropy_coef: 0.01
seed: 1

output_dir: runs/bonus
