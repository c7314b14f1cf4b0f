"""Envs: how they are made, wrapped, hosted and brought back mid-episode."""
