"""Handing stored runs to the Hydra launcher that the user chose."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import cast
from unittest.mock import patch

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from rlframe.config.schema import Settings
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder
from rlframe.sweeps.task import STOP_FILE, Judge, StoredRuns, Task
from rlframe.system.resources import usable_cpus
from rlframe.system.signals import StopRequest

log = logging.getLogger(__name__)


class Launch:
    """Through any launcher that blocks until its jobs have ended. As it is, this serves `basic`."""

    runs_here = True
    keeps_logs = False

    def __init__(self, master: DictConfig) -> None:
        self._config = copy.deepcopy(master)
        OmegaConf.set_readonly(self._config.hydra, False)
        self._options = self._config.hydra.launcher

    def parallel_jobs(self, runs: Sequence[Settings]) -> int:
        """How many of these runs it makes sense to start together."""
        return 1

    def sweep_folder(self, output_dir: Path) -> Path:
        """Where each launch makes a folder of its own."""
        chosen = self._config.hydra.sweep.dir
        return output_dir / ".sweeps" if chosen == "auto" else Path(chosen).expanduser().absolute()

    def start(
        self, runs: dict[RunFolder, Settings], sweep: Path, stop: StopRequest, judge: Judge | None
    ) -> None:
        """Returns when the jobs have ended, or when SLURM has them."""
        self._launch(list(runs), Task(sweep, os.getpid(), judge))

    def close(self) -> None:
        """Ends what the launcher keeps alive between one start and the next."""

    def _launch(self, folders: Sequence[RunFolder], task: Task) -> None:
        config = copy.deepcopy(self._config)
        with open_dict(config):
            config.hydra.sweep.dir, config.hydra.sweep.subdir = str(task.sweep).replace("${", r"\${"), "."
        context = HydraContext(cast(ConfigLoader, StoredRuns()), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        for result in launcher.launch(list(map(StoredRuns.overrides_for, folders)), initial_job_idx=0):
            result.return_value  # noqa: B018 - raises what the task raised, which would be a bug in it


class PoolLaunch(Launch):
    def __init__(self, master: DictConfig) -> None:
        super().__init__(master)
        self._wanted: int = self._options.n_jobs
        self._has_pool = False
        if self._wanted == 0:
            raise UsageError("hydra.launcher.n_jobs=0 would run nothing. Give a number, or -1 for all cores.")

    def parallel_jobs(self, runs: Sequence[Settings]) -> int:
        if self._wanted > 0:
            return self._wanted
        return max(1, (usable_cpus() + 1 + self._wanted) // most_cpus(runs))  # joblib's -2 spares a core

    def start(
        self, runs: dict[RunFolder, Settings], sweep: Path, stop: StopRequest, judge: Judge | None
    ) -> None:
        settings = list(runs.values())
        self._options.n_jobs = parallel = min(len(runs), self.parallel_jobs(settings))
        task = Task(sweep, os.getpid(), judge, share_of_cpus(settings, parallel), in_pool=True)
        self._has_pool |= parallel > 1
        with passing_on_signals(stop, sweep):
            try:
                self._launch(list(runs), task)
            except BrokenExecutor:
                if not stop.interruption:  # which may have caught a worker as it started
                    log.warning("A worker of the pool was killed, and joblib has stopped the others.")

    def close(self) -> None:
        if self._has_pool:  # whose idle workers would hold up a forked submitter's exit for minutes
            from joblib.externals.loky import get_reusable_executor

            get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def most_cpus(runs: Sequence[Settings]) -> int:
    """A trainer waits while its workers step, so a run needs the larger of the two counts, not their sum."""
    counts = (count for run in runs for count in (run.threads, run.env.workers))
    return max([1, *(count for count in counts if isinstance(count, int))])


def share_of_cpus(runs: Sequence[Settings], parallel: int) -> int:
    cpus, wanted = usable_cpus(), parallel * most_cpus(runs)
    if parallel > 1 and wanted > cpus:
        log.warning(
            f"{parallel} jobs at once need {wanted} CPUs, and there are {cpus}. "
            "hydra/launcher=local without n_jobs starts only as many as fit."
        )
    return max(1, cpus // parallel)


@contextmanager
def passing_on_signals(stop: StopRequest, sweep: Path) -> Iterator[None]:
    """A signal to the submitter alone must stop the jobs too, and the launcher hides their processes."""
    with patch.object(stop, "on_signal", (sweep / STOP_FILE).touch):
        stop.check()
        yield
