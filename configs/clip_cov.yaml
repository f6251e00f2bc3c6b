# Clip-Cov (arXiv 2505.22617): a few of the tokens that would lower entropy most lose their policy gradient.

clip_cov_ratio: 2.0e-4 # fraction of the step's tokens; at least one is selected
clip_cov_lb: 1.0 # tokens are sampled from those with a covariance between these bounds
clip_cov_ub: 5.0
epsilon: 1.0 # the authors effectively disable PPO clipping

output_dir: runs/clip_cov
