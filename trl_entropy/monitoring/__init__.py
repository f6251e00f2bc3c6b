"""Metrics, alarms and the run log."""
