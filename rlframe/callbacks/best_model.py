"""Offering the model to the ranking, with its own statistics, each time it has a score."""

import logging
from collections.abc import Callable

import numpy as np

from rlframe.algos.pace import multiples_between
from rlframe.callbacks.ranking import Record, Shelf, record_of, scoring_settings
from rlframe.callbacks.scoring import Scorer, Scores
from rlframe.config.schema import BestModelSettings
from rlframe.state.model import refuse_if_diverged
from rlframe.state.policy_files import read_policy, write_policy
from rlframe.state.rng import preserving_generators
from rlframe.state.snapshot import LiveRun
from rlframe.text import format_return

log = logging.getLogger(__name__)


class BestModel:
    def __init__(self, run: LiveRun, settings: BestModelSettings) -> None:
        self._run, self._settings = run, settings
        self._looked_at = run.model.num_timesteps
        self._shelf = Shelf(run.folder, settings)
        self._shelf.open()

    @property
    def record(self) -> Record | None:
        return self._shelf.best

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
        self._offer(record_of(self._run.model.num_timesteps, scores, self._run.settings))

    def rescore_if_stale(self, scorer: Scorer, each_step: Callable[[], None]) -> None:
        """Scores made under other evaluation settings do not compare with the ones to come."""
        run = self._run
        for path, old in list(self._shelf.records.items()):
            if old.get("scored_with") == scoring_settings(run.settings):
                continue
            with preserving_generators(run.model):
                scores = scorer.score(*read_policy(path, run.settings, str(run.model.device)), each_step)
            self._shelf.copy_in(path, path, record_of(old["step"], scores, run.settings))
            log.info(
                f"The evaluation settings have changed, so {path.relative_to(run.folder.path)} was scored "
                f"again: {format_return(scores.mean_return)}, from {format_return(old['mean_return'])}."
            )
        self._shelf.settle()

    def _offer(self, record: Record) -> None:
        self._shelf.offer(record, lambda folder: write_policy(folder, self._run.model))
