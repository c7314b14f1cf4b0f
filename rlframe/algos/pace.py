"""The former name of schedule.py."""

from rlframe.algos.schedule import multiples_between

__all__ = ["multiples_between"]
