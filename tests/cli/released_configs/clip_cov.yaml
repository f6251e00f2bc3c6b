# Clip-Cov (arXiv 2505.22617): a few of the tokens that would lower entropy most lose their policy gradient.

clip_cov_ratio: 2.0e-4 # share of the step's tokens, and at least one
clip_cov_lb: 1.0 # they are drawn among tokens whose covariance lies between these bounds
clip_cov_ub: 5.0
epsilon: 1.0 # the authors all but switch PPO's clipping off

output_dir: runs/clip_cov
