"""Statistics of episodes: the user's `env.metrics`, and the record that SB3's Monitor would keep."""

import math
import operator
import reprlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlframe.errors import did_you_mean

MONITOR_METHODS = ("get_episode_rewards", "get_episode_lengths", "get_episode_times", "get_total_steps")
WRAPPED_RETURN = "wrapped_r"
"""The key in info["episode"] for the return after wrappers. It is set only if that differs from "r"."""
_FOLD: dict[str, Callable[[float, float], float]] = {
    "sum": operator.add,
    "mean": operator.add,
    "max": max,
    "min": min,
    "last": lambda earlier, value: value,
}
_ADDED_BY_THE_POOL = {"TimeLimit.truncated", "terminal_observation", "episode"}


def episode_info(score: float, length: int, added_by_wrappers: float) -> dict[str, Any]:
    """Builds info["episode"]. `score` is the env's own return, before any wrapper changed the rewards."""
    episode = {"r": round(score, 6), "l": length}
    if differs(score, score + added_by_wrappers):
        episode[WRAPPED_RETURN] = round(score + added_by_wrappers, 6)
    return episode


def differs(score: float, wrapped_score: float) -> bool:
    """Whether two returns differ by more than rounding each reward to float32 would explain."""
    return not math.isclose(score, wrapped_score, rel_tol=1e-5, abs_tol=1e-4)


class EpisodeMetrics:
    """Reduces keys of `info` over each env's episode. Steps that lack a key, or give NaN, are left out."""

    def __init__(self, reductions: Mapping[str, str], num_envs: int) -> None:
        self._reductions = dict(reductions)
        self._open: list[dict[str, tuple[float, int]]] = [{} for _ in range(num_envs)]
        self.reported: set[str] = set()
        self.last_info_keys: list[str] | None = None
        """The keys of the info that ended the latest episode, for suggestions in an error."""
        self.not_numbers: dict[str, str] = {}

    def add(self, infos: Sequence[dict[str, Any]], dones: np.ndarray) -> None:
        """Takes in one step. For each episode that has ended, adds the metrics to its info["episode"]."""
        for name, reduction in self._reductions.items():
            fold = _FOLD[reduction]
            for values, info in zip(self._open, infos, strict=True):
                if name in info and not math.isnan(value := self._number(name, info[name])):
                    total, count = values.get(name, (value, 0))
                    values[name] = (fold(total, value) if count else value), count + 1
        for row in dones.nonzero()[0].tolist():
            if "episode" in infos[row]:
                infos[row]["episode"].update(self.end_episode(row))
                self.last_info_keys = sorted(map(str, infos[row].keys() - _ADDED_BY_THE_POOL))

    def end_episode(self, row: int) -> dict[str, float]:
        values, self._open[row], results = self._open[row], {}, {}
        for name, reduction in self._reductions.items():
            total, count = values.get(name, (0.0 if reduction == "sum" else math.nan, 1))
            results[name] = total / count if reduction == "mean" else total
        return results

    def start_episodes(self) -> None:
        self._open = [{} for _ in self._open]

    def problem(self, known: Iterable[str] = ()) -> str | None:
        """Why a metric cannot be logged, or None. `known` are the keys that other envs have reported."""
        if self.not_numbers:
            name, value = next(iter(self.not_numbers.items()))
            return f"env.metrics.{name}: info[{name!r}] must be one number, and was {value}."
        keys, missing = self.last_info_keys, self._reductions.keys() - self.reported - {*known}
        if keys is None or not missing:
            return None
        name = min(missing)
        return (
            f"env.metrics.{name}: a whole episode has passed without {name!r} in the env's info."
            f"{did_you_mean(name, keys)} Its last info had {', '.join(keys) or 'no keys'}."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"reductions": self._reductions, "open": self._open, "reported": sorted(self.reported)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A metric that was added since the checkpoint gets no value for the episodes in progress."""
        same = {name for name, _ in self._reductions.items() & (state["reductions"] if state else {}).items()}
        unknown = dict.fromkeys(self._reductions.keys() - same, (math.nan, 1))
        self.reported = same & set(state["reported"] if state else ())
        saved = state["open"] if state else [{}] * len(self._open)
        self._open = [{name: own[name] for name in same & own.keys()} | unknown for own in saved]

    def _number(self, name: str, value: Any) -> float:
        self.reported.add(name)
        try:
            return float(value.item() if hasattr(value, "item") else +value)
        except (TypeError, ValueError, RuntimeError):
            if value is not None:
                self.not_numbers[name] = reprlib.repr(value)
            return math.nan


def mean_of(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN, or NaN if there are none."""
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan


class EpisodeRecord:
    """The return, length and time of every episode so far, and the env that played it."""

    def __init__(self) -> None:
        self.envs = array("H")
        self._columns: dict[str, array] = {"r": array("d"), "l": array("q"), "t": array("d")}

    def add(self, env: int, episode: Mapping[str, Any]) -> None:
        columns = self._columns
        self.envs.append(env)
        columns["r"].append(episode["r"])
        columns["l"].append(episode["l"])
        columns["t"].append(episode.get("t", 0.0))

    def of_env(self, env: int, column: str) -> list[Any]:
        return list(np.array(self._columns[column])[np.array(self.envs) == env].tolist())

    def restore(self, envs: Sequence[int], episodes: Sequence[Mapping[str, Any]]) -> None:
        """Rebuilds the record from the monitor file's `episodes`, which do not say which env played them.

        The two sequences are aligned at their ends, since `envs` may cover only the latest episodes.
        """
        for env, episode in list(zip(reversed(envs), reversed(episodes), strict=False))[::-1]:
            self.add(env, episode)
