"""A study's storage: Optuna's append-only file, which one process at a time writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import Trial, TrialState

from rlframe.config.schema import Mode
from rlframe.errors import RunError, unwritable_output_dir
from rlframe.runs import lock

STUDY_NAME = "rlframe"


class StudyFile:
    def __init__(self, file: Path, mode: Mode) -> None:
        _drop_torn_line(file)
        try:
            self._storage = JournalStorage(JournalFileBackend(str(file), _AlreadyLocked(str(file))))
            self.study = optuna.create_study(
                storage=self._storage,
                study_name=STUDY_NAME,
                direction="maximize" if mode == "max" else "minimize",
                load_if_exists=True,
            )
        except (ValueError, KeyError, TypeError):
            raise RunError(
                f"{file} is damaged. Move it away and repeat the command: "
                "a new study reuses any finished run that it asks for again."
            ) from None

    def unfinished(self) -> list[Trial]:
        study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        return [
            Trial(self.study, self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number))
            for trial in self.study.get_trials(states=[TrialState.RUNNING])
        ]


@contextmanager
def opened(folder: Path, mode: Mode) -> Iterator[StudyFile]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.holding(folder / ".lock"))
        except lock.RunHeldError:
            raise RunError(
                f"The study in {folder} is in use by {lock.holder(folder / '.lock')}. "
                "Wait for it or stop it; hydra.sweeper.n_jobs runs more trials at once."
            ) from None
        except OSError as error:
            raise unwritable_output_dir(error) from None
        yield StudyFile(folder / "journal.log", mode)


class _AlreadyLocked(JournalFileOpenLock):
    """Optuna's lock is a file, which outlives a kill and would stall the next start for half a minute."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_torn_line(file: Path) -> None:
    """Optuna would append to the half line that a kill left, and never read the file again."""
    with file.open("a+b") as opened_file:
        opened_file.seek(0)
        opened_file.truncate(opened_file.read().rfind(b"\n") + 1)
