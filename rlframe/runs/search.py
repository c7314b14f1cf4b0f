"""Finding the runs under a folder."""

import logging
import os
from pathlib import Path

from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder

log = logging.getLogger(__name__)

# A config.yaml alone may be any Hydra application's.
_BESIDE_A_CONFIG = {".lock", "provenance.json", "final"}


def find_runs(root: str | os.PathLike[str]) -> list[RunFolder]:
    """`root` itself if it is a run. Folders whose names start with a dot are left out."""
    top = Path(root).expanduser()
    if not top.is_dir():
        raise UsageError(f"{top} is not a folder. Name the output_dir of the runs, or a folder in it.")
    found, seen = [], set()
    for parent, folders, files in os.walk(top, onerror=_warn, followlinks=True):
        names, facts = {*folders, *files}, Path(parent).stat()
        is_new = (facts.st_dev, facts.st_ino) not in seen  # links may lead to one place twice
        seen.add((facts.st_dev, facts.st_ino))
        is_run = "status.json" in names or ("config.yaml" in names and bool(names & _BESIDE_A_CONFIG))
        if is_run and is_new:
            found.append(RunFolder(parent))
        folders[:] = sorted(name for name in folders if name[0] != ".") if is_new and not is_run else []
    return found


def _warn(error: OSError) -> None:
    log.warning(f"Cannot look into {error.filename}: {error.strerror}.")
