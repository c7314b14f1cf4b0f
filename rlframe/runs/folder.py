"""The folder of one run, what is in it, and finding such folders."""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from rlframe.config.schema import Settings
from rlframe.errors import UsageError, unwritable_output_dir
from rlframe.runs import lock, store
from rlframe.runs.identity import run_id
from rlframe.runs.status import Status
from rlframe.runs.store import DamagedError


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.status_file = self.path / "status.json"
        self.provenance_file = self.path / "provenance.json"
        self.log_file = self.path / "train.log"
        self.lock_file = self.path / ".lock"
        self.queue_file = self.path / ".ticket"
        self.checkpoints = self.path / "checkpoints"
        self.buffer = self.path / "buffer"
        self.best = self.path / "best"
        self.final = self.path / "final"

    def __str__(self) -> str:
        with suppress(ValueError):
            return str(self.path.relative_to(Path.cwd()))
        return str(self.path)

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def read_status(self) -> Status | None:
        """None for a run that has not started. `final/` keeps a copy, in case status.json is lost."""
        try:
            return Status.read(self.status_file)
        except DamagedError:
            if self.final.is_dir():
                return Status.model_validate(store.read_manifest(self.final)["status"])
            if self.status_file.exists():
                raise
            return None

    def read_settings(self) -> Settings:
        try:
            values = yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader)
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{self} is not a run folder: it has no config.yaml.") from None
        except yaml.YAMLError:
            raise DamagedError(f"{self.config_file} is damaged. The run's command writes it anew.") from None
        status = None
        with suppress(DamagedError):
            status = self.read_status()  # first, since a newer format explains any key that is unknown here
        settings = Settings.from_dict(values)
        if status and status.id != run_id(settings):
            raise UsageError(
                f"{self.config_file} no longer holds the settings of this run. Undo the edit, or repeat "
                "the run's command; other settings make another run."
            )
        return settings

    def write_settings(self, settings: Settings) -> None:
        values = settings.to_dict() | {"restart": False}
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        store.write_atomically(self.config_file, text.encode())

    def holder(self) -> str | None:
        return lock.holder(self.lock_file)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder if need be and holds its lock. Bad input leaves no new folder behind."""
        with suppress(OSError):  # mkdir explains
            created = list(
                itertools.takewhile(lambda path: not path.exists(), [self.path, *self.path.parents])
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock_file.open("a").close()
        except OSError as error:
            raise unwritable_output_dir(error) from None
        with lock.holding(self.lock_file):
            try:
                yield
            except UsageError:
                if created and not self.checkpoint_steps():
                    shutil.rmtree(self.path)
                    with suppress(OSError):  # another run may have moved in
                        for parent in created[1:]:
                            parent.rmdir()
                raise

    def clean_up(self) -> None:
        store.clean_up(self.path)
        store.clean_up(self.checkpoints)

    def set_aside(self) -> Path:
        """Renames the run to <its name>.old<N>, where no command finds it by its settings."""
        names = (self.path.with_name(f"{self.path.name}.old{number}") for number in itertools.count(1))
        with self.claimed():
            return self.path.rename(next(path for path in names if not path.exists()))

    @property
    def is_set_aside(self) -> bool:
        return re.search(r"\.old\d+$", self.path.name) is not None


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
