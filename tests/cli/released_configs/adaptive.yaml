# TRL's adaptive rule, on the exact mean. It is a floor: it adds a bonus after each step at or below the target.

use_adaptive_entropy: true
entropy_target: 1.5 # nats
entropy_coef_delta: 0.005 # how far the coefficient moves in a step
entropy_coef_max: 1.0

output_dir: runs/adaptive
