"""The folder of one run, what is in it, and finding such folders."""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlframe.config import python_objects, secrets
from rlframe.config.interpolation import relocated
from rlframe.config.job import Job
from rlframe.config.limits import check_yaml_file
from rlframe.config.schema import Settings
from rlframe.errors import UsageError, unwritable_output_dir
from rlframe.runs import lock, migrations, store
from rlframe.runs.identity import as_stored_in, find_by_id, hash_of, holds_a_run, id_in, run_id
from rlframe.runs.inputs.record import Record
from rlframe.runs.status import Status
from rlframe.runs.store import DamagedError

log = logging.getLogger(__name__)

MODEL, STATISTICS, SPACES = "model.zip", "vecnormalize.pkl", "spaces.pkl"
"""The files of a policy, as in best/, final/ and each checkpoint."""

REPRODUCED = ".reproduced"

# A config.yaml alone may be any Hydra application's.
_BESIDE_A_CONFIG = {".lock", "provenance.json", "final"}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_file = self.path / "config.yaml"
        self.status_file = self.path / "status.json"
        self.provenance_file = self.path / "provenance.json"
        self.inputs_file = self.path / "inputs.jsonl"
        self.code = self.path / "code"
        self.log_file = self.path / "train.log"
        self.evaluations_file = self.path / "evaluations.npz"
        self.lock_file = self.path / ".lock"
        self.queue_file = self.path / ".ticket"
        self.env_file = self.path / "env.pkl"
        self.hydra = self.path / ".hydra"
        self.checkpoints = self.path / "checkpoints"
        self.buffer = self.path / "buffer"
        self.blobs = self.path / "blobs"
        self.journal = self.path / "journal"
        self.digests_file = self.path / "digests.txt"
        self.damaged = self.path / "damaged"
        self.best = self.path / "best"
        self.displaced = self.path / "displaced"
        self.final = self.path / "final"

    def __str__(self) -> str:
        with suppress(ValueError):
            return str(self.path.relative_to(Path.cwd()))
        return str(self.path)

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        return sorted(int(path.name) for path in store.entries(self.checkpoints) if path.name.isdecimal())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    @store.retrying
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
            store.retrying(check_yaml_file)(self.config_file)
            values = yaml.load(store.read_bytes(self.config_file), yaml.CSafeLoader)
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{self} is not a run folder: it has no config.yaml.") from None
        except yaml.YAMLError:
            raise DamagedError(f"{self.config_file} is damaged. The run's command writes it anew.") from None
        status = None
        with suppress(DamagedError):
            status = self.read_status()  # first, since a newer format explains any key that is unknown here
        settings = Settings.from_dict(migrations.upgrade_settings(values))
        if status and hash_of(status.id) != run_id(settings):
            raise UsageError(
                f"{self.config_file} no longer holds the settings of this run. Undo the edit, or repeat "
                "the run's command; other settings make another run."
            )
        secrets.mark_public(settings.output_dir)
        if secrets.PLACEHOLDER.search(str(values)):
            with suppress(UsageError, OSError):
                self.read_env_set()  # a secret may have come from there
        python_objects.offer_pickled_env(settings.env.id, self.env_file)
        return relocated(settings, self.path, project_too=True)

    def write_settings(self, settings: Settings) -> None:
        if env := python_objects.pickled_env(settings.env.id):
            store.write_atomically(self.env_file, env)
        values = relocated(as_stored_in(self.path, settings), self.path).to_dict() | {"restart": False}
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        store.write_atomically(self.config_file, text.encode())

    def read_inputs(self) -> Record:
        if (text := store.read_if_there(self.inputs_file)) is None:
            return migrations.inputs_from_provenance(self)
        record = Record()
        record.apply_text(text)
        return record

    def copy_settings_to(self, model: Path) -> None:
        """So that a copy of that folder can be loaded and evaluated on its own."""
        for file in (self.config_file, self.env_file):
            if content := store.read_if_there(file):
                (model / file.name).write_bytes(content)

    @store.retrying
    def write_hydra_files(self, job: Job) -> None:
        """.hydra/, as Hydra writes it, unless the user has set hydra.output_subdir=null.

        It is the one place that holds the text of hydra.job.env_set, and then only its owner can read it.
        """
        config = dict(job.composed or {})
        hydra = config.pop("hydra", None)
        if not hydra or hydra["output_subdir"] is None:
            return
        hydra = hydra | {"runtime": hydra["runtime"] | {"output_dir": str(self.path).replace("${", r"\${")}}
        env_set = {
            name: value
            for name, value in hydra["job"]["env_set"].items()
            if name not in hydra["job"]["env_copy"]
        }
        hydra["job"] = hydra["job"] | {"env_set": env_set}
        is_private = secrets.has_secrets(env_set.values())
        self.hydra.mkdir(exist_ok=True)
        if is_private:
            self.hydra.chmod(0o700)
        files = {"config": config, "hydra": {"hydra": hydra}, "overrides": hydra["overrides"]["task"]}
        for name, content in files.items():
            store.write_atomically(self.hydra / f"{name}.yaml", OmegaConf.to_yaml(content).encode())
            if is_private:  # for a copy of the file
                (self.hydra / f"{name}.yaml").chmod(0o600)

    def read_env_set(self) -> dict[str, str]:
        """The hydra.job.env_set of the run's latest command. What it took through env_copy is left out."""
        try:
            text = "".join((self.hydra / name).read_text("utf-8") for name in ("config.yaml", "hydra.yaml"))
            if "env_set: {}" in text and "env_copy: []" in text:
                return {}
            hydra = OmegaConf.create(text.replace("${hydra:..", "${").replace("${hydra:", "${hydra.")).hydra
            hydra.runtime.cwd, hydra.runtime.output_dir = str(Path.cwd()), str(self.path)
            copied = {name: os.environ.get(name, "") for name in hydra.job.env_copy}
            env_set = {name: str(value) for name, value in hydra.job.env_set.items() if name not in copied}
        except FileNotFoundError:
            return {}
        except PermissionError:
            raise UsageError(
                f"{self} needs the variables of its hydra.job.env_set, which only its owner can read. "
                f"Ask them to share {self.hydra}, or set the variables and use a copy of best/ or final/."
            ) from None
        except (OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError):
            raise UsageError(
                f"Cannot read hydra.job.env_set in {self.hydra}. Repeat the run's command."
            ) from None
        secrets.remember(env_set | copied)
        return env_set

    def holder(self) -> str | None:
        return lock.holder(self.lock_file)

    @property
    def exists(self) -> bool:
        return holds_a_run(self.path)

    def under_another_label(self) -> "RunFolder | None":
        """This same run, if another command has made its folder since this one was named."""
        identity = id_in(self.path.name)
        found = find_by_id(self.path.parent, identity) if identity and not self.exists else None
        return RunFolder(found) if found else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder if need be and holds its lock. Bad input leaves no new folder behind."""
        is_new = not self.exists
        with leaving_no_empty_folder(self.path):
            try:
                self._create() if is_new else store.retrying(self.lock_file.open)("a").close()
            except OSError as error:
                raise unwritable_output_dir(error) from None
            doomed = None
            try:
                with lock.holding(self.lock_file):
                    try:
                        yield
                    except UsageError:
                        if is_new and not self.checkpoint_steps():
                            doomed = self.path.rename(self.path.with_name(f".{token_hex(4)}.tmp"))
                        raise
            finally:
                if doomed:  # only now, since NFS would keep the open lock file
                    shutil.rmtree(doomed, ignore_errors=True)

    def _create(self) -> None:
        """Under a lock on the hash, since two commands may have chosen two labels for it."""
        self.path.mkdir(parents=True, exist_ok=True)
        naming = self.path.with_name(f".{id_in(self.path.name) or self.path.name[-12:]}.lock")
        with lock.holding(naming):
            try:
                if other := self.under_another_label():
                    raise lock.RunHeldError(f"Another command has just started this run, as {other}.")
                self.lock_file.touch()
            finally:
                naming.unlink(missing_ok=True)  # whoever still waits for this file will find the folder

    def clean_up(self) -> None:
        for parent in (self.path, self.checkpoints, self.hydra):
            store.clean_up(parent)

    def set_aside(self) -> Path:
        """Renames the run to <its name>.old<N>, where no command finds it by its settings."""
        names = (self.path.with_name(f"{self.path.name}.old{number}") for number in itertools.count(1))
        with self.claimed():
            return self.path.rename(next(path for path in names if not path.exists()))

    @property
    def is_a_copied_model(self) -> bool:
        return all((self.path / name).is_file() for name in (MODEL, store.MANIFEST, "config.yaml"))

    @property
    def is_set_aside(self) -> bool:
        return self.why_set_aside is not None

    @property
    def why_set_aside(self) -> str | None:
        """No command finds such a folder by its settings, and no report counts it."""
        if re.search(rf"{re.escape(REPRODUCED)}\d+$", self.path.name):
            return "made by `reproduce`"
        return "set aside when the run started again" if re.search(r"\.old\d+$", self.path.name) else None


@contextmanager
def leaving_no_empty_folder(path: Path) -> Iterator[None]:
    """Afterwards removes `path` and those of its parents that are new, if they are empty."""
    new = list(itertools.takewhile(lambda each: not os.path.lexists(each), [path, *path.parents]))
    try:
        yield
    finally:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()


def run_and_model(path: str | os.PathLike[str]) -> tuple[RunFolder, str | None]:
    """For RUN/best, RUN/checkpoints/500 and the model.zip in either, the run and that model's name."""
    folder = RunFolder(path).path
    folder = folder.parent if folder.name == MODEL and folder.is_file() else folder
    run = RunFolder(folder.parent.parent if folder.name.isdecimal() else folder.parent)
    is_its_own = folder.name.isdecimal() or folder in (run.best, run.final)
    if is_its_own and (folder / MODEL).is_file() and run.status_file.is_file():
        return run, folder.name
    return RunFolder(folder), None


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
