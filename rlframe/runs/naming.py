"""Where a run lives: <output_dir>/<env id>/<algo>/<readable label>-<hash>."""

import re
from pathlib import Path

from rlframe.config.job import Job
from rlframe.config.nested import is_under
from rlframe.runs.identity import learning_settings, run_id

_LABEL_LENGTH = 70
_SHOWN_ELSEWHERE = ("name", "seed", "env", "env.id", "algo", "algo.name", "buffer", "callbacks")


def path_for(job: Job) -> Path:
    """The hash alone decides: the label is that of the first command to ask for this run."""
    settings, identity = job.settings, run_id(job.settings)
    parent = Path(settings.output_dir) / _folder_name(settings.env.id) / _folder_name(settings.algo.name)
    existing = sorted(parent.glob(f"*-{identity}"))
    return existing[0] if existing else parent / f"{_label(job)}-{identity}"


def _label(job: Job) -> str:
    given = dict(override.lstrip("+").partition("=")[::2] for override in job.overrides)
    words = [job.settings.name, given.get("experiment"), f"seed{job.settings.seed}"]
    inside = learning_settings(job.settings)
    for key in sorted(given.keys() - _SHOWN_ELSEWHERE):
        if any(is_under(other, key) for other in inside):
            word, value = key.rpartition(".")[2].strip("_"), inside.get(key, given[key])
            shown = "x".join(map(str, value)) if isinstance(value, list) else value
            words.append(word if value is True else f"{word}{shown}")
    return _folder_name("_".join(word for word in words if word))


def _folder_name(text: str) -> str:
    """One level, and nothing that a shell or a Hydra override would need quoted."""
    return re.sub(r"[^A-Za-z0-9.-]+", "_", text)[:_LABEL_LENGTH].strip("._-") or "run"
