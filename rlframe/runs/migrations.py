"""Reading what earlier releases wrote. No other module knows an older run folder."""

_MOVED_MODULES = {
    "rlframe.envs.snapshot.contents": "rlframe.snapshot.contents",
    "rlframe.envs.snapshot.pickling": "rlframe.snapshot.pickling",
}


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where a class or function that a stored pickle names is defined today."""
    return _MOVED_MODULES.get(module, module), name
