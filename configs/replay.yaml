# Selective Sample Replay (arXiv 2504.08837): rollouts of zero-variance groups are replaced by earlier rollouts with a
# nonzero advantage. It helps when most prompts are always solved or never solved.

replay_buffer_class: SSRReplayBuffer
ssr_capacity_scalar: 4 # buffer capacity, in generation batches
ssr_alpha: 1.0 # rollouts are sampled in proportion to abs(advantage) to this power

output_dir: runs/replay
