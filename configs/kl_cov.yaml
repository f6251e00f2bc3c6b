# KL-Cov (arXiv 2505.22617): the tokens of largest covariance get a penalty for diverging from the sampling policy.

kl_cov_ratio: 2.0e-3 # the paper's value for 7B models; it uses 2.0e-4 for 32B
kl_cov_coef: 1.0
num_iterations: 2 # required: the penalty is zero on a rollout's first update
epsilon: 1000.0 # the authors use no PPO clipping

output_dir: runs/kl_cov
