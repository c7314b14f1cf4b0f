"""A run's id, which is a hash of the settings that affect learning, and the name of its folder.

The folder is <output_dir>/<env id>/<algo>/<label>-<id>. The label is only for readers; the id alone finds a
run.
"""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from rlframe.config import secrets
from rlframe.config.interpolation import without_runtime_paths
from rlframe.config.job import Job
from rlframe.config.nested import flatten, is_under
from rlframe.config.overrides import key_of
from rlframe.config.roles import Role
from rlframe.config.schema import Settings, has_role, keys_with

_LABEL_LENGTH = 70
_NOT_IN_LABEL = ("name", "seed", "env", "env.id", "algo", "algo.name", "buffer", "callbacks")


def learning_settings(settings: Settings) -> dict[str, Any]:
    """The settings that the id covers, by dotted key, with 1.0 written as 1."""
    early_stop = settings.callbacks.early_stop
    decisive = [*keys_with(Role.DECIDES_EARLY_STOP), f"env.metrics.{early_stop.metric}"] if early_stop else []
    return {
        key: _normalized(value)
        for key, value in sorted(flatten(_without_locations(settings)).items())
        if (is_under(key, *decisive) or not has_role(key, Role.OUTSIDE_IDENTITY))
        and not _is_neutral(key, value)
    }


def run_id(settings: Settings) -> str:
    return id_of(learning_settings(settings))


def id_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def paths_of(settings: Settings) -> list[Path]:
    """The folders of all runs with these settings, under any label. They differ in code or data."""
    settings_hash = run_id(settings)
    paths = sorted(_parent(settings).glob(f"*-{settings_hash}*"))
    return [path for path in paths if hash_of(id_in(path.name) or "") == settings_hash and holds_a_run(path)]


def new_path(job: Job, version: int) -> Path:
    """The folder for a new run. `version` counts the runs that have these settings."""
    return _parent(job.settings) / f"{_label(job)}-{with_version(run_id(job.settings), version)}"


def with_version(settings_hash: str, version: int) -> str:
    """A run's id. The first run of some settings has their hash, and later ones add .v2, .v3 and so on."""
    return settings_hash if version == 1 else f"{settings_hash}.v{version}"


def version_of(name: str) -> int:
    """The number after `.v` in a run's id or folder name, or 1."""
    return int(match[1]) if (match := re.search(r"[0-9a-f]{12}\.v(\d+)$", name)) else 1


def hash_of(identity: str) -> str:
    """The part of a run's id that stands for its settings."""
    return identity.partition(".")[0]


def id_in(name: str) -> str | None:
    """The id at the end of a folder's name."""
    return match[1] if (match := re.search(r"-([0-9a-f]{12}(\.v\d+)?)$", name)) else None


def _parent(settings: Settings) -> Path:
    return Path(settings.output_dir) / _folder_name(settings.env.id) / _folder_name(settings.algo.name)


def find_by_id(parent: Path, identity: str) -> Path | None:
    return next(filter(holds_a_run, sorted(parent.glob(f"*-{identity}"))), None)


def holds_a_run(path: Path) -> bool:
    """Whether a run has claimed the folder. Hydra creates a job's folder earlier, empty."""
    return any(os.path.lexists(path / name) for name in (".lock", "status.json", "config.yaml"))


def _without_locations(settings: Settings) -> dict[str, Any]:
    """The settings without the paths of the project and of sources, so that moving files keeps the id."""
    values = without_runtime_paths(settings.to_dict(), settings.hydra_paths)
    for key in ("continue_from", "init_from"):
        values[key] = values[key] and values[key]["digest"]
    if settings.buffer:
        for key in ("prefill", "demonstrations"):
            values["buffer"][key] = [source.digest for source in getattr(settings.buffer, key)]
    return values


def _is_neutral(key: str, value: Any) -> bool:
    """Whether leaving the key out would mean the same as `value`."""
    if key in (defaults := keys_with(Role.ADDED_LATER)):
        return bool(value == defaults[key])
    if has_role(key, Role.NULL_IS_A_VALUE) and key.count(".") > 1:
        return False
    return value is None or (value == [] and not key.startswith("algo."))  # net_arch=[] is a linear policy


def _normalized(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list | tuple):
        return [_normalized(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _normalized(item) for key, item in value.items()}
    return value


def _label(job: Job) -> str:
    """A readable summary of the name, experiment, seed and overrides, such as `seed0_gamma0.98`."""
    overrides = [secrets.conceal_override(override) for override in job.overrides if override[0] != "~"]
    given = {key_of(override): override.partition("=")[2] for override in overrides}
    seed = f"seed{job.settings.seed}"
    words = [job.settings.name, given.get("experiment"), seed]
    inside = learning_settings(job.settings)
    for key in sorted(given.keys() - _NOT_IN_LABEL):
        if any(is_under(other, key) for other in inside):
            word, value = key.rpartition(".")[2].strip("_"), inside.get(key, given[key])
            shown = "x".join(map(str, value)) if isinstance(value, list) else value
            words.append(word if value is True else f"{word}{shown}")
    label = ""
    for word in map(_shell_safe, filter(None, words)):
        # A word that does not fit is left out, since a cut value would mislead. The seed always fits.
        room = _LABEL_LENGTH - len(label) - (0 if seed in label or word == seed else len(seed) + 1)
        label += f"{word}_" if 0 < len(word) <= room else ""
    return label.rstrip("_")


def _folder_name(text: str) -> str:
    return _shell_safe(text, _LABEL_LENGTH) or "run"


def _shell_safe(text: str, max_length: int | None = None) -> str:
    """Reduces `text` to one path component that needs no quotes in a shell or a Hydra override."""
    text = secrets.PLACEHOLDER.sub(r"_\1", text)
    return re.sub(r"[^A-Za-z0-9.-]+", "_", text)[:max_length].strip("._-")
