"""What happens at a boundary, and in which order."""

from rlframe.callbacks.best_model import BestModel
from rlframe.callbacks.checkpoint import Checkpointer
from rlframe.callbacks.early_stop import EarlyStop
from rlframe.callbacks.evaluation import Evaluation
from rlframe.callbacks.observer import Observer
from rlframe.callbacks.scalars import Scalars
from rlframe.checkpoint.checkpoint import LiveRun
from rlframe.errors import Interrupted
from rlframe.policy.evaluate import Scorer
from rlframe.runs.status import OnProgress, Status
from rlframe.system.signals import StopRequest
from rlframe.training.progress import Progress


class Observers:
    def __init__(
        self,
        run: LiveRun,
        scorer: Scorer | None,
        status: Status,
        stop: StopRequest,
        on_progress: OnProgress,
    ) -> None:
        self._run, self._stop = run, stop
        settings = run.settings.callbacks
        best = BestModel(run, settings.best_model) if settings.best_model else None
        evaluation = (
            Evaluation(run, settings.eval.every, scorer, stop.check) if settings.eval and scorer else None
        )
        early_stop = EarlyStop(run, settings.early_stop) if settings.early_stop else None
        self._checkpointer = Checkpointer(run, settings.checkpoint) if settings.checkpoint else None
        self._progress = Progress(run, status, best, on_progress)
        # The checkpoint comes after all that writes history, so that it covers this boundary's.
        in_order = (best, evaluation, early_stop, Scalars(run), self._checkpointer, self._progress)
        self._all: list[Observer] = [observer for observer in in_order if observer]

        if best and evaluation and scorer and settings.best_model and settings.best_model.source == "eval":
            evaluation.listeners.append(best.offer_scores)
            best.rescore_if_stale(scorer, stop.check)
        self._progress.refresh()
        status.write(run.folder.status_file)

    def at_boundary(self, is_last: bool) -> None:
        step = self._run.model.num_timesteps
        try:
            for observer in self._all:
                observer.at_boundary(step, is_last)
            if not is_last:
                self._stop.check()
        except Interrupted:
            if self._checkpointer:
                self._checkpointer.save()
            self._progress.refresh()
            raise
        if is_last:
            self._progress.refresh()
