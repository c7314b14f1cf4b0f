"""From one RL Zoo entry to the text of an experiment config that is known to validate."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import hydra
from omegaconf import DictConfig, OmegaConf

from rlframe.config.compose import composing
from rlframe.config.job import make_job
from rlframe.config.values import Count
from rlframe.errors import UsageError
from rlframe.zoo.algo import algo_section, buffer_section
from rlframe.zoo.entry import Entry
from rlframe.zoo.env import env_section, stand_in_env
from rlframe.zoo.hyperparams import ALGORITHMS

_HER_ALGORITHMS = ("ddpg", "dqn", "qrdqn", "sac", "td3", "tqc")


@dataclass(frozen=True)
class Experiment:
    text: str
    notes: list[str]
    """What was left out, what differs from RL Zoo, and what the experiment needs in order to run."""


def convert(name: str, settings: Any, zoo_algo: str) -> Experiment:
    """Raises UsageError with the reason, if the entry cannot be converted."""
    entry = Entry(name, settings)
    algo = _her_algorithm(entry) if zoo_algo == "her" else ALGORITHMS[zoo_algo]
    groups = {"algo": algo, "env": stand_in_env(entry, algo)}
    with composing([]):
        overlay = OmegaConf.create(_literal(_overlay(entry, algo, old_her=zoo_algo == "her")))
        make_job(cast(DictConfig, OmegaConf.merge(_untuned(algo), overlay)))
    comments = [f"Converted from RL Zoo's hyperparameters for {zoo_algo}: {name}", *entry.notes]
    lines = [
        "# @package _global_",
        *(f"# {comment.encode('unicode_escape').decode()}" for comment in comments),
        "defaults:",
        *(f"- override /{group}: {option}" for group, option in groups.items() if option),
        "",
        OmegaConf.to_yaml(overlay),
    ]
    return Experiment("\n".join(lines), entry.notes)


def _her_algorithm(entry: Entry) -> str:
    algo = str(entry.take("model_class")).lower()
    if algo not in _HER_ALGORITHMS:
        raise UsageError(f"model_class must name HER's algorithm, one of: {' '.join(_HER_ALGORITHMS)}.")
    return algo


def _overlay(entry: Entry, algo: str, old_her: bool) -> dict[str, Any]:
    defaults = _algo_defaults(algo)
    total_timesteps = entry.take_as(Count, "n_timesteps")
    if total_timesteps is None:
        entry.notes.append("It has no n_timesteps. Add total_timesteps=N.")
    env = env_section(entry, algo)
    callbacks = {f"zoo_{number}": spec for number, spec in enumerate(entry.take_targets("callback"), 1)}
    buffer = buffer_section(entry, old_her) if "replay_ratio" in defaults else {}
    overlay = {
        "preset": "none",
        "total_timesteps": total_timesteps,
        "env": env,
        "algo": algo_section(entry, defaults, env["n"]),
        "buffer": buffer,
        "callbacks": callbacks,
    }
    return {key: value for key, value in overlay.items() if value}


@cache
def _untuned(algo: str) -> DictConfig:
    with hydra.initialize_config_module("rlframe.conf", version_base="1.3"):
        config = hydra.compose("config", [f"algo={algo}", "preset=none"])
    OmegaConf.set_struct(config, False)  # an experiment may add keys
    return config


@cache
def _algo_defaults(algo: str) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(_untuned(algo).algo, resolve=True))


def _literal(value: Any) -> Any:
    """Escapes ${, which OmegaConf would resolve."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if value == "???":
        raise UsageError("a config reads ??? as a missing value. Replace it.")
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
