"""Evaluating during training, at the end, and at the start of a run that starts from a model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback

from rlframe.algos.schedule import multiples_between
from rlframe.callbacks.best_model import BestModel
from rlframe.callbacks.metrics import check_evaluation
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.checkpoint.run import Run
from rlframe.config.schema import Settings
from rlframe.envs.rendering import first_frame, frames_per_second
from rlframe.loggers.film import Film


def keep_evaluations_apart(callback: BaseCallback, settings: Settings) -> None:
    """An EvalCallback whose log_path is the run's folder would overwrite the run's evaluations.npz."""
    folder = settings.hydra_paths.get("output_dir")
    if isinstance(callback, EvalCallback) and folder and callback.log_path and settings.callbacks.eval:
        file = Path(callback.log_path)
        if file.parent.resolve() == Path(folder).resolve():
            callback.log_path = str(file.parent / "eval_callback" / file.name)
    for inner in callback.callbacks if isinstance(callback, CallbackList) else ():
        keep_evaluations_apart(inner, settings)


class Evaluation:
    def __init__(self, run: Run, best: BestModel | None, each_step: Callable[[], None]) -> None:
        """`each_step` may raise to abandon an evaluation, which is then still due on resume."""
        assert run.evaluator is not None and run.settings.callbacks.eval is not None
        self._run, self._best, self._each_step = run, best, each_step
        self._evaluator, self._every = run.evaluator, run.settings.callbacks.eval.every
        self._is_filmed = run.settings.callbacks.eval.video
        self._starts_from_a_model = bool(run.settings.init_from or run.settings.continue_from)

    def at_boundary(self, step: int, is_last: bool) -> None:
        model, history = self._run.model, self._run.history
        evaluated = history.evaluations.last_step or 0
        is_due = multiples_between(self._every, evaluated, step)
        # Without this score, best/ could end up worse than the model that the run started from.
        is_due = is_due or (self._starts_from_a_model and history.evaluations.last_step is None)
        if not (is_due or (is_last and step > evaluated)):
            return
        refuse_if_diverged(model)
        with history.logger.unseen_by_callbacks():
            self._evaluate(step, is_extra=not is_due)

    def _evaluate(self, step: int, *, is_extra: bool) -> None:
        model, history = self._run.model, self._run.history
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
        history.has_wrapped_returns |= bool(scores.wrapped_returns)
        means = scores.mean_metrics | {
            "mean_reward": scores.mean_return,
            "mean_wrapped_reward": scores.mean_wrapped_return if history.has_wrapped_returns else None,
            "mean_ep_length": float(np.mean(scores.lengths)),
            "success_rate": scores.success_rate,
        }
        history.logger.record_evaluation({name: mean for name, mean in means.items() if mean is not None})
        if step == 0:  # where there is no row of training's scalars to join
            history.logger.record("time/total_timesteps", 0, exclude="tensorboard")
            history.logger.record("time/time_elapsed", 0, exclude="tensorboard")
            history.logger.dump(0)
        if self._best:
            self._best.offer_scores(scores, is_extra=is_extra)
