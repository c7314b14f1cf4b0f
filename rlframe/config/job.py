"""Turning a composed Hydra config into the validated settings of one run.

`_make_job` lists the steps: resolve interpolations, fill in derived values, pin the files that the run starts
from, validate, and replace the text of environment variables with placeholders.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from rlframe.config import secrets
from rlframe.config.interpolation import (
    check_custom_keys,
    check_expansion,
    check_output_dir,
    hydra_job_context,
    runtime_paths,
)
from rlframe.config.nested import flatten, is_under, map_text, select
from rlframe.config.overrides import key_of
from rlframe.config.presets import PresetLayer, hydra_node, is_atari, user_config_dirs, with_current_preset
from rlframe.config.schema import BUFFER_AMOUNT, BufferSettings, EnvSettings, Settings
from rlframe.config.sources import pin_run, pin_transitions, pin_weights
from rlframe.errors import UsageError

Key = tuple[str, ...]
# These keys say where the run's folder is, which anyone who can read the folder knows already.
_NEVER_SECRET = ("output_dir", "hydra_paths")
# Each of SB3's per-vector-step arguments, and the per-transition key that it replaces.
_PER_TRANSITION_KEYS = {
    "gradient_steps": "replay_ratio",
    "train_freq": "train_every",
    "n_steps": "rollout_size",
}
# SB3's buffer arguments, which `algo` accepts too, and the keys of `buffer` that they stand for.
_BUFFER_ALIASES = {"buffer_size": "size", "replay_buffer_class": "_target_", "replay_buffer_kwargs": "kwargs"}
_DEFAULT_BUFFER = {"buffer.policy": "total", "buffer.storage": "auto", "buffer.her": False}
_PRIORITY_OPTIONS = ("alpha", "beta", "final_beta")
_DEFAULT_BUFFER |= {f"buffer.{name}": BufferSettings.model_fields[name].default for name in _PRIORITY_OPTIONS}
_EPSILON_OPTIONS = ["exploration_fraction", "exploration_initial_eps", "exploration_final_eps"]


NORMALIZE_OPTIONS = [key for key in EnvSettings.model_fields if key.startswith(("norm_", "clip_"))]
# A switch, its value when off, the override that turns it on, and the keys that have no effect until then.
_SWITCHES: list[tuple[str, Any, str, list[str]]] = [
    ("env.normalize", False, "=true", NORMALIZE_OPTIONS),
    ("algo.use_sde", False, "=true", ["sde_sample_freq", "use_sde_at_warmup", "policy_kwargs.use_expln"]),
    ("algo.noisy", True, "=false", _EPSILON_OPTIONS),
    ("algo.noisy", False, "=true", ["policy_kwargs.noise_std_init"]),
    ("algo.categorical", False, "=true", [f"policy_kwargs.{name}" for name in ("n_atoms", "v_min", "v_max")]),
    ("algo.rollout_size", None, "", ["min_horizon"]),
    ("callbacks.best_model.source", "eval", "=train", ["window", "every"]),
    ("callbacks.early_stop.patience", None, "", ["min_delta", "min_evaluations"]),
]


@dataclass(frozen=True)
class Job:
    """One command's request for a run: the settings, with the overrides and Hydra config they came from."""

    settings: Settings
    """Text from environment variables is replaced with placeholders here; see `secrets`."""
    overrides: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    """Messages about settings that the user gave and that have no effect on this run."""
    env_set: dict[str, str] = field(default_factory=dict)
    """The resolved hydra.job.env_set."""
    composed: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """The unresolved config with its `hydra` node. None if the job comes from a stored run."""
    swept: Sequence[str] = ()
    """The overrides that tell this job from the others in its sweep."""
    is_stored: bool = False
    """Whether the settings were read from the run's folder, in which case none of them counts as a default.
    """

    def is_overridden(self, key: str) -> bool:
        """Whether the command line gives this dotted key, by itself or inside a dict."""
        leaf = key.rpartition(".")[2]
        return any(is_under(key, key_of(override)) and leaf in override for override in self.overrides)


