"""The best policies on disk: best/, and with `keep` above 1 the k best in top/<step>/.

The folders are the only record. A resume may go back to before one was found; the ranking does not
depend on the order of offers, so the run ends with the same ones either way.
"""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlframe.callbacks.scoring import Scores
from rlframe.config.schema import BestModelSettings, Settings
from rlframe.errors import RunError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.state.policy_files import MODEL, SPACES, STATISTICS, TOP

log = logging.getLogger(__name__)

RECORD = "best.json"
Record = dict[str, Any]


def scoring_settings(settings: Settings) -> dict[str, Any]:
    assert settings.callbacks.eval is not None
    return settings.callbacks.eval.model_dump(exclude={"every"}) | {"env_kwargs": settings.env.eval_kwargs}


def record_of(step: int, scores: Scores, settings: Settings) -> Record:
    return {
        "step": step,
        "mean_return": scores.mean_return,
        "std_return": float(np.std(scores.returns)),
        "success_rate": scores.success_rate,
        "episodes": len(scores.returns),
        "source": "eval",
        "proxy": False,
        "scored_with": scoring_settings(settings),
    }


class Shelf:
    def __init__(self, folder: RunFolder, settings: BestModelSettings) -> None:
        self._best, self._top, self._settings = folder.best, folder.path / TOP, settings
        self.records: dict[Path, Record] = {}

    @property
    def best(self) -> Record | None:
        return self.records.get(self._best)

    def open(self) -> None:
        """Reads what is there. Only the holder of the run's lock may call it."""
        store.clean_up(self._top)
        for path in [*self._best.parent.glob(self._best.name), *sorted(self._top.glob("[0-9]*"))]:
            try:
                store.verify(path)
                self.records[path] = json.loads((path / RECORD).read_bytes())
            except store.DamagedError as error:
                aside = self._best.with_name("best.damaged")
                store.discard(aside)
                log.warning(f"{error}. It is now in {path.rename(aside).name}/, and out of the ranking.")

    def rank(self, record: Record) -> tuple[float, ...]:
        """Of two models that both reach a task's ceiling, the one trained for longer is the safer."""
        if self._settings.metric == "return":
            return record["mean_return"], record["step"]
        if record.get("success_rate") is None:
            raise RunError(
                "callbacks.best_model.metric=success_rate, but the env's last info has no is_success. "
                "Add it there, or set callbacks.best_model.metric=return."
            )
        return record["success_rate"], record["mean_return"], record["step"]

    def offer(self, record: Record, write: Callable[[Path], None]) -> None:
        """`write` puts the policy's files into a folder."""
        rank, place = self.rank(record), self._top / str(record["step"])
        better = sum(self.rank(self.records[path]) > rank for path in self._runners() if path != place)
        if self._settings.keep > 1 and better < self._settings.keep:
            self._commit(place, record, write)
        if self.best is None or rank > self.rank(self.best):
            self._commit(self._best, record, write)
        self._trim()

    def copy_in(self, source: Path, target: Path, record: Record) -> None:
        def copy(staging: Path) -> None:
            for name in (MODEL, STATISTICS, SPACES):
                if (source / name).exists():
                    shutil.copyfile(source / name, staging / name)

        self._commit(target, record, copy)

    def promote(self, source: Path, record: Record) -> None:
        """The model that this displaces stays in top/: there may be no other copy of it."""
        self.open()
        if self.best and self.best["step"] != record["step"]:
            self.copy_in(self._best, self._top / str(self.best["step"]), self.best)
        self.copy_in(source, self._best, record)

    def settle(self) -> None:
        """Puts the right one in best/, after a change of scores or of the metric."""
        if runners := self._runners():
            record = self.records[runners[0]]
            if self.best is None or self.rank(record) > self.rank(self.best):
                self.copy_in(runners[0], self._best, record)

    def _runners(self) -> list[Path]:
        """Best first."""
        paths = (path for path in self.records if path != self._best)
        return sorted(paths, key=lambda path: self.rank(self.records[path]), reverse=True)

    def _trim(self) -> None:
        for path in self._runners()[self._settings.keep :]:
            store.discard(path)
            del self.records[path]

    def _commit(self, target: Path, record: Record, write: Callable[[Path], None]) -> None:
        with store.committing(target, step=record["step"]) as staging:
            write(staging)
            (staging / RECORD).write_text(json.dumps(record, indent=2))
        self.records[target] = record
