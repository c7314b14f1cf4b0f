"""Finding out which runs were trials of a tuning study, without importing Optuna.

A study picks its winner for a high score, so that score is biased upward and must not count as a fresh seed.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rlframe.runs import store
from rlframe.runs.folder import RunFolder

TRIAL_FILE = "trial.txt"
"""Names the study in a trial's folder, so that a report recognises the trial even in a copy."""


def find_trials(folders: Sequence[RunFolder]) -> set[Path]:
    """The folders that hold a trial, or a copy of one under another name or output_dir."""
    parents = {parent for folder in folders for parent in folder.path.parents}
    studies = [study for parent in parents for study in parent.glob("studies/*/")]
    trials = [path for study in studies for path in runs_of_study(study)]
    trials += [folder.path for folder in folders if (folder.path / TRIAL_FILE).exists()]
    hashes = set(map(_hash_in_name, trials))
    return {folder.path for folder in folders if _hash_in_name(folder.path) in hashes}


def runs_of_study(study: Path) -> list[Path]:
    """The folders of a study's runs, relative to output_dir, as Optuna's journal lists them."""
    runs = []
    for line in (store.read_if_there(study / "journal.log") or b"").splitlines():
        with suppress(ValueError):  # a kill may leave half a line
            runs += json.loads(line).get("user_attr", {}).get("runs", [])
    return list(map(Path, runs))


def _hash_in_name(folder: Path) -> str:
    match = re.search(r"-([0-9a-f]{12}(\.v\d+)?)", folder.name)
    return match[1] if match else str(folder)
