"""Tiny models, fixed rollouts and the float64 reference that the tests share."""
