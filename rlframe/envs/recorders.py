"""Keeping spare envs, such as those of evaluation and `check`, from overwriting what training has recorded.

A Monitor or a video recorder may be anywhere: in env.wrappers, in a factory, or inside a user's wrapper.
"""

import builtins
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

ALL_ENVS_ARE_SPARE = "RLFRAME_ALL_ENVS_ARE_SPARE"
"""An environment variable that `check` sets, since even the envs that it trains on must record nothing."""

_MONITOR_SUFFIX = "monitor.csv"  # SB3 ends the name of every Monitor's and VecMonitor's file with it
_VIDEO_TRIGGERS = ("episode_trigger", "step_trigger", "record_video_trigger")


def are_all_envs_spare() -> bool:
    return ALL_ENVS_ARE_SPARE in os.environ


def without_recording(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes an env or a wrapper whose Monitors and video recorders write no files."""
    with _discarding_monitor_files():
        env = create(*args, **kwargs)
    _stop_video_recorders(env)
    return env


@contextmanager
def _discarding_monitor_files() -> Iterator[None]:
    """A Monitor empties its file as it is made, so it has to be given another one at that moment."""
    real_open = builtins.open

    def open_elsewhere(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_monitor_file = str(file).endswith(_MONITOR_SUFFIX) and "r" not in mode
        return real_open(os.devnull if is_monitor_file else file, mode, *args, **kwargs)

    builtins.open = open_elsewhere
    try:
        yield
    finally:
        builtins.open = real_open


def _stop_video_recorders(env: Any) -> None:
    """Gymnasium's and SB3's, in a single env or a vector env and all that it wraps."""
    attributes = getattr(env, "__dict__", {})
    if "video_folder" in attributes:
        attributes.update({name: _never for name in _VIDEO_TRIGGERS if name in attributes})
    envs = attributes.get("envs")
    for inner in (attributes.get("env"), attributes.get("venv"), *(envs if isinstance(envs, list) else ())):
        if hasattr(inner, "step") and inner is not env:
            _stop_video_recorders(inner)


def _never(count: int) -> bool:
    return False
