"""Tuned settings for each algorithm and env id, from presets/<algorithm>.yaml in the config folders."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rlframe.config.limits import check_yaml
from rlframe.errors import UsageError

Preset = dict[str, Any]


def builtin_config_dir() -> Path:
    return Path(str(files("rlframe.conf")))


def project_config_dirs() -> list[Path]:
    """./conf, if there is one."""
    local = Path("conf").resolve()
    return [local] if local.is_dir() and local != builtin_config_dir().resolve() else []


def hydra_node(config: DictConfig) -> Any:
    """Within a job, Hydra has moved the node out of the config. None if Hydra did not compose it."""
    if "hydra" in config:
        return config.hydra
    return HydraConfig.get() if HydraConfig.initialized() else None


def user_config_dirs(config: DictConfig) -> list[Path]:
    """The folders that Hydra searched for this config, in its order."""
    hydra = hydra_node(config)
    sources = OmegaConf.select(hydra, "runtime.config_sources", default=[]) if hydra else []
    searched = [Path(source.path) for source in sources if source.schema == "file"]
    return list(dict.fromkeys([*searched, *project_config_dirs()]))


def options(group: str) -> list[str]:
    folders = [builtin_config_dir(), *project_config_dirs()]
    return sorted({path.stem for folder in folders for path in (folder / group).glob("*.yaml")})


def is_atari(env_id: str) -> bool:
    return "ALE/" in env_id or "NoFrameskip-" in env_id


def presets_of(algo: str, folder: Path | None = None) -> dict[str, Preset]:
    """By env id. The built-in ones, or those in the user's `folder`."""
    file = _file_of(algo, folder or builtin_config_dir())
    return _parse(file, file.read_bytes()) if file else {}


def find_presets(algo: str, env_id: str, user_dirs: Sequence[Path] = ()) -> list[tuple[Path, Preset]]:
    """Each file with its entry for this id, or its `atari` entry for any Atari game. Later ones win."""
    found = []
    for folder in dict.fromkeys([builtin_config_dir(), *reversed(user_dirs)]):
        presets = presets_of(algo, folder)
        if preset := presets.get(env_id) or (is_atari(env_id) and presets.get("atari")):
            found.append((folder / "presets" / f"{algo}.yaml", preset))
    return found


def _file_of(algo: str, folder: Path) -> Path | None:
    """Looks through the folder, since an algorithm's name may be any text."""
    files = {file.name: file for file in (folder / "presets").glob("*.y*ml")}
    if f"{algo}.yml" in files:
        raise UsageError(f"{files[f'{algo}.yml']} would not be read. Give its name the ending .yaml.")
    return files.get(f"{algo}.yaml")


@cache
def _parse(path: Path, content: bytes) -> dict[str, Preset]:
    check_yaml(content, path)
    presets = OmegaConf.to_container(OmegaConf.create(content.decode("utf-8-sig")))
    if not isinstance(presets, dict) or not all(isinstance(entry, dict) for entry in presets.values()):
        raise UsageError(f"{path}: a preset sits under its env id, as in `CartPole-v1: {{gamma: 0.98}}`.")
    if dotted := [key for entry in presets.values() for key in entry if "." in str(key)]:
        raise UsageError(f"{path}: write {dotted[0]} as nested keys, as in `env: {{n: 8}}`.")
    return cast(dict[str, Preset], presets)
