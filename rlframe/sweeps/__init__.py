"""Sweeps: planning many runs, launching them, and reporting how they ended. Only the jobs import torch."""
