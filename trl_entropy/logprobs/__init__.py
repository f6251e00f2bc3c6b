"""Computes log-probs and entropy from token ids, without host synchronization.

`LogProbComputer` is the entry point. It runs the parity checks (`parity.py`), then one forward (`forward.py`) with
packing, compiled layers, the tiled head and selective activation checkpointing. This file exports only names that need
nothing but torch, so that importing the head alone is fast.
"""

from .data import ForwardPath, LogProbOptions, LogProbOutput, TokenSequence, to_device

__all__ = ["ForwardPath", "LogProbOptions", "LogProbOutput", "TokenSequence", "to_device"]
