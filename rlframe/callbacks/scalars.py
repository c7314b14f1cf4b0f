"""A row of scalars every so many transitions. SB3 counts episodes or rollouts, which env.n changes."""

from rlframe.algos.generators import preserving_generators
from rlframe.algos.schedule import multiples_between
from rlframe.buffers.rows import bytes_in_use
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.checkpoint.run import Run


class Scalars:
    def __init__(self, run: Run) -> None:
        self._run = run
        every, total = run.settings.log_every, run.settings.total_timesteps
        self._every = min(max(total // 200, 100), 10_000) if every == "auto" else every

    def at_boundary(self, step: int, is_last: bool) -> None:
        model, history = self._run.model, self._run.history
        just_evaluated = history.evaluations.last_step == step
        due = is_last or just_evaluated or multiples_between(self._every, history.logged_step, step)
        if not due or step == history.logged_step:
            return
        refuse_if_diverged(model)
        with history.logger.unseen_by_callbacks(), preserving_generators(model):  # dump_logs may be a user's
            self._record(step)
            model.write_log_row()
        history.mark_logged(step)

    def _record(self, step: int) -> None:
        model, history = self._run.model, self._run.history
        if (buffer := model.get_replay_buffer()) is not None:
            model.logger.record("buffer/fill", buffer.size() / buffer.buffer_size)
            model.logger.record("buffer/transitions", buffer.size() * buffer.n_envs)
            model.logger.record("buffer/bytes", bytes_in_use(buffer))
            # In env steps. Prefilled rows are as old as the run, however many of them there are.
            model.logger.record("buffer/oldest_age", min(step, buffer.size() * buffer.n_envs))
        if (wrapped := history.mean_wrapped_return()) is not None:
            model.logger.record("rollout/ep_wrapped_rew_mean", wrapped)
        for name, mean in history.recent_metrics().items():
            model.logger.record(f"rollout/{name}", mean)
