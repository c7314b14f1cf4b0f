"""Reinforcement-learning runs on Stable-Baselines3 that resume exactly.

Only the names in `__all__` are public. Importing this package does not import torch.
"""

from rlframe.api import load, train
from rlframe.errors import Interrupted, RlframeError

__all__ = ["Interrupted", "RlframeError", "load", "train"]
