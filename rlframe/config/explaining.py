"""Saying in plain words why a config did not compose."""

import re
from collections.abc import Callable, Sequence

import yaml
from hydra.errors import MissingConfigException, OverrideParseException

from rlframe.config.resolvers import options
from rlframe.errors import did_you_mean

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
