"""Which settings make a run the run that it is."""

import hashlib
import json
from typing import Any

from rlframe.config.nested import flatten, is_under
from rlframe.config.schema import Settings

# These do not change what is learned. `preset` counts only through the values that it sets.
OUTSIDE = (
    "output_dir",
    "device",
    "threads",
    "restart",
    "log_every",
    "wandb",
    "preset",
    "algo.on_policy",
    "algo.stats_window_size",
    "env.workers",
    "env.eval_kwargs",
    "callbacks.checkpoint",
    "callbacks.eval",
    "callbacks.best_model",
)

# A key added after the first release, and the value at which older runs behaved. At that value it
# stays out of the hash, so that they keep their identity. Null and [] are neutral without an entry.
NEUTRAL: dict[str, Any] = {}

# The user's own code receives these, and may tell null or [] from an absent argument.
_VERBATIM = ("env.kwargs", "buffer.kwargs", "callbacks")


def learning_settings(settings: Settings) -> dict[str, Any]:
    """The settings inside the identity, by dotted key, with numbers normalised."""
    # With early stopping, the evaluation decides where training ends.
    decisive = ("callbacks.eval", "env.eval_kwargs") if settings.callbacks.early_stop else ()
    outside = [key for key in OUTSIDE if key not in decisive]
    return {
        key: _normalized(value)
        for key, value in sorted(flatten(_with_sources_as_digests(settings)).items())
        if not is_under(key, *outside) and not _is_neutral(key, value)
    }


def run_id(settings: Settings) -> str:
    text = json.dumps(learning_settings(settings), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _with_sources_as_digests(settings: Settings) -> dict[str, Any]:
    values = settings.to_dict()
    for key in ("continue_from", "init_from"):
        values[key] = values[key] and values[key]["digest"]
    if settings.buffer:
        values["buffer"]["prefill"] = [source.digest for source in settings.buffer.prefill]
    return values


def _is_neutral(key: str, value: Any) -> bool:
    if key in NEUTRAL:
        return bool(value == NEUTRAL[key])
    if is_under(key, *_VERBATIM) and key.count(".") > 1:
        return False
    return value is None or (value == [] and not key.startswith("algo."))  # net_arch=[] is a linear policy


def _normalized(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list | tuple):
        return [_normalized(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _normalized(item) for key, item in value.items()}
    return value
