# A scheduled entropy target: explore early, and exploit late.
# To schedule a fixed bonus instead, set `entropy_coef` and `entropy_coef_final`, without `entropy_control`.

entropy_control: target
entropy_target: 2.0 # nats, on the first step
entropy_target_final: 0.8 # on the last step
entropy_schedule: cosine # or linear

output_dir: runs/schedule
