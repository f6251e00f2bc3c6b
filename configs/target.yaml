# Hold mean entropy at a target, to keep completions diverse. For accuracy, start with auto.yaml.
#
#   trl-entropy train --config configs/target.yaml
#
# Like the other method configs, this one trains the built-in task unless you add a model and a dataset.

entropy_control: target

# The target is half the initial entropy, unless you set one of these:
# entropy_target_ratio: 0.3 # a fraction of the initial entropy
# entropy_target: 1.5 # nats

output_dir: runs/held
