"""The resolvers that the built-in configs use."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from rlframe.config.nested import select
from rlframe.config.presets import builtin_config_dir, find_preset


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
