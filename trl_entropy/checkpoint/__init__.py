"""Saves and loads this package's checkpoint files, and finds the latest checkpoint."""
