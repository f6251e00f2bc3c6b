"""Workarounds for other libraries. Each states when it can be removed."""