def make_job(config: DictConfig) -> Job:
    """Builds the job of a config, which may or may not have been composed by Hydra."""
    with secrets.recording_variables() as read:
        try:
            return _make_job(config, read)
        except UsageError as error:  # the message may quote a secret
            placeholders = {
                text: f"${{oc.env:{name}}}"
                for name, value in read.items()
                for text in secrets.texts_in(value)
            }
            raise UsageError(secrets.replace_texts(str(error), placeholders)) from None


def _make_job(config: DictConfig, variables_read: dict[str, str]) -> Job:
    config = _with_preset_for_job(config)
    written, hydra = _plain(config), hydra_node(config)
    if hydra and "hydra" not in written:
        written["hydra"] = _plain(hydra)
    check_expansion(written)
    overrides = select(written, "hydra.overrides.task", [])
    values, env_set = _resolve(config, written)
    secrets.remember(env_set)
    secret_keys = _find_secrets(written, values, variables_read, env_set)
    typed = set(map(key_of, overrides))
    notes = check_custom_keys(written, list(typed), user_config_dirs(config))
    if layer := PresetLayer.of(config):
        layer.note_assignments(config)
        values["preset_files"] = layer.files
    chosen = _chosen_by_user(written, typed, layer)
    algo, env = values.get("algo"), values.get("env")
    if isinstance(algo, dict) and isinstance(env, dict):  # otherwise the schema says what is wrong
        _choose_step_keys(algo, chosen, typed)
        notes += _notes_on_unused(values, chosen)
        _fill_in_env(env)
        values["buffer"] = _fill_in_buffer(algo, values.get("buffer") or {}, chosen, notes)
        _pin_sources(values, normalized=env.get("normalize") is True)
    _undo_chdir(values, written)
    settings = Settings.from_dict(values)
    check_output_dir(settings)
    secrets.mark_public(settings.output_dir)
    settings = _concealed(settings, {_without_alias(key): names for key, names in secret_keys.items()})
    return Job(settings, overrides, notes, env_set, written if hydra else None)


def _with_preset_for_job(config: DictConfig) -> DictConfig:
    """Brings the preset up to date. `env.id`, which selects it, may read Hydra's runtime or `env_set`."""
    env = config.get("env") if PresetLayer.of(config) else None
    if not (isinstance(env, DictConfig) and OmegaConf.is_interpolation(env, "id") and hydra_node(config)):
        return with_current_preset(config)
    with hydra_job_context(config), env_override(dict(HydraConfig.get().job.env_set)):
        return with_current_preset(config)


def _resolve(config: DictConfig, written: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the resolved settings and the resolved hydra.job.env_set, as the running job will see them."""
    keys = [key for key in written if key in Settings.model_fields]
    if not select(written, "hydra.job.env_set"):
        values = copy.deepcopy({key: written[key] for key in keys})
        if "${" not in str(values) and "???" not in str(values):
            return values, {}
    with hydra_job_context(config):
        env_set = dict(HydraConfig.get().job.env_set) if "hydra" in written else {}
        with env_override(env_set):
            values = {key: config[key] for key in keys}
            for key, value in values.items():
                if OmegaConf.is_config(value):
                    values[key] = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if paths := runtime_paths(written):
            values["hydra_paths"] = paths
    return values, env_set


def _without_alias(key: Key) -> Key:
    """The key under `buffer` to which `_fill_in_buffer` moves one of SB3's buffer arguments."""
    if len(key) > 1 and key[0] == "algo" and key[1] in _BUFFER_ALIASES:
        return ("buffer", _BUFFER_ALIASES[key[1]], *key[2:])
    return key


def _undo_chdir(values: dict[str, Any], written: dict[str, Any]) -> None:
    """Anchors `output_dir` at the original directory, since hydra.job.chdir enters a new one each time."""
    runtime, output_dir = select(written, "hydra.runtime", {}), values.get("output_dir")
    if isinstance(output_dir, str) and Path(str(runtime.get("output_dir"))).resolve() == Path.cwd():
        values["output_dir"] = str(runtime["cwd"] / Path(output_dir).expanduser())


def _plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, enum_to_str=True))


