"""One optimizer step: the assignment of rollouts to micro-batches and ranks, and the loss. Start at `step.py`."""
