"""The settings that leave a run the same run, and still decide what it scores and which model is its best."""

from typing import Any

from rlframe.config.nested import flatten, is_under
from rlframe.config.schema import Settings

OF_A_SCORE = ("env.eval_kwargs", "callbacks.eval.deterministic", "callbacks.eval.max_steps")
"""Under other values a score is another measure."""
OF_THE_CHOICE = ("callbacks.best_model.metric", "callbacks.best_model.mode", "callbacks.best_model.source")
"""Under other values the best model is best in another sense."""
OF_THE_HISTORY = (
    "callbacks.eval",
    "callbacks.best_model",
    "env.eval_kwargs",
    "env.metrics",
    "algo.stats_window_size",
)
"""All that shapes the logs and the ranking."""


def values_under(settings: Settings, keys: tuple[str, ...]) -> dict[str, Any]:
    """By dotted key. A film changes no number."""
    values = flatten(settings.to_dict())
    return {key: values[key] for key in values if is_under(key, *keys) and key != "callbacks.eval.video"}


def differing(old: Settings, new: Settings, keys: tuple[str, ...]) -> dict[str, Any]:
    """With the new values, and None for a key that has gone."""
    before, now = values_under(old, keys), values_under(new, keys)
    return {key: now.get(key) for key in sorted(before | now) if before.get(key) != now.get(key)}
