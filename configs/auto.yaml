# Keep exploring the prompts that are not solved yet, and exploit on those that are. Start with this method.
#
#   trl-entropy train --config configs/auto.yaml
#
# Like the other method configs, this one trains the built-in task unless you add a model and a dataset.

entropy_control: auto

# It needs no tuning. Its options, at their defaults:
# entropy_target: 1.1 # entropy floor of a prompt that always fails, in nats; capped at the initial entropy
# difficulty_weighting: 0.75 # how strongly hard prompts are upweighted

output_dir: runs/auto
