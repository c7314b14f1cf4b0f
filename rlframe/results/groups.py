"""Runs that differ only in their seed, and what each one scored. Reads no pickle, and not torch."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from rlframe.errors import RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings
from rlframe.runs.standing import Standing

Score = Literal["last", "held-out"]
HELD_OUT = "held_out.json"


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray
    source: Literal["evaluation", "training"]


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    seed: int
    state: str
    exact: bool
    curve: Curve | None
    score: float | None
    left_out_because: str | None


@dataclass
class Group:
    settings: dict[str, Any]
    label: str = ""
    runs: list[Run] = field(default_factory=list)

    @property
    def env_id(self) -> str:
        return str(self.settings["env.id"])

    @property
    def counted(self) -> list[Run]:
        return [run for run in self.runs if not run.left_out_because]

    @property
    def curves(self) -> list[Curve]:
        return [run.curve for run in self.counted if run.curve]


def gather(standings: Iterable[Standing], score: Score, exact_only: bool) -> tuple[list[Group], list[str]]:
    """The groups, and a line for each folder that could not be read."""
    groups: dict[str, Group] = {}
    unreadable = []
    for standing in sorted(standings, key=lambda standing: standing.state != "finished"):
        try:
            settings = learning_settings(standing.folder.read_settings())
            curve, held_out = _read_curve(standing.folder), _read_held_out(standing.folder)
        except (RlframeError, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            unreadable.append(f"{standing.folder}: {error}")
            continue
        seed = settings.pop("seed")
        group = groups.setdefault(json.dumps(settings), Group(settings))
        value = held_out if score == "held-out" else float(curve.returns[-1]) if curve else None
        exact = standing.status is None or standing.status.exact
        reasons = {
            "set aside by restart=true": standing.folder.is_set_aside,
            standing.state: standing.state != "finished",
            "a second copy of this run": any(run.seed == seed for run in group.counted),
            "inexact": exact_only and not exact,
            "no score; run `eval --save`" if score == "held-out" else "no episode has ended": value is None,
            "scored differently from the others": curve
            and any(c.source != curve.source for c in group.curves),
        }
        reason = next((reason for reason, applies in reasons.items() if applies), None)
        group.runs.append(Run(standing.folder, seed, standing.state, exact, curve, value, reason))
    _label(groups.values())
    return sorted(groups.values(), key=_order), unreadable


def _read_curve(folder: RunFolder) -> Curve | None:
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


def _read_held_out(folder: RunFolder) -> float | None:
    file = folder.path / HELD_OUT
    return float(json.loads(file.read_bytes())["mean_return"]) if file.exists() else None


def _label(groups: Iterable[Group]) -> None:
    """The algorithm, and the settings that tell a group from others of that algorithm on that env."""
    rivals = defaultdict(list)
    for group in groups:
        rivals[group.env_id, group.settings["algo.name"]].append(group)
    for (_, algo), similar in rivals.items():
        keys = sorted({key for group in similar for key in group.settings})
        differing = [key for key in keys if len({repr(group.settings.get(key)) for group in similar}) > 1]
        for group in similar:
            shown = (
                f"{key.removeprefix('algo.')}={group.settings[key]}"
                for key in differing
                if key in group.settings
            )
            group.label = " ".join([algo, *shown])


def _order(group: Group) -> tuple[Any, ...]:
    """With n=4 before n=20."""
    values = [
        (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))
        for value in group.settings.values()
    ]
    return group.env_id, group.settings["algo.name"], values
