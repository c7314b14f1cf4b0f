"""The built-in observers of a run: checkpoints, evaluation and the best model."""
