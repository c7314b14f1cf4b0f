"""Tuned settings by algorithm and env id: conf/presets/<algorithm>.yaml has an entry for each id."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf


def builtin_config_dir() -> Path:
    return Path(str(files("rlframe.conf")))


def is_atari(env_id: str) -> bool:
    return "ALE/" in env_id or "NoFrameskip-" in env_id


@cache
def presets_of(algo: str) -> dict[str, dict[str, Any]]:
    for path in (builtin_config_dir() / "presets").glob("*.yaml"):
        if path.stem == algo:
            return cast(dict[str, dict[str, Any]], OmegaConf.to_container(OmegaConf.load(path)))
    return {}


def find_preset(algo: str, env_id: str) -> dict[str, Any]:
    """The entry for this id, or the one named `atari` for any Atari game, or nothing."""
    presets = presets_of(algo)
    return presets.get(env_id) or (presets.get("atari", {}) if is_atari(env_id) else {})
