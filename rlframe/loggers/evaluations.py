"""evaluations.npz, in the layout of SB3's EvalCallback."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlframe.envs.episodes import mean_of
from rlframe.runs import store

_ARRAY_OF = {"return": "results", "success_rate": "successes"}
_PER_EVALUATION = ("timesteps", "seconds")
_ALWAYS_WRITTEN_BYTES = 1 << 16


class Evaluations:
    """A run's evaluations. The file is rewritten whole, so a large one waits until it has grown by 1%."""

    def __init__(self, path: Path, saved: dict[str, np.ndarray]) -> None:
        self._path = path
        self._unwritten: list[dict[str, Any]] = []
        self._arrays = dict(saved)
        self.steps: list[int] = self._arrays["timesteps"].tolist() if self._arrays else []
        self.means = [float(np.mean(row[~np.isnan(row)])) for row in self._arrays.get("results", ())]
        self._is_stale = True
        self.write()

    @property
    def last_step(self) -> int | None:
        return self.steps[-1] if self.steps else None

    def add(
        self,
        step: int,
        seconds: float,
        returns: list[float],
        lengths: list[int],
        successes: list[bool],
        metrics: dict[str, list[float]] | None = None,
    ) -> None:
        episodes = {"results": returns, "ep_lengths": lengths, "successes": successes, **(metrics or {})}
        self._unwritten.append({"timesteps": step, "seconds": seconds, **episodes})
        self.steps.append(step)
        self.means.append(float(np.mean(returns)))
        self._is_stale = True
        is_small = sum(array.nbytes for array in self._arrays.values()) < _ALWAYS_WRITTEN_BYTES
        if is_small or 100 * len(self._unwritten) >= len(self.steps):
            self.write()

    def means_of(self, metric: str) -> list[float]:
        """The metric's mean at each evaluation, or NaN where the evaluation has no value for it."""
        if metric == "return":
            return self.means
        unwritten = [mean_of(each.get(_ARRAY_OF.get(metric, metric), ())) for each in self._unwritten]
        return mean_by_evaluation(self._arrays, metric) + unwritten

    def state_dict(self) -> dict[str, np.ndarray]:
        self.write()
        return self._arrays

    def write(self) -> None:
        if not self._is_stale:
            return
        self._arrays, self._unwritten = _extended(self._arrays, self._unwritten), []
        if self._arrays:
            np.savez(archive := io.BytesIO(), allow_pickle=False, **self._arrays)
            store.write_atomically(self._path, archive.getvalue())
        else:
            self._path.unlink(missing_ok=True)
        self._is_stale = False


def mean_by_evaluation(arrays: Mapping[str, np.ndarray], metric: str) -> list[float]:
    rows = arrays.get(_ARRAY_OF.get(metric, metric), [()] * len(arrays.get("timesteps", ())))
    return [mean_of(row) for row in rows]


def _extended(arrays: dict[str, np.ndarray], evaluations: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Appends a row for each evaluation. Rows are padded with NaN if the number of episodes has changed."""
    if not evaluations:
        return arrays
    height = len(arrays.get("timesteps", ()))
    width = max(arrays["results"].shape[1] if height else 0, *(len(each["results"]) for each in evaluations))
    added = {"timesteps": np.array([each["timesteps"] for each in evaluations])}
    for key in dict.fromkeys(key for each in (arrays, *evaluations) for key in each):
        if key not in _PER_EVALUATION and (key in arrays or any(each.get(key) for each in evaluations)):
            values = [each.get(key, []) for each in evaluations]
            added[key] = np.array([each + [np.nan] * (width - len(each)) for each in values])
    added["seconds"] = np.array([each["seconds"] for each in evaluations])
    if not height:
        return added
    extended = {}
    for key, rows in added.items():
        old = arrays.get(key, np.empty((height, 0)))
        if rows.ndim == 2 and old.shape[1] < width:
            old = np.hstack([old, np.full((height, width - old.shape[1]), np.nan)])
        extended[key] = np.concatenate([old, rows])
    return extended