def _chosen_by_user(written: dict[str, Any], typed: set[str], layer: PresetLayer | None) -> dict[str, Any]:
    """The values that the user set, by dotted key. Without a layer, only typed overrides are known."""
    return {
        key: value
        for key, value in flatten({key: written[key] for key in written if key != "hydra"}).items()
        if value is not None and (layer.is_chosen(key) if layer else key in typed)
    }


def _pin_sources(values: dict[str, Any], normalized: bool) -> None:
    """Replaces the paths of the run's starting points with {path, digest} dicts."""
    values["continue_from"] = pin_run(values.get("continue_from"))
    values["init_from"] = pin_weights(values.get("init_from"), with_statistics=normalized)
    for key in ("prefill", "demonstrations"):
        if (given := select(values, f"buffer.{key}")) is not None:
            sources = given if isinstance(given, list) else [given]
            values["buffer"][key] = [pin_transitions(source, f"buffer.{key}") for source in sources]


def _choose_step_keys(algo: dict[str, Any], chosen: dict[str, Any], typed: set[str]) -> None:
    """Keeps only one of each pair such as `n_steps` and `rollout_size`, and sets the other to None."""
    for sb3_key, key in _PER_TRANSITION_KEYS.items():
        if algo.get(sb3_key) is None or key not in algo:
            continue
        typed_key, typed_sb3_key = f"algo.{key}" in typed, f"algo.{sb3_key}" in typed
        chose_key, chose_sb3_key = f"algo.{key}" in chosen, f"algo.{sb3_key}" in chosen
        if chose_key and chose_sb3_key and typed_key == typed_sb3_key:  # otherwise the command line wins
            raise UsageError(
                f"algo.{key} and algo.{sb3_key} set the same thing. Keep algo.{key}, which means the same "
                f"at any env.n, and set algo.{sb3_key}=null; or the other way round."
            )
        key_wins = typed_key or (chose_key and not chose_sb3_key)
        algo[sb3_key if key_wins and algo[key] is not None else key] = None


def _fill_in_env(env: dict[str, Any]) -> None:
    """Decides `atari` and `frame_stack`, and keeps unused normalisation keys out of the run's id."""
    if env.get("atari", "auto") == "auto":
        env["atari"] = is_atari(str(env.get("id"))) and select(env, "kwargs.obs_type") != "ram"
    if env.get("frame_stack") is None:
        env["frame_stack"] = 4 if env["atari"] is True else 1
    if env.get("normalize", False) is False:
        for key in NORMALIZE_OPTIONS:
            env.pop(key, None)


def _fill_in_buffer(algo: dict[str, Any], buffer: Any, chosen: dict[str, Any], notes: list[str]) -> Any:
    """Returns the `buffer` section with SB3's buffer arguments moved into it, or None if on-policy."""
    if not isinstance(buffer, dict):
        return buffer
    aliased = {
        sb3_key: value for sb3_key in _BUFFER_ALIASES if (value := algo.pop(sb3_key, None)) is not None
    }
    touched = {
        key
        for key, value in chosen.items()
        if key.startswith("buffer.") and _DEFAULT_BUFFER.get(key) != value
    }
    if algo.get("on_policy"):
        if buffer.get("demonstrations"):
            raise UsageError(
                f"buffer.demonstrations: {algo.get('name')} keeps no replay buffer. Clone them with algo=bc, "
                "and start algo=ppo from that run with init_from."
            )
        if touched or aliased:
            notes.append(f"{algo.get('name')} keeps no replay buffer, so the buffer settings have no effect.")
        return None

    for sb3_key, value in aliased.items():
        name = _BUFFER_ALIASES[sb3_key]
        conflicting = (f"buffer.{name}", "buffer.policy") if name == "size" else (f"buffer.{name}",)
        if any(key.startswith(conflicting) for key in touched):
            raise UsageError(f"algo.{sb3_key} and the buffer settings set the same thing. Use buffer.{name}.")
        buffer[name] = value
    if str(buffer.get("_target_")).removeprefix("stable_baselines3.") == "HerReplayBuffer":
        buffer |= {"_target_": None, "her": True}
    if buffer.get("prioritized") is None:
        buffer["prioritized"] = algo.get("prioritized_by_default") or False
    for name in _PRIORITY_OPTIONS if buffer["prioritized"] is False else ():
        buffer.pop(name, None)  # so that a setting with no effect does not name another run
        if f"buffer.{name}" in touched:
            notes.append(f"buffer.{name} has no effect without buffer.prioritized=true.")

    amount = BUFFER_AMOUNT.get(str(buffer.get("policy")))
    for key in sorted(set(BUFFER_AMOUNT.values()) - {amount}):
        if amount and buffer.pop(key, None) is not None:
            notes.append(f"buffer.{key} has no effect with buffer={buffer['policy']}.")
    return buffer


