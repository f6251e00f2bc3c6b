# Selective Sample Replay (arXiv 2504.08837): rows of groups with one reward throughout give way to earlier rows that
# had an advantage. It helps when most prompts are always solved or never solved.

replay_buffer_class: SSRReplayBuffer
ssr_capacity_scalar: 4 # generation batches that the buffer holds
ssr_alpha: 1.0 # rows are drawn in proportion to abs(advantage) to this power

output_dir: runs/replay
