"""Evaluating during training, and once more at the end."""

from collections.abc import Callable

import numpy as np

from rlframe.algos.pace import multiples_between
from rlframe.callbacks.best_model import BestModel
from rlframe.callbacks.metrics import check_evaluation
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.checkpoint.run import Run
from rlframe.envs.rendering import first_frame, frames_per_second
from rlframe.loggers.film import Film


class Evaluation:
    def __init__(self, run: Run, best: BestModel | None, each_step: Callable[[], None]) -> None:
        """`each_step` may raise to abandon an evaluation, which is then still due on resume."""
        assert run.evaluator is not None and run.settings.callbacks.eval is not None
        self._run, self._best, self._each_step = run, best, each_step
        self._evaluator, self._every = run.evaluator, run.settings.callbacks.eval.every
        self._is_filmed = run.settings.callbacks.eval.video

    def at_boundary(self, step: int, is_last: bool) -> None:
        model, history = self._run.model, self._run.history
        evaluated = history.evaluations.last_step or 0
        is_due = multiples_between(self._every, evaluated, step)
        if not (is_due or (is_last and step > evaluated)):
            return
        refuse_if_diverged(model)
        pool = self._evaluator.pool
        film = Film(frames_per_second(pool)) if self._is_filmed else None
        watch = (lambda: film.add_step(lambda: first_frame(pool))) if film else lambda: None
        scores = self._evaluator.evaluate(model, model.get_vec_normalize_env(), self._each_step, watch)
        if film:
            history.add_film("eval/video", film, step)
        check_evaluation(self._run, scores)
        history.evaluations.add(
            step, history.seconds, scores.returns, scores.lengths, scores.successes, scores.metrics
        )
        for name, mean in scores.mean_metrics.items():
            if mean is not None:
                model.logger.record(f"eval/{name}", mean)
        model.logger.record("eval/mean_reward", scores.mean_return)
        model.logger.record("eval/mean_ep_length", float(np.mean(scores.lengths)))
        if scores.success_rate is not None:
            model.logger.record("eval/success_rate", scores.success_rate)
        if self._best:
            self._best.offer_scores(scores, is_extra=not is_due)
