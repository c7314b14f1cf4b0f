"""Evaluating during training, and once more at the end."""

from collections.abc import Callable

import numpy as np

from rlframe.algos.pace import multiples_between
from rlframe.checkpoint.checkpoint import LiveRun
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.policy.evaluate import Scorer, Scores


class Evaluation:
    def __init__(self, run: LiveRun, every: int, scorer: Scorer, each_step: Callable[[], None]) -> None:
        """`each_step` may raise to abandon an evaluation, which is then still due on resume."""
        self._run, self._every, self._scorer, self._each_step = run, every, scorer, each_step
        self.listeners: list[Callable[[Scores], None]] = []

    def at_boundary(self, step: int, is_last: bool) -> None:
        model, history = self._run.model, self._run.history
        evaluated = history.evaluations[-1]["step"] if history.evaluations else 0
        if not (multiples_between(self._every, evaluated, step) or (is_last and step > evaluated)):
            return
        refuse_if_diverged(model)
        scores = self._scorer.score(model, model.get_vec_normalize_env(), self._each_step)
        history.add_evaluation(step, scores.returns, scores.lengths, scores.successes)
        model.logger.record("eval/mean_reward", scores.mean_return)
        model.logger.record("eval/mean_ep_length", float(np.mean(scores.lengths)))
        if scores.success_rate is not None:
            model.logger.record("eval/success_rate", scores.success_rate)
        for listener in self.listeners:
            listener(scores)
