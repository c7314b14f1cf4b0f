"""A study's files and output: Optuna's journal, the table of trials, and the best trial as a config."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import optuna
from hydra.types import RunMode
from omegaconf import OmegaConf
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.study import Study
from optuna.trial import FrozenTrial, Trial, TrialState

from rlframe.config.presets import SELECTORS, options, with_current_preset
from rlframe.config.schema import Mode
from rlframe.config.secrets import is_secret
from rlframe.errors import RunError, unwritable_output_dir
from rlframe.runs import lock
from rlframe.runs.folder import RunFolder
from rlframe.sweeps.plan import Planner
from rlframe.text import format_return, plural, printable

log = logging.getLogger(__name__)
STUDY_NAME = "rlframe"


BEST_FILE = "experiment/best.yaml"
_GROUPS = ("algo", "env", "buffer")
_STATE_NAMES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


class StudyFile:
    """A study in Optuna's append-only journal file."""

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
        """The trials that an earlier command started and did not end."""
        study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        return [
            Trial(self.study, self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number))
            for trial in self.study.get_trials(states=[TrialState.RUNNING])
        ]


@contextmanager
def open_study(folder: Path, mode: Mode) -> Iterator[StudyFile]:
    """Opens or creates the study in `folder`, and locks it against other commands."""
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
    """Replaces Optuna's lock file, which survives a kill and then delays the next start by half a minute."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _drop_torn_line(file: Path) -> None:
    """Removes the half line that a kill left. Optuna would append to it, and make the file unreadable."""
    with file.open("a+b") as opened_file:
        opened_file.seek(0)
        opened_file.truncate(opened_file.read().rfind(b"\n") + 1)


def report_study(study: Study, folder: Path) -> None:
    trials = [trial for trial in study.trials if trial.state in _STATE_NAMES]
    counts = ", ".join(
        f"{n} {word}" for word, n in Counter(_STATE_NAMES[each.state] for each in trials).items()
    )
    log.info("\n".join(["", *map(trial_row, trials), "", f"{plural(len(trials), 'trial')}: {counts}"]))
    if not study.get_trials(states=[TrialState.COMPLETE]):
        raise RunError("No trial completed. Once the cause is fixed, raise hydra.sweeper.n_trials for more.")
    best, shown = study.best_trial, str(RunFolder(folder))
    score = format_return(study.best_value)
    log.info(f"Best: trial {best.number}, with {score}. Its settings: {shown}/{BEST_FILE}")
    log.info(f"  python -m rlframe --config-dir {shlex.quote(shown)} experiment=best")


def trial_row(trial: FrozenTrial) -> str:
    values = (
        f"{key}={format(value, '.4g' if isinstance(value, float) else '')}"
        for key, value in trial.params.items()
    )
    score = format_return(trial.values[0]) if trial.state == TrialState.COMPLETE else ""
    remarks = [f"      {line}" for line in (trial.user_attrs.get("remark") or "").splitlines()]
    row = f"trial {trial.number:<3} {_STATE_NAMES[trial.state]:<8} {score:>9}  {' '.join(values)}"
    return "\n".join(map(printable, [row, *remarks]))


def experiment_text(planner: Planner, overrides: Sequence[str], comment: str) -> str:
    """An experiment config for the same run as `overrides`: its config groups, and what differs from them."""
    config = planner.compose(overrides)
    values: Any = OmegaConf.to_container(config)
    hydra = values.pop("hydra")
    choices = hydra["runtime"]["choices"]
    groups: dict[str, Any] = {group: choices[group] for group in _GROUPS if choices.get(group)}
    groups["callbacks"] = [name for name in values.get("callbacks") or {} if name in options("callbacks")]
    chosen = [f"{group}={choice}".replace("'", "") for group, choice in groups.items()]
    plain = planner.loader.load_configuration("config", chosen, RunMode.RUN)
    # The preset depends on these keys, so they are set before it is applied.
    selectors = [key for key in SELECTORS if OmegaConf.select(plain, key) != OmegaConf.select(config, key)]
    for key in selectors:
        OmegaConf.update(plain, key, OmegaConf.select(config, key))
    plain = with_current_preset(plain)
    for key in selectors:  # so that they differ, and the file sets them
        OmegaConf.update(plain, key, None)

    changed = _difference(values, OmegaConf.to_container(plain))
    changed.pop("output_dir", None)
    job = hydra["job"]
    env_set = {  # text may be a secret, so the file takes it from the shell
        name: f"${{oc.env:{name}}}" if is_secret(str(value)) and "${" not in value else value
        for name, value in job["env_set"].items()
        if name not in job["env_copy"]
    }
    if env_set:
        changed["hydra"] = {"job": {"env_set": env_set}}
    defaults = [{f"override /{group}": choice} for group, choice in groups.items()]
    return f"# @package _global_\n# {comment}\n{OmegaConf.to_yaml({'defaults': defaults} | changed)}"


def _difference(values: dict[str, Any], plain: Any) -> dict[str, Any]:
    """The nested entries of `values` that `plain` lacks or has otherwise."""
    changed = {}
    for key, value in values.items():
        if key not in plain or value != plain[key]:
            is_section = isinstance(value, dict) and isinstance(plain.get(key), dict)
            changed[key] = _difference(value, plain[key]) if is_section else value
    return changed
