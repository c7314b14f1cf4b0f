"""The compiled arithmetic of dense layers, which knows nothing of reinforcement learning."""
