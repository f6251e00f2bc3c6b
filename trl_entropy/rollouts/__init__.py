"""Validation of the prompts, and faster sampling with `generate`."""
