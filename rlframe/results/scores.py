"""One run's curve of a logged scalar, read with no pickle and no torch."""

import csv
import hashlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlframe.config.schema import Settings
from rlframe.errors import RlframeError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.store import read_manifest, writing_output
from rlframe.text import csv_rows

UNREADABLE = (RlframeError, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, csv.Error)
RETURN = "return"

_SECTIONS = ("eval/", "rollout/", "train/", "time/", "buffer/")  # where a short name is looked for first
_CLOCK = ("time/total_timesteps", "time/time_elapsed")


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    source: str
    """For the return, "evaluation" or "training". For any other scalar, its name in the logs."""


def read_curve(folder: RunFolder, metric: str = RETURN) -> Curve | None:
    """`metric` is a scalar's whole name, or the part after its section."""
    if metric != RETURN:
        return _logged(folder, metric)
    if folder.evaluations_file.exists():
        with np.load(folder.evaluations_file) as saved:
            means = np.nanmean(saved["results"], axis=1)
            return Curve(saved["timesteps"], saved["seconds"], means, "evaluation")
    curve = _logged(folder, "rollout/ep_rew_mean")
    return curve and Curve(curve.steps, curve.seconds, curve.values, "training")


def logged_names(folder: RunFolder) -> list[str]:
    return next(iter(_rows(folder)), [])


def _logged(folder: RunFolder, metric: str) -> Curve | None:
    rows = iter(_rows(folder))
    names = next(rows, [])
    candidates = [metric, *(section + metric for section in _SECTIONS)]
    candidates += [name for name in names if name.endswith(f"/{metric}")]
    source = next((name for name in candidates if name in names), None)
    if source is None or not set(_CLOCK) <= set(names):
        return None
    columns = [names.index(name) for name in (*_CLOCK, source)]
    cells = [[row[at] for at in columns] for row in rows if len(row) > max(columns)]
    try:
        table = np.array([row for row in cells if all(row)], float).reshape(-1, 3)
    except ValueError:
        raise ValueError(f"{source} in progress.csv is not a number") from None
    steps, seconds, values = table[np.isfinite(table[:, 2])].T
    return Curve(steps.astype(int), seconds, values, source) if len(values) else None


def _rows(folder: RunFolder) -> list[list[str]]:
    """Only whole lines of progress.csv, since the run may be writing."""
    content = store.read_if_there(folder.path / "progress.csv") or b""
    return csv_rows(content[: content.rfind(b"\n") + 1])


Result = dict[str, Any]


def save_score(run: RunFolder, settings: Settings, result: Result) -> None:
    file = _file_for(run, settings, result)
    # The file may hold a score under other arguments, if the run's own have changed since it was written.
    if file.exists() and (proper := _file_for(run, settings, json.loads(file.read_bytes()))) != file:
        file.replace(proper)
    with writing_output(file) as temporary:
        temporary.write_text(json.dumps(result, indent=2) + "\n")


def read_scores(run: RunFolder, step: int) -> list[Result]:
    """Without those for which training up to `step`, or `--promote`, has since brought another model."""
    results = [json.loads(file.read_bytes()) for file in sorted(run.path.glob("held_out*.json"))]
    return [result for result in results if not _is_stale(run, step, result)]


def changed_arguments(settings: Settings, result: Result) -> dict[str, Any]:
    """The env's arguments that differed from those of the run's own evaluation."""
    own, given = settings.env.kwargs | settings.env.eval_kwargs, result["env_kwargs"]
    changed = {key: value for key, value in given.items() if key not in own or value != own[key]}
    changed.pop("render_mode", None)
    return changed


def _file_for(run: RunFolder, settings: Settings, result: Result) -> Path:
    if not (changed := changed_arguments(settings, result)):
        return run.path / "held_out.json"
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]
    return run.path / f"held_out.{digest}.json"


def _is_stale(run: RunFolder, step: int, result: Result) -> bool:
    is_replaced = result["model"] == "best" and read_manifest(run.best)["step"] != result["step"]
    return bool(is_replaced or ("candidates" in result and result["candidates"][-1]["step"] < step))