def _notes_on_unused(values: dict[str, Any], chosen: Collection[str]) -> list[str]:
    """A note for each key in `chosen` that has no effect because its feature is switched off."""
    return [
        f"{key} has no effect without {switch}{on}."
        for switch, off, on, names in _SWITCHES
        if select(values, switch) == off
        for name in names
        if (key := f"{switch.rpartition('.')[0]}.{name}") in chosen
    ]


def _find_secrets(
    written: dict[str, Any], resolved: dict[str, Any], read: Mapping[str, str], env_set: Mapping[str, str]
) -> dict[Key, dict[str, str]]:
    """Finds the settings that hold an environment variable's text. Returns {key: {text: variable name}}.

    `written` is the config before its interpolations were `resolved`, and `read` has the variables that they
    read. A setting that merely repeats the text of an `env_set` variable counts too.
    """
    if not (read or env_set):
        return {}
    from_env_set = {text: name for name, value in env_set.items() for text in secrets.texts_in(str(value))}
    copied = select(written, "hydra.job.env_copy", [])  # Hydra copies these variables into env_set
    from_read = {text: name for name, value in read.items() for text in secrets.texts_in(value)}
    found = {}
    for key, as_written, value in _leaves(written, resolved):
        candidates = {
            text: name
            for text, name in from_env_set.items()
            if "env_set" in as_written or (len(text) >= secrets.DISTINCTIVE_LENGTH and name not in copied)
        }
        if "${" in as_written.replace("${tuned:", ""):
            candidates |= from_read
        texts: list[str] = []
        map_text(value, texts.append)
        held = {text: name for text, name in candidates.items() if any(text in each for each in texts)}
        if held and key[0] not in _NEVER_SECRET:
            found[key] = held
    return found


def _leaves(written: Any, resolved: Any, key: Key = ()) -> Iterator[tuple[Key, str, Any]]:
    """Yields the key, the unresolved text and the resolved value of each setting."""
    if isinstance(written, dict) and isinstance(resolved, dict):
        for name, value in resolved.items():
            yield from _leaves(written.get(name), value, (*key, name))
    else:
        yield key, str(written), resolved


def _concealed(settings: Settings, found: Mapping[Key, Mapping[str, str]]) -> Settings:
    """Replaces the secrets with placeholders.

    A setting such as `device` accepts only fixed words, so a placeholder fails validation. Such a value is no
    secret, and stays.
    """
    for key, names in found.items():
        placeholders = {text: secrets.placeholder(name, text) for text, name in names.items()}
        try:
            settings = Settings.from_dict(_replaced_under(settings.to_dict(), key, placeholders))
        except UsageError:
            secrets.forget(placeholders.values())
    return settings


def _replaced_under(values: Any, key: Key, placeholders: Mapping[str, str]) -> Any:
    if key and isinstance(values, dict):
        if key[0] not in values:
            return values
        return values | {key[0]: _replaced_under(values[key[0]], key[1:], placeholders)}
    return map_text(values, lambda text: secrets.replace_texts(text, placeholders, whole_words=False))


def revealed(settings: Settings) -> Settings:
    """The settings with their secrets' real text, for building envs and models. Never write them to disk."""
    values = settings.to_dict()
    plain = secrets.reveal(values)
    return settings if plain is values else Settings.from_dict(plain)
