"""A trial's settings as an experiment config."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from rlframe.config.presets import options
from rlframe.sweeps.composer import Composer

_GROUPS = ("algo", "env", "buffer")


def experiment_text(composer: Composer, overrides: Sequence[str], comment: str) -> str:
    """The groups, and whatever differs from them. `experiment=` this file then names the same run."""
    config, hydra_config = composer.configs(overrides)
    values: Any = OmegaConf.to_container(config)
    choices = hydra_config.runtime.choices
    groups: dict[str, Any] = {group: choices[group] for group in _GROUPS if choices.get(group)}
    groups["callbacks"] = [name for name in values.get("callbacks") or {} if name in options("callbacks")]
    plain, _ = composer.configs([f"{group}={choice}".replace("'", "") for group, choice in groups.items()])

    changed = _difference(values, OmegaConf.to_container(plain))
    changed.pop("output_dir", None)
    defaults = [{f"override /{group}": choice} for group, choice in groups.items()]
    return f"# @package _global_\n# {comment}\n{OmegaConf.to_yaml({'defaults': defaults} | changed)}"


def _difference(values: dict[str, Any], plain: Any) -> dict[str, Any]:
    changed = {}
    for key, value in values.items():
        if key not in plain or value != plain[key]:
            is_section = isinstance(value, dict) and isinstance(plain.get(key), dict)
            changed[key] = _difference(value, plain[key]) if is_section else value
    return changed
