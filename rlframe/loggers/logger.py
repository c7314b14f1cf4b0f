"""The SB3 logger of a run. What a callback finds in it does not depend on when the run writes its rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.logger import KVWriter, Logger

from rlframe.config.schema import Settings

_SCORES = ("mean_reward", "mean_wrapped_reward", "mean_ep_length", "success_rate")
_TABLES = ("name_to_value", "name_to_count", "name_to_excluded")


class RunLogger(Logger):
    """SB3's logger forgets its values at each dump, and a callback may act on what it finds there.

    So each value is kept twice. `name_to_value` is what callbacks see, and the model clears it where SB3
    would dump by default. The other copy waits for the next row of the logs.
    """

    def __init__(self, folder: str, output_formats: list[KVWriter], settings: Settings) -> None:
        super().__init__(folder, output_formats)
        self._next_row = Logger(folder, [])
        # SB3's EvalCallback records the same names as the run's evaluation, so its rows get other names.
        names = (*_SCORES, *settings.env.metrics) if settings.callbacks.eval else ()
        self._moved = {f"eval/{name}": f"eval_callback/{name}" for name in names}

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        row, key_in_row = self._next_row, self._moved.get(key, key)
        self.name_to_value[key] = row.name_to_value[key_in_row] = value
        self.name_to_excluded[key] = row.name_to_excluded[key_in_row] = self.to_tuple(exclude)

    def record_mean(
        self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None
    ) -> None:
        super().record_mean(key, value, exclude)
        self._next_row.record_mean(self._moved.get(key, key), value, exclude)

    def record_evaluation(self, means: Mapping[str, float]) -> None:
        for name, mean in means.items():
            self._next_row.record(f"eval/{name}", mean)

    def dump(self, step: int = 0) -> None:
        """Writes a row. As in SB3, a callback that calls this also clears what it sees."""
        self._next_row.output_formats, self._next_row.level = self.output_formats, self.level
        self._next_row.dump(step)
        self.clear_visible_values()

    def clear_visible_values(self) -> None:
        for name in _TABLES:
            getattr(self, name).clear()

    @contextmanager
    def unseen_by_callbacks(self) -> Iterator[None]:
        """What is recorded or dumped meanwhile reaches the logs only."""
        visible = {name: dict(getattr(self, name)) for name in _TABLES}
        try:
            yield
        finally:
            _fill(self, visible)

    def state_dict(self) -> dict[str, Any]:
        return {"pending": _scalars_of(self._next_row), "visible": _scalars_of(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The saved values replace any that callbacks have recorded on starting again."""
        _fill(self._next_row, state["pending"])
        _fill(self, state["visible"])


def _scalars_of(logger: Logger) -> dict[str, dict[str, Any]]:
    """Figures, videos and other objects are left out of checkpoints."""
    keys = {key for key, value in logger.name_to_value.items() if not hasattr(value, "__dict__")}
    return {
        name: {key: value for key, value in getattr(logger, name).items() if key in keys} for name in _TABLES
    }


def _fill(logger: Logger, tables: dict[str, dict[str, Any]]) -> None:
    for name, values in tables.items():
        getattr(logger, name).clear()
        getattr(logger, name).update(values)
