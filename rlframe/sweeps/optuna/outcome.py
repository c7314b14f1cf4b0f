"""What a study tells the user about its trials."""

import logging
import shlex
from collections import Counter
from pathlib import Path

from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from rlframe.errors import RunError
from rlframe.runs.folder import RunFolder
from rlframe.text import format_return, plural, printable

log = logging.getLogger(__name__)

BEST_FILE = "experiment/best.yaml"
_WORDS = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def conclude(study: Study, folder: Path) -> None:
    trials = [trial for trial in study.trials if trial.state in _WORDS]
    counts = ", ".join(f"{n} {word}" for word, n in Counter(_WORDS[each.state] for each in trials).items())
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
    row = f"trial {trial.number:<3} {_WORDS[trial.state]:<8} {score:>9}  {' '.join(values)}"
    return "\n".join(map(printable, [row, *remarks]))
