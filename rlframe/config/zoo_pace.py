"""From SB3's counts of vector steps to transitions, at an RL Zoo entry's own `n_envs`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rlframe.config.values import Count, Integer, expecting
from rlframe.config.zoo_entry import Entry, checked

_TrainFreq = Annotated[
    Count | tuple[Count, Literal["step", "episode"]], expecting("a number of steps, or [1, episode]")
]


def pace_settings(entry: Entry, defaults: dict[str, Any], n: int) -> dict[str, Any]:
    """`defaults` is the algorithm's section without a preset, which is SB3's pace for one env."""
    if "replay_ratio" in defaults:
        return _off_policy(entry, defaults, n)
    if "rollout_size" in defaults:
        steps = entry.take_as(Count, "n_steps", defaults["rollout_size"])
        return {"rollout_size": steps * n} | (
            {"min_horizon": steps} if steps < defaults["min_horizon"] else {}
        )
    return {}


def _off_policy(entry: Entry, defaults: dict[str, Any], n: int) -> dict[str, Any]:
    frequency = entry.take_as(_TrainFreq, "train_freq", defaults["train_every"])
    count, unit = frequency if isinstance(frequency, tuple) else (frequency, "step")
    usual_updates = defaults["replay_ratio"] * defaults["train_every"]
    updates = entry.take_as(Annotated[Integer, Field(ge=-1)], "gradient_steps", usual_updates)
    if unit == "episode" or updates == 0 or _targets_follow_vector_steps(entry, defaults, n):
        return {"train_freq": count if unit == "step" else [count, unit], "gradient_steps": updates}
    return {"train_every": count * n, "replay_ratio": 1 if updates == -1 else updates / (count * n)}


def _targets_follow_vector_steps(entry: Entry, defaults: dict[str, Any], n: int) -> bool:
    """Under `replay_ratio` these target networks are updated at other moments than under SB3's own keys."""
    key = "target_update_interval"
    if key not in defaults:
        return False
    interval: int = checked(Count, entry.remaining.get(key) or defaults[key], key)
    return interval % n != 0 if defaults["name"] in ("dqn", "qrdqn") else interval > 1
