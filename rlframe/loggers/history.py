"""A run's history: scalars, episodes and evaluations that read as one run, however often it resumed."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from rlframe.config.schema import Settings
from rlframe.envs.episodes import WRAPPED_RETURN, mean_of
from rlframe.loggers.csv import MonitorCsv, ProgressCsv
from rlframe.loggers.evaluations import Evaluations
from rlframe.loggers.film import Film
from rlframe.loggers.logger import RunLogger
from rlframe.loggers.tensorboard import TensorBoardWriter, copy_events
from rlframe.loggers.wandb import WandbWriter
from rlframe.runs import store
from rlframe.runs.folder import RunFolder

_PROGRESS, _MONITOR, _EVENTS = "progress.csv", "train.monitor.csv", "tb"


def copy_history(source: RunFolder, saved: dict[str, Any], target: RunFolder) -> dict[str, Any]:
    """Returns `saved` as it is for the copy."""
    for name in (_PROGRESS, _MONITOR):
        store.write_atomically(target.path / name, store.read_if_there(source.path / name) or b"")
    return saved | {"events": copy_events(source.path / _EVENTS, saved["events"], target.path / _EVENTS)}


class History:
    def __init__(self, folder: RunFolder, settings: Settings, saved: dict[str, Any] | None) -> None:
        """Opens the files where `saved` left them, or empty."""
        self._folder, self._settings = folder, settings
        self._saved = saved = saved or {}
        self._origin = time.monotonic() - saved.get("seconds", 0.0)
        self.logged_step: int = saved.get("logged_step", 0)
        self.evaluations = Evaluations(folder.evaluations_file, saved.get("evaluations", {}))
        best_model = settings.callbacks.best_model
        self.recent_returns = deque(saved.get("recent_returns", ()), best_model.window if best_model else 0)
        self._reductions = dict(settings.env.metrics)
        same = dict(self._reductions.items() & saved.get("reductions", self._reductions).items())
        self._window = settings.algo.stats_window_size or 100
        self._recent_metrics = deque(
            ({name: each[name] for name in each if name in same} for each in saved.get("recent_metrics", ())),
            max(self._window, self.recent_returns.maxlen or 0),
        )
        self._recent_wrapped_returns = deque(saved.get("wrapped_returns", ()), self._recent_metrics.maxlen)
        self.has_wrapped_returns: bool = saved.get("has_wrapped_returns", False)
        """Whether wrappers have ever changed a return. From then on it is always logged, to leave no gaps."""
        self._progress = ProgressCsv(folder.path / _PROGRESS, saved.get("progress"))
        self._monitor = MonitorCsv(folder.path / _MONITOR, saved.get("monitor"), settings.env.id)
        self._tensorboard = TensorBoardWriter(folder.path / _EVENTS, saved.get("events"))
        self.logger = RunLogger(str(folder.path), [self._progress, self._tensorboard], settings)
        if settings.wandb.project:
            self.logger.output_formats.append(WandbWriter(folder, settings, is_resuming=bool(saved)))

    @property
    def seconds(self) -> float:
        """Spent on the steps that count: work lost to a kill is left out."""
        return time.monotonic() - self._origin

    def write_settings(self, swept: Sequence[str]) -> None:
        self._tensorboard.write_settings(self._folder, self._settings, swept)

    def add_film(self, tag: str, film: Film, step: int) -> None:
        self._tensorboard.add_summary(film.summary(tag), step)

    def add_episode(self, episode: dict[str, Any]) -> None:
        episode["t"] = round(self.seconds, 6)
        self._monitor.write(episode)
        self.recent_returns.append(episode["r"])
        self._recent_wrapped_returns.append(episode.get(WRAPPED_RETURN, episode["r"]))
        self.has_wrapped_returns |= WRAPPED_RETURN in episode
        if self._reductions:
            self._recent_metrics.append({name: episode[name] for name in self._reductions})

    def recent_metrics(self, window: int | None = None) -> dict[str, float]:
        """Their means over the last episodes, by default as many as rollout/ep_rew_mean covers."""
        episodes = list(self._recent_metrics)[-(window or self._window) :]
        means = {name: mean_of(each.get(name, math.nan) for each in episodes) for name in self._reductions}
        return {name: mean for name, mean in means.items() if not math.isnan(mean)}

    def mean_wrapped_return(self, window: int | None = None) -> float | None:
        """The return after wrappers, over the same episodes. None if wrappers have never changed it."""
        returns = list(self._recent_wrapped_returns)[-(window or self._window) :]
        return mean_of(returns) if returns and self.has_wrapped_returns else None

    def episodes(self) -> list[dict[str, Any]]:
        self._monitor.flush()
        return self._monitor.read()

    def mark_logged(self, step: int) -> None:
        self.logged_step = step
        self._monitor.flush()

    def state_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "logged_step": self.logged_step,
            "evaluations": self.evaluations.state_dict(),
            "recent_returns": list(self.recent_returns),
            "reductions": self._reductions,
            "recent_metrics": list(self._recent_metrics),
            "wrapped_returns": list(self._recent_wrapped_returns),
            "has_wrapped_returns": self.has_wrapped_returns,
            "progress": self._progress.position(),
            "monitor": self._monitor.position(),
            "events": self._tensorboard.position(),
            **self.logger.state_dict(),
        }

    def restore_pending_scalars(self) -> None:
        self.logger.load_state_dict(self._saved)

    def close(self) -> None:
        try:
            self._monitor.flush()
            self.evaluations.write()
        finally:
            self.logger.close()
