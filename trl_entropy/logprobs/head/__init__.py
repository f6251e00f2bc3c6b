"""The tiled head: log-probs and entropy from hidden states, without materializing the full logits."""
