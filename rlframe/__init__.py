"""Reinforcement-learning runs on Stable-Baselines3 that resume exactly.

Only the names in `__all__` are public. Importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlframe.api import load, load_results, train
from rlframe.errors import Interrupted, RlframeError

if TYPE_CHECKING:
    from rlframe import algos
    from rlframe.datasets.transitions import Transitions

__all__ = ["Interrupted", "RlframeError", "Transitions", "algos", "load", "load_results", "train"]


def __getattr__(name: str) -> Any:
    """`algos` and `Transitions` are imported on first use, since most commands need no torch or NumPy."""
    if name == "algos":
        return import_module("rlframe.algos")
    if name == "Transitions":
        from rlframe.datasets.transitions import Transitions

        return Transitions
    raise AttributeError(f"module 'rlframe' has no attribute {name!r}")
