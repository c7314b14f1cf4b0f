"""Converting RL Zoo's hyperparameter files into experiment configs."""
