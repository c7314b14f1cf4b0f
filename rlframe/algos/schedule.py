"""From settings that count transitions to SB3's arguments, which count steps of all `env.n` envs at once."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any


@dataclass(frozen=True)
class UpdateSchedule:
    """How much a model collects at a time, and how many updates it then makes."""

    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments for SB3's constructor, such as `train_freq` or `n_steps`."""
    interval: int | None = None
    """Transitions in each collection, or None if that varies."""
    ratio: Fraction | None = None
    """Updates per transition, or None if SB3's own `gradient_steps` decides."""
    train_every: int = 1
    """Transitions between two rounds of updates, as a run with a single env would have them."""
    note: str | None = None
    """A remark for the user, if the settings could not be met exactly."""


def multiples_between(interval: int, after: int, until: int) -> int:
    """How many multiples of `interval` lie in (after, until]."""
    return until // interval - after // interval


def updates_between(ratio: Fraction, after: int, until: int) -> int:
    """The number of updates that the transitions in (after, until] earn.

    Both ends are rounded down from step 0, so fractions of an update carry over with no state to save.
    """
    return until * ratio.numerator // ratio.denominator - after * ratio.numerator // ratio.denominator


def steps_per_env(transitions: int, n_envs: int) -> int:
    """Divides `transitions` among the envs, and rounds to the nearest whole number, with halves going up."""
    return (2 * transitions + n_envs) // (2 * n_envs)
