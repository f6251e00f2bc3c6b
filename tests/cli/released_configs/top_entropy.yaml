# TRL's `top_entropy_quantile`: train only on the tokens of highest entropy, here chosen over the whole step.

top_entropy_quantile: 0.2

output_dir: runs/top_entropy
