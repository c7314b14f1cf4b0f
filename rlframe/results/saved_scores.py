"""What `eval --save` keeps in a run's folder: one file for each set of env arguments."""

import hashlib
import json
from pathlib import Path
from typing import Any

from rlframe.config.schema import Settings
from rlframe.runs.folder import RunFolder
from rlframe.runs.store import read_manifest, writing_output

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
