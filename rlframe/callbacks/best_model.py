"""Keeping the best model with its own statistics.

best/ on disk is the only record. A resume may go back to before it was found; the ranking does not
depend on the order of offers, so the run ends with the same best either way.
"""

import json
import logging
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np

from rlframe.algos.pace import multiples_between
from rlframe.callbacks.scoring import Scorer, Scores
from rlframe.config.schema import BestModelSettings, Settings
from rlframe.runs import store
from rlframe.state.model import refuse_if_diverged
from rlframe.state.policy_files import read_policy, write_policy
from rlframe.state.rng import preserving_generators
from rlframe.state.snapshot import LiveRun

log = logging.getLogger(__name__)

RECORD = "best.json"


class BestModel:
    def __init__(self, run: LiveRun, settings: BestModelSettings) -> None:
        self._run, self._settings, self._folder = run, settings, run.folder.best
        self._looked_at = run.model.num_timesteps
        self.record = self._read_record()

    def at_boundary(self, step: int, is_last: bool) -> None:
        """Ranks by the rolling training return, if that is the source."""
        settings = self._settings
        if settings.source != "train" or not (
            is_last or multiples_between(settings.every, self._looked_at, step)
        ):
            return
        self._looked_at = step
        returns = self._run.history.recent_returns
        # Until the window is full, one lucky episode would set a mark that no later mean could pass.
        if len(returns) == settings.window or (is_last and returns):
            refuse_if_diverged(self._run.model)
            record = {"mean_return": float(np.mean(returns)), "episodes": len(returns)}
            self._offer({"step": step, **record, "source": "train", "proxy": True})

    def offer_scores(self, scores: Scores) -> None:
        self._offer(self._record_of(self._run.model.num_timesteps, scores))

    def rescore_if_stale(self, scorer: Scorer, each_step: Callable[[], None]) -> None:
        """Scores made under other evaluation settings do not compare with the ones to come."""
        run, old = self._run, self.record
        if old is None or old.get("scored_with") == _scoring_settings(run.settings):
            return
        with preserving_generators(run.model):
            scores = scorer.score(*read_policy(self._folder, run.settings, str(run.model.device)), each_step)
        self.record = self._record_of(old["step"], scores)
        with store.committing(self._folder, step=old["step"]) as staging:
            shutil.copytree(self._folder, staging, dirs_exist_ok=True, ignore=lambda *_: [store.MANIFEST])
            (staging / RECORD).write_text(json.dumps(self.record, indent=2))
        log.info(
            f"The evaluation settings have changed, so the best model was scored again: "
            f"{scores.mean_return:.1f}, from {old['mean_return']:.1f}."
        )

    def _offer(self, record: dict[str, Any]) -> None:
        if self.record is None or _rank(record) > _rank(self.record):
            with store.committing(self._folder, step=record["step"]) as staging:
                write_policy(staging, self._run.model)
                (staging / RECORD).write_text(json.dumps(record, indent=2))
            self.record = record

    def _record_of(self, step: int, scores: Scores) -> dict[str, Any]:
        return {
            "step": step,
            "mean_return": scores.mean_return,
            "std_return": float(np.std(scores.returns)),
            "success_rate": scores.success_rate,
            "episodes": len(scores.returns),
            "source": "eval",
            "proxy": False,
            "scored_with": _scoring_settings(self._run.settings),
        }

    def _read_record(self) -> dict[str, Any] | None:
        if not self._folder.exists():
            return None
        try:
            store.verify(self._folder)
        except store.DamagedError as error:
            aside = self._folder.with_name("best.damaged")
            store.discard(aside)
            log.warning(
                f"{error}. It is now in {self._folder.rename(aside).name}/, and the search starts again."
            )
            return None
        return dict(json.loads((self._folder / RECORD).read_bytes()))


def _rank(record: dict[str, Any]) -> tuple[float, int]:
    """Of two models that both reach a task's ceiling, the one trained for longer is the safer."""
    return record["mean_return"], record["step"]


def _scoring_settings(settings: Settings) -> dict[str, Any]:
    assert settings.callbacks.eval is not None
    return settings.callbacks.eval.model_dump(exclude={"every"}) | {"env_kwargs": settings.env.eval_kwargs}
