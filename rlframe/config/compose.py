"""Composing configs, and saying in plain words why one did not compose."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from rlframe.config.job import Job, make_job
from rlframe.config.nested import flatten
from rlframe.config.overrides import normalize_override
from rlframe.config.presets import builtin_config_dir, options
from rlframe.errors import UsageError, did_you_mean

log = logging.getLogger(__name__)


def compose_job(overrides: Sequence[str]) -> Job:
    """The job that these overrides ask for, as on the command line."""
    overrides = [normalize_override(override) for override in overrides]
    with composing(overrides):
        config = _compose(overrides)
        hydra_config = config.hydra
        with open_dict(config):
            del config["hydra"]
        return checked_job(config, hydra_config)


def checked_job(config: DictConfig, hydra_config: Any) -> Job:
    _refuse_shadowed_files(hydra_config)
    return make_job(config, list(hydra_config.overrides.task))


def _compose(overrides: Sequence[str]) -> DictConfig:
    # The caller may be a Hydra application itself.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
            return hydra.compose("config", list(overrides), return_hydra_config=True)
    finally:
        GlobalHydra.instance().hydra = callers


def _refuse_shadowed_files(hydra_config: DictConfig) -> None:
    """Hydra takes the built-in file when a user's has the same name, and says nothing."""
    sources = hydra_config.runtime.config_sources
    if not any(source.path == "rlframe.conf" for source in sources):
        return
    names = [f"{group}/{option}.yaml" for group, option in hydra_config.runtime.choices.items()]
    names += [f"callbacks/{option}.yaml" for option in options("callbacks")]
    for folder in (Path(source.path) for source in sources if source.schema == "file"):
        for name in [*names, "config.yaml"]:
            theirs, ours = folder / name, builtin_config_dir() / name
            if theirs.is_file() and ours.is_file() and theirs.read_bytes() != ours.read_bytes():
                problem = f"{theirs} has the name of a built-in config, so Hydra does not read it. Rename it."
                if name != "config.yaml":
                    raise UsageError(problem)
                log.warning(problem)  # it may well belong to another Hydra application


@contextmanager
def composing(overrides: Sequence[str]) -> Iterator[None]:
    """Around any use of Hydra on these overrides: explains its errors, and reads experiments as overlays."""
    try:
        with _experiments_as_overlays(names_an_env=any(each.startswith("env=") for each in overrides)):
            yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UsageError(explain(error, overrides, _keys_with)) from None
    except UnicodeDecodeError as error:
        raise UsageError(f"A config file is not UTF-8 text ({error}). Save it as UTF-8.") from None


@contextmanager
def _experiments_as_overlays(names_an_env: bool) -> Iterator[None]:
    load = ConfigRepository.load_config

    def load_as_overlay(self: ConfigRepository, config_path: str) -> ConfigResult | None:
        result = load(self, config_path)
        if result and config_path.startswith("experiment/"):
            # Hydra misses the line `# @package _global_` after a comment or a byte order mark.
            result.header["package"] = result.header["package"] or "_global_"
            # Hydra lays an experiment over the groups, even over one that the command line chose.
            if names_an_env and isinstance(env := OmegaConf.select(result.config, "env"), DictConfig):
                env.pop("id", None)
        return result

    ConfigRepository.load_config = load_as_overlay  # type: ignore[method-assign]
    try:
        yield
    finally:
        ConfigRepository.load_config = load  # type: ignore[method-assign]


def _keys_with(choices: Sequence[str]) -> list[str]:
    try:
        known = OmegaConf.to_container(_compose(choices))
    except HydraException:  # a sweep over groups, or configs from --config-dir
        known = OmegaConf.to_container(_compose([]))
    return [name for name in flatten(cast(dict[str, Any], known)) if not name.startswith("hydra.")]


KeysWith = Callable[[Sequence[str]], list[str]]
"""The dotted keys that exist with these choices of groups."""

_ZOO_NAMES = {
    "ppo_lstm": "recurrent_ppo",
    "n_envs": "env.n",
    "n_timesteps": "total_timesteps",
    "env_wrapper": "env.wrappers",
    "noise_type": "algo.action_noise.type",
    "noise_std": "algo.action_noise.sigma",
}


def explain(error: Exception, overrides: Sequence[str], keys_with: KeysWith) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        hint = " Any Gymnasium id goes in env.id." if group == "env" else ""
        meant = did_you_mean(_ZOO_NAMES.get(option, option), error.options)
        return f"{group}={option} does not exist.{meant}{hint}\nOptions: {' '.join(sorted(error.options))}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}: {message.splitlines()[0]}\n"
            "A setting is written key=value, a list 'key=[1,2]', and text with symbols \"key='a (b)'\"."
        )
    if match := re.match(r"Could not override '([^']+)'\.\nTo append", message):
        return _explain_unknown_key(match[1], overrides, keys_with)
    if match := re.match(r"Ambiguous value for argument '(.+)'", message):
        return (
            f"{match[1]}: commas separate the values of a sweep, which needs -m. "
            "A list is written [1,2], and a number 100_000 or 0.5."
        )
    if isinstance(error, yaml.YAMLError):
        return f"A config file is not valid YAML: {message}"
    cause = f"\n{str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return message.split("\nConfig search path")[0].strip() + cause


def _explain_unknown_key(key: str, overrides: Sequence[str], keys_with: KeysWith) -> str:
    groups = ("algo=", "env=", "buffer=", "callbacks=", "experiment=")
    choices = [override for override in overrides if override.startswith(groups)]
    keys, parts = keys_with(choices), key.split(".")
    if parts[0] == "callbacks" and len(parts) > 2 and parts[1] in options("callbacks"):
        listed = dict.fromkeys(name.split(".")[1] for name in keys if name.startswith("callbacks."))
        if parts[1] not in listed:
            return f"{key} needs that callback. Add 'callbacks=[{','.join([*listed, parts[1]])}]'."
    moved = [
        name for name in keys if name.rpartition(".")[2] == parts[-1] or name == _ZOO_NAMES.get(parts[-1])
    ]
    is_clear = len(moved) == 1 or (moved and len(parts) == 1)
    hint = f" Did you mean {moved[0]}?" if is_clear else did_you_mean(key, keys)
    if key in ("buffer.size", "buffer.fraction", "buffer.limit"):
        hint = " buffer=total and buffer=per_env take size, buffer=fraction takes fraction, "
        hint += "and buffer=memory takes limit."
    context = f" with {' '.join(choices)}" if choices else ""
    return (
        f"{key} is not a setting{context}.{hint}\n"
        f"`--cfg job` lists the keys. An argument of your own class takes a plus: +{key}=..."
    )
