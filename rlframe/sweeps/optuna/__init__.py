"""Tuning with Optuna, which the `optuna` extra installs."""
