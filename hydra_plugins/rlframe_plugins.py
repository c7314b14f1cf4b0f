"""The sweepers and launchers that Hydra discovers.

Every Hydra application imports this module, so each class imports rlframe only when it is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import DictConfig


class _Plugin:
    def __init__(self, **options: Any) -> None:
        """The options are validated later, from the config, so that an error can name its key."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._setup = hydra_context, task_function, config


class GridSweeper(_Plugin, Sweeper):
    """hydra/sweeper=grid: trains every combination, except runs that are finished, running or queued."""

    def sweep(self, arguments: list[str]) -> None:
        from rlframe.sweeps.grid import sweep_grid

        sweep_grid(*self._setup, arguments)


class OptunaSweeper(_Plugin, Sweeper):
    """hydra/sweeper=optuna: a study that resumes, and prunes weak trials."""

    def sweep(self, arguments: list[str]) -> None:
        from rlframe.config.targets import require_extra

        require_extra("optuna", ["optuna"], "hydra/sweeper=optuna")
        from rlframe.sweeps.optuna.tuner import Tuner

        Tuner(*self._setup, arguments).run()


@dataclass
class SlurmOptions(SlurmQueueConf):
    runs_per_job: int = 1


ConfigStore.instance().store("slurm", SlurmOptions, "hydra/launcher/base", "hydra.launcher", "rlframe")


class SlurmLauncher(_Plugin, Launcher):
    """hydra/launcher=slurm: a job array whose jobs save and requeue themselves."""

    cluster = "slurm"

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from rlframe.sweeps.slurm import Submitit

        return Submitit(self.cluster, *self._setup).launch(job_overrides, initial_job_idx)


class SubmititLocalLauncher(SlurmLauncher):
    """hydra/launcher=submitit_local: submitit's jobs on this machine, all at once."""

    cluster = "local"


class ProjectConfigs(SearchPathPlugin):
    """Adds ./conf for a script whose config_path is rlframe's. Other applications are left alone."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if Path("conf").is_dir() and any(
            each.path == "pkg://rlframe.conf" for each in search_path.get_path()
        ):
            search_path.append("project", f"file://{Path('conf').resolve()}")
