# TRL's adaptive rule, on the exact mean entropy. It acts as a floor: it adds a bonus after each step at or below the target.

use_adaptive_entropy: true
entropy_target: 1.5 # nats
entropy_coef_delta: 0.005 # change in the coefficient per step
entropy_coef_max: 1.0

output_dir: runs/adaptive
