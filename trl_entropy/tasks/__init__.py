"""The built-in tasks and rewards."""
