"""The `env.n` arithmetic: from settings that count transitions to SB3's, which count vector steps."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rlframe.config.algo import AlgoSettings


def multiples_between(interval: int, after: int, until: int) -> int:
    """How many multiples of `interval` lie in (after, until]."""
    return until // interval - after // interval


def updates_between(ratio: Fraction, after: int, until: int) -> int:
    """The updates that transitions (after, until] earn. Fractions carry over with no state to save."""
    return until * ratio.numerator // ratio.denominator - after * ratio.numerator // ratio.denominator


def _nearest(numerator: int, denominator: int) -> int:
    return (2 * numerator + denominator) // (2 * denominator)


@dataclass(frozen=True)
class Pace:
    arguments: dict[str, Any]
    """For SB3's constructor."""
    interval: int | None = None
    """Transitions from one boundary to the next, where that is fixed."""
    ratio: Fraction | None = None
    """Updates per transition, unless SB3's own `gradient_steps` decides."""
    note: str | None = None


def off_policy_pace(algo: AlgoSettings, n: int) -> Pace:
    train_freq = algo.train_freq or max(1, _nearest(algo.train_every or 1, n))
    count, unit = train_freq if isinstance(train_freq, tuple) else (train_freq, "step")
    interval = count * n if unit == "step" else None
    if algo.gradient_steps is not None:
        return Pace({"train_freq": train_freq, "gradient_steps": algo.gradient_steps}, interval)
    ratio = Fraction(algo.replay_ratio or 1).limit_denominator(10**9)
    # The nearest whole number is what a saved model goes on with in stock SB3.
    gradient_steps = max(1, round(ratio * interval)) if interval else -1
    return Pace({"train_freq": train_freq, "gradient_steps": gradient_steps}, interval, ratio)


def on_policy_pace(algo: AlgoSettings, n: int) -> Pace:
    if algo.n_steps is not None or algo.rollout_size is None:
        return Pace({}, algo.n_steps * n if algo.n_steps else None)
    share, horizon = _nearest(algo.rollout_size, n), min(algo.min_horizon or 1, algo.rollout_size)
    note = None
    if share < horizon:
        note = (
            f"The rollout grew from {algo.rollout_size:,} to {horizon * n:,} transitions, so that each of "
            f"{n} envs has {horizon} steps to estimate returns from (algo.min_horizon)."
        )
    n_steps = max(share, horizon)
    return Pace({"n_steps": n_steps}, n_steps * n, note=note)
