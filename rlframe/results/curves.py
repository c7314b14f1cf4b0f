"""A run's learning curve, read with no pickle and no torch, and joined to the runs that it continues."""

import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from rlframe.config.schema import Settings
from rlframe.config.sources import Source, run_folder_of
from rlframe.errors import RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings, run_id
from rlframe.runs.survey import RunInfo

UNREADABLE = (RlframeError, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray
    source: Literal["evaluation", "training"]


def read_curve(folder: RunFolder) -> Curve | None:
    if (file := folder.path / "evaluations.npz").exists():
        with np.load(file) as saved:
            return Curve(
                saved["timesteps"], saved["seconds"], np.nanmean(saved["results"], axis=1), "evaluation"
            )
    file = folder.path / "progress.csv"
    rows = pd.read_csv(file) if file.exists() and file.stat().st_size else pd.DataFrame()
    if "rollout/ep_rew_mean" not in rows:
        return None
    rows = rows[["time/total_timesteps", "time/time_elapsed", "rollout/ep_rew_mean"]].dropna()
    return Curve(*(rows[column].to_numpy(float) for column in rows), source="training")  # type: ignore[misc]


class Lineage:
    """Reads a run together with the runs that it started from, as far as those can still be found."""

    def __init__(self, infos: Iterable[RunInfo]) -> None:
        self._by_id = {each.status.id: each.folder for each in infos if each.status}
        self._first_of_kind: dict[str, str] = {}

    def settings(self, stored: Settings) -> dict[str, Any]:
        """Those that affect learning, but for the seed. Sources that differ only in theirs read as one."""
        values = learning_settings(stored)
        del values["seed"]
        if stored.continue_from:
            values["continue_from"] = self._kind(stored.continue_from)
        if stored.buffer and stored.buffer.prefill:
            values["buffer.prefill"] = list(map(self._kind, stored.buffer.prefill))
        return values

    def curve(self, folder: RunFolder, stored: Settings) -> Curve | None:
        """Its seconds count from step 0, as its steps do."""
        curve, source = read_curve(folder), stored.continue_from
        if curve and source and (found := self._find(source)):
            with suppress(*UNREADABLE):
                if earlier := self.curve(*found):
                    spent = np.interp(source.step or 0, earlier.steps, earlier.seconds)
                    return replace(curve, seconds=curve.seconds + spent)
        return curve

    def _kind(self, source: Source) -> str:
        if (found := self._find(source)) is None:
            return source.digest
        kind = json.dumps([self.settings(found[1]), source.step])
        return self._first_of_kind.setdefault(kind, source.digest)

    def _find(self, source: Source) -> tuple[RunFolder, Settings] | None:
        if source.run_id is None:
            return None
        folder = self._by_id.get(source.run_id) or RunFolder(run_folder_of(Path(source.path)))
        with suppress(*UNREADABLE):
            if run_id(settings := folder.read_settings()) == source.run_id:
                return folder, settings
        return None
