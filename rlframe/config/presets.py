"""Tuned settings from conf/presets/<algorithm>.yaml, and the resolvers that the built-in configs use."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, ListConfig, OmegaConf

from rlframe.config.nested import select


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


def tuned(key: str, default: Any, *, _root_: DictConfig) -> Any:
    value = default
    if _root_.get("preset") == "auto":
        algo, env_id = (str(OmegaConf.select(_root_, path)) for path in ("algo.name", "env.id"))
        value = select(find_preset(algo, env_id), key, default)
    # A bare list or dict breaks `--cfg job --resolve`.
    return OmegaConf.create(value) if isinstance(value, list | dict) else value


def user_config_dirs() -> list[Path]:
    local = Path("conf").resolve()
    return [local] if local.is_dir() and local != builtin_config_dir().resolve() else []


def options(group: str) -> list[str]:
    folders = [builtin_config_dir(), *user_config_dirs()]
    return sorted({path.stem for folder in folders for path in (folder / group).glob("*.yaml")})


def _search_path() -> ListConfig:
    return OmegaConf.create([f"file://{folder}" for folder in user_config_dirs()])


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("tuned", tuned, replace=True)
    OmegaConf.register_new_resolver("user_config_dirs", _search_path, replace=True)
    OmegaConf.register_new_resolver("options", lambda group: " ".join(options(group)), replace=True)
