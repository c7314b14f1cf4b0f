"""Searching for good settings with Optuna, which is an extra."""
