"""Selective activation checkpointing: keeps as many activations as fit in free memory."""
