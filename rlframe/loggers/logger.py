"""The SB3 logger of a run, which keeps the run's evaluation apart from a callback's."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.logger import KVWriter, Logger

from rlframe.config.schema import Settings

_SCORES = ("mean_reward", "mean_wrapped_reward", "mean_ep_length", "success_rate")


class RunLogger(Logger):
    """SB3's EvalCallback records the same names as the run's evaluation. Its values go to eval_callback/."""

    def __init__(self, folder: str, output_formats: list[KVWriter], settings: Settings) -> None:
        super().__init__(folder, output_formats)
        names = (*_SCORES, *settings.env.metrics) if settings.callbacks.eval else ()
        self._moved = {f"eval/{name}": f"eval_callback/{name}" for name in names}

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        super().record(self._moved.get(key, key), value, exclude)

    def record_mean(
        self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None
    ) -> None:
        super().record_mean(self._moved.get(key, key), value, exclude)

    def record_evaluation(self, means: Mapping[str, float]) -> None:
        for name, mean in means.items():
            super().record(f"eval/{name}", mean)
