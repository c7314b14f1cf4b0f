"""Turning runs into results: scores on held-out episodes, and reports across seeds and envs."""
