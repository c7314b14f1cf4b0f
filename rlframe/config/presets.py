"""Tuned settings for each algorithm and env id, from presets/<algorithm>.yaml in the config folders."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rlframe.config.limits import check_yaml
from rlframe.config.nested import flatten, is_under, map_text, select
from rlframe.errors import UsageError, did_you_mean

Preset = dict[str, Any]

_TUNED = re.compile(r"\$\{tuned:([\w.]+),([^$]*)\}")
_TUNED_KEY = re.compile(r"\$\{tuned:([a-z][\w.]*)")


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
    for path in ((folder or builtin_config_dir()) / "presets").glob("*.yaml"):
        if path.stem == algo:
            return _parse(path, path.read_bytes())
    return {}


def revised_preset(algo: str, env_id: str) -> Preset:
    """Better settings for a built-in preset that falls short, which must stay for the runs that it names."""
    for path in (builtin_config_dir() / "presets/revised").glob("*.yaml"):
        if path.stem == algo:
            return _entry(_parse(path, path.read_bytes()), env_id)
    return {}


def find_preset(algo: str, env_id: str, user_dirs: Sequence[Path] = (), revised: bool = False) -> Preset:
    """The entry for this id, or the one named `atari` for any Atari game. The user's keys win."""
    usual = _entry(presets_of(algo), env_id)
    found = (revised and revised_preset(algo, env_id)) or usual
    for folder in reversed(user_dirs):
        own = _entry(presets_of(algo, folder), env_id)
        if not (revised and own == usual):  # a copy of rlframe's conf/ would undo the revision
            found = _laid_over(found, own)
    return found


def preset_for(config: DictConfig) -> Preset:
    if (choice := config.get("preset")) not in ("auto", "revised"):
        return {}
    algo, env_id = (str(OmegaConf.select(config, path)) for path in ("algo.name", "env.id"))
    return find_preset(algo, env_id, user_config_dirs(config), revised=choice == "revised")


def with_preset(written: Any, preset: Preset) -> Any:
    """Replaces each plain ${tuned:...} as the resolver would, at a hundredth of OmegaConf's cost."""

    def replace(text: str) -> Any:
        match = _TUNED.fullmatch(text)
        return map_text(select(preset, match[1], _default(match[2])), str) if match else text

    return map_text(written, replace)


def check_user_presets(written: dict[str, Any], values: dict[str, Any], user_dirs: Sequence[Path]) -> None:
    """A key that no ${tuned:...} asks for would be ignored in silence."""
    algo, env_id = str(select(values, "algo.name")), str(select(values, "env.id"))
    for folder in user_dirs:
        for key in flatten(_entry(presets_of(algo, folder), env_id)):
            # The command line may have replaced a ${tuned:...}, and a callback may be off.
            known = set(_TUNED_KEY.findall(str(written))) | {
                name
                for name in _builtin_tuned_keys()
                if name.startswith(("callbacks.", "buffer.", "env.", "total_"))
                or name.partition(".")[0] in values["algo"]
            }
            if not is_under(key, *known):
                raise UsageError(
                    f"{folder}/presets/{algo}.yaml: a preset for {algo} cannot set {key}."
                    f"{did_you_mean(key, known)} An experiment can set any key."
                )


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("tuned", _tuned, replace=True)
    OmegaConf.register_new_resolver("options", lambda group: " ".join(options(group)), replace=True)


def _tuned(key: str, default: Any, *, _root_: DictConfig) -> Any:
    value = select(preset_for(_root_), key, default)
    # A bare list or dict breaks `--cfg job --resolve`.
    return OmegaConf.create(value) if isinstance(value, list | dict) else value


def _entry(presets: dict[str, Preset], env_id: str) -> Preset:
    return presets.get(env_id) or (presets.get("atari", {}) if is_atari(env_id) else {})


def _laid_over(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _laid_over(below.get(key), value) for key, value in above.items()}


@cache
def _parse(path: Path, content: bytes) -> dict[str, Preset]:
    check_yaml(content, path)
    presets = OmegaConf.to_container(OmegaConf.create(content.decode("utf-8-sig")))
    if not isinstance(presets, dict) or not all(isinstance(entry, dict) for entry in presets.values()):
        raise UsageError(f"{path}: a preset sits under its env id, as in `CartPole-v1: {{gamma: 0.98}}`.")
    if dotted := [key for entry in presets.values() for key in entry if "." in str(key)]:
        raise UsageError(f"{path}: write {dotted[0]} as nested keys, as in `env: {{n: 8}}`.")
    return cast(dict[str, Preset], presets)


@cache
def _default(text: str) -> Any:
    config = OmegaConf.create({"value": f"${{oc.select:absent,{text}}}"})
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))["value"]


@cache
def _builtin_tuned_keys() -> set[str]:
    texts = (path.read_text() for path in builtin_config_dir().rglob("*.yaml"))
    return {key for text in texts for key in _TUNED_KEY.findall(text)}
