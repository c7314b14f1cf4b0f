"""Runs that differ only in their seed, and what each one scored. Reads no pickle, and not torch."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from rlframe.config.nested import flatten
from rlframe.config.schema import Settings
from rlframe.errors import RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings
from rlframe.runs.standing import Standing
from rlframe.runs.store import read_manifest

Score = Literal["last", "held-out"]
HELD_OUT = "held_out.json"
_NO_SCORE = {"last": "no episode has ended", "held-out": "no score for its model; run `eval --save`"}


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
            stored, curve = standing.folder.read_settings(), _read_curve(standing.folder)
            held_out = _read_held_out(standing.folder) if score == "held-out" else None
            settings = learning_settings(stored) | _scoring_choices(stored, held_out)
        except (RlframeError, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            unreadable.append(f"{standing.folder}: {error}")
            continue
        seed = settings.pop("seed")
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings))
        if score == "held-out":
            value = held_out["mean_return"] if held_out else None
        else:
            value = float(curve.returns[-1]) if curve else None
        exact = standing.status is None or standing.status.exact
        reasons = {
            "set aside by restart=true": standing.folder.is_set_aside,
            standing.state: standing.state != "finished",
            "a second copy of this run": any(run.seed == seed for run in group.counted),
            "inexact": exact_only and not exact,
            _NO_SCORE[score]: value is None,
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


def _read_held_out(folder: RunFolder) -> dict[str, Any] | None:
    """None too if training or `--promote` has since replaced the model that was scored."""
    file = folder.path / HELD_OUT
    if not file.exists():
        return None
    result = json.loads(file.read_bytes())
    is_stale = result["model"] == "best" and read_manifest(folder.best)["step"] != result["step"]
    return None if is_stale else result | {"mean_return": float(result["mean_return"])}


def _scoring_choices(settings: Settings, held_out: dict[str, Any] | None) -> dict[str, Any]:
    """The unusual ones. They leave a run the same run, and still make its score another measure."""
    choices = flatten(settings.env.eval_kwargs, "env.eval_kwargs.")
    if settings.callbacks.eval and not settings.callbacks.eval.deterministic:
        choices["callbacks.eval.deterministic"] = False
    if held_out is None:
        return choices
    if held_out["model"] != "best" and "candidates" not in held_out:
        choices["held_out.model"] = held_out["model"].rpartition("/")[2]
    if not held_out["deterministic"]:
        choices["held_out.deterministic"] = False
    changed = {k: v for k, v in held_out["env_kwargs"].items() if v != settings.env.eval_kwargs.get(k)}
    changed.pop("render_mode", None)
    return choices | flatten(changed, "held_out.")


def _label(groups: Iterable[Group]) -> None:
    """The algorithm, and the settings that tell a group from others of that algorithm on that env."""
    rivals = defaultdict(list)
    for group in groups:
        rivals[group.env_id, group.settings["algo.name"]].append(group)
    for (_, algo), similar in rivals.items():
        keys = sorted({key for group in similar for key in group.settings})
        differing = [
            key
            for key in keys
            if key.startswith("held_out.") or len({repr(group.settings.get(key)) for group in similar}) > 1
        ]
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
