"""Presets: tuned settings for an algorithm and an env id, read from presets/<algorithm>.yaml.

A preset wins over rlframe's defaults, and loses to whatever the user sets. It depends on `env.id`, which is
known only after the user's files and overrides are merged. So `PresetLayer` records which keys the user has
set, and fills in the others afterwards. The layer stays attached to its config, so a script that changes
`config.env.id` before training still gets that env's preset.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import AnyNode, DictConfig, ListConfig, Node, OmegaConf, flag_override

from rlframe.config.limits import check_yaml
from rlframe.config.nested import flatten, is_under, select
from rlframe.config.schema import CallbackSettings, Settings
from rlframe.errors import UsageError, did_you_mean

Preset = dict[str, Any]


SELECTORS = ("preset", "algo.name", "env.id")
"""The keys that choose the preset."""
_CACHE_KEY = "rlframe.preset_layer"


def builtin_config_dir() -> Path:
    return Path(str(files("rlframe.conf")))


def project_config_dirs() -> list[Path]:
    """The project's ./conf as a list, which is empty if there is no such folder."""
    local = Path("conf").resolve()
    return [local] if local.is_dir() and local != builtin_config_dir().resolve() else []


def hydra_node(config: DictConfig) -> Any:
    """The config's `hydra` node, which Hydra removes inside a job. None if Hydra did not compose it."""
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
    """The names of a config group's files, both built-in and in ./conf."""
    folders = [builtin_config_dir(), *project_config_dirs()]
    return sorted({path.stem for folder in folders for path in (folder / group).glob("*.yaml")})


def is_atari(env_id: str) -> bool:
    return "ALE/" in env_id or "NoFrameskip-" in env_id


def presets_of(algo: str, folder: Path | None = None) -> dict[str, Preset]:
    """An algorithm's presets by env id: the built-in ones, or those in the user's `folder`."""
    file = _preset_file(algo, folder or builtin_config_dir())
    return _parse(file, file.read_bytes()) if file else {}


def find_presets(algo: str, env_id: str, user_dirs: Sequence[Path] = ()) -> list[tuple[Path, Preset]]:
    """The matching preset of each config folder, with its file. Later ones win.

    The entry `atari` matches any Atari game that has no entry of its own.
    """
    found = []
    for folder in dict.fromkeys([builtin_config_dir(), *reversed(user_dirs)]):
        presets = presets_of(algo, folder)
        if preset := presets.get(env_id) or (is_atari(env_id) and presets.get("atari")):
            found.append((folder / "presets" / f"{algo}.yaml", preset))
    return found


def _preset_file(algo: str, folder: Path) -> Path | None:
    """Lists the folder instead of building a path, since an algorithm's name may be any text."""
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


@dataclass
class PresetLayer:
    """Merges presets into one config, and can take them out again when `env.id` changes."""

    folders: list[Path]
    """The user's config folders, in Hydra's order."""
    algos: list[str] = field(default_factory=list)
    """The files of the `algo` group that were composed, each after those that it builds on."""
    defaults: dict[str, int] = field(default_factory=dict)
    """The keys that have a default, each with the index in `algos` of the first whose preset may set it."""
    fixed: set[str] = field(default_factory=set)
    """The keys that the user has set, and that no preset changes."""
    plain_sections: set[str] = field(default_factory=set)
    """The sections that were given as plain values. No preset changes them, as any may be the user's."""
    user_algo_keys: set[str] = field(default_factory=set)
    """The keys that the user's own files of the `algo` group set."""
    files: list[str] = field(default_factory=list)
    """The preset files that are merged in, as messages name them."""
    _selection: tuple[Any, ...] | None = None
    """The values of SELECTORS for which the presets were merged."""
    _replaced: dict[str, list[Any]] = field(default_factory=dict)
    """For each key that a preset has set, its earlier value in a list, or [] if the key was absent."""
    _last_seen: dict[str, Any] | None = None
    """The config's values when `watch` was called."""

    @classmethod
    def of(cls, config: DictConfig) -> Self | None:
        """The config's layer. None if the config was not composed from rlframe's files."""
        algo = config._get_node("algo", validate_access=False)
        return OmegaConf.get_cache(algo).get(_CACHE_KEY) if isinstance(algo, DictConfig) else None

    def attach(self, config: DictConfig) -> None:
        """Stores the layer in the `algo` node's cache, which is copied and pickled with the config.

        The root's cache would not do, because Hydra replaces it in a sweep.
        """
        if isinstance(algo := config._get_node("algo", validate_access=False), DictConfig):
            OmegaConf.get_cache(algo)[_CACHE_KEY] = self

    def add_file(self, name: str, values: Mapping[str, Any], is_built_in: bool) -> None:
        """Records the keys that one file of the defaults list sets. `name` is such as algo/sac."""
        keys = set(self._keys(values))
        if name.startswith("algo/"):
            # An algorithm's own presets win over its config file, which wins over inherited presets.
            self.defaults |= dict.fromkeys(keys, len(self.algos))
            self.user_algo_keys |= set() if is_built_in else keys
            self.algos += [] if name.startswith("algo/base/") else [name.removeprefix("algo/")]
            self.fixed -= keys
        elif is_built_in and not re.fullmatch(r"experiment/.*|buffer/(?!total|base/).*", name):
            self.defaults |= dict.fromkeys(keys, 0)
            self.fixed -= keys
        else:
            self.fixed |= keys

    def is_chosen(self, key: str) -> bool:
        """Whether the key's value is the user's, and neither rlframe's default nor a preset's."""
        is_users_default = key in self.user_algo_keys and not is_under(key, *self._replaced)
        return is_users_default or key in self.fixed

    def prepare_override(self, config: DictConfig, key: str, value: Any) -> None:
        """Records an override before Hydra applies it. A preset's list or dict is cleared, and not merged."""
        keys = [key] if key in self.defaults else list(self._keys({key: value}))
        self.fixed.update(keys)
        for each in keys:
            if each in self._replaced and OmegaConf.is_config(_node(config, each)):
                OmegaConf.update(config, each, None, merge=False)
        for each in self._replaced:  # as for net_arch.pi=[64], where the preset's net_arch is a list
            if isinstance(_node(config, each), ListConfig) and re.match(rf"{re.escape(each)}\.\D", key):
                OmegaConf.update(config, each, None, merge=False)

    def is_current(self, config: DictConfig) -> bool:
        """Whether the merged presets are still those that the config selects."""
        return self._selection == _selection(config)

    def merge_into(self, config: DictConfig) -> None:
        """Merges the presets that the config now selects, in place of those that it selected before."""
        self._selection = choice, name, env_id = _selection(config)
        with flag_override(config, ["struct", "readonly"], False):
            self.unmerge(config)
            if choice != "auto" or env_id is None:
                return
            for rank, algo in self._ranked_algos(name):
                for file, preset in find_presets(algo, env_id, self.folders):
                    self._merge(config, self._as_config(config, preset, file), rank)
                    is_built_in = file.is_relative_to(builtin_config_dir())
                    self.files.append(f"{'built-in' if is_built_in else 'your'} presets/{algo}.yaml")

    def watch(self, config: DictConfig) -> None:
        """Starts tracking assignments to the config, for `note_assignments`."""
        self._last_seen = {}
        for key, node in _leaves(config):
            self._last_seen[key] = _written(node)
            if type(node) is AnyNode:
                node.__class__ = _UnassignedNode

    def note_assignments(self, config: DictConfig) -> None:
        """Marks the keys that a script has assigned, added or deleted since `watch` as set by the user."""
        if (last_seen := self._last_seen) is None:
            return
        leaves = dict(_leaves(config))
        self.fixed |= last_seen.keys() ^ leaves.keys()
        self.fixed |= {
            key
            for key, node in leaves.items()
            if type(node) is AnyNode or _written(node) != last_seen.get(key)
        }

    def _keys(self, values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
        """The dotted keys that `values` set. A schedule or a `_target_` dict counts as one value."""
        for name, value in values.items():
            key = f"{prefix}{name}"
            if isinstance(value, Mapping) and not (
                key in self.defaults and {"_target_", "schedule"} & {*value}
            ):
                yield from self._keys(value, f"{key}.")
            elif value != "???":
                yield key

    def _ranked_algos(self, name: str | None) -> list[tuple[int, str]]:
        """The algorithms whose presets apply, each with its rank, which is its position in `algos`."""
        ranked = list(enumerate(self.algos))
        if name is None or name in self.algos:
            return ranked
        is_built_in = any(file.stem == name for file in (builtin_config_dir() / "algo").glob("*.yaml"))
        if is_built_in:  # the user's file has a built-in algorithm's name, and may not build on that config
            return ranked if len(ranked) > 1 else [(-1, name), *ranked]
        return [*ranked, (len(ranked), name)]

    def unmerge(self, config: DictConfig) -> None:
        """Restores the values that the presets replaced, except where the user has set a key since."""
        for key, original in reversed(self._replaced.items()):
            if not self._is_fixed(key):
                section, _, name = key.rpartition(".")
                parent: Any = _node(config, section) if section else config
                if original:
                    parent[name] = original[0]
                else:
                    del parent[name]
        self._replaced, self.files = {}, []

    def _is_fixed(self, key: str) -> bool:
        return any(is_under(key, each) or is_under(each, key) for each in self.fixed | self.plain_sections)

    def _as_config(self, config: DictConfig, preset: Preset, file: Path) -> dict[str, Any]:
        """Validates a preset and nests it like a config, leaving out the parts that do not apply."""
        written = {
            key: _written(node)
            for key in config
            if key != "hydra" and (node := _node(config, str(key))) is not None
        }
        values = {key: copy.deepcopy(preset[key]) for key in preset.keys() & Settings.model_fields.keys()}
        for section in values.keys() & {"algo", "env", "buffer", "callbacks"}:
            if not isinstance(values[section], dict):
                raise UsageError(f"{file}: {section} takes keys, as in `env: {{n: 8}}`, and not an option.")
        for key in flatten(values).keys() & SELECTORS:
            raise UsageError(f"{file}: {key} chooses the preset, so a preset cannot set it.")
        if select(values, "buffer.policy"):
            raise UsageError(f"{file}: buffer.policy comes with buffer=OPTION. Choose that in an experiment.")

        for key in (key for key in preset if key not in Settings.model_fields):
            if key in written["algo"]:
                values.setdefault("algo", {})[key] = preset[key]
            elif f"${{tuned:{key}" not in str(written):
                raise UsageError(
                    f"{file}: {key} is not a setting of this algorithm."
                    f"{did_you_mean(str(key), written['algo'])} "
                    f"An argument of your own class goes in `algo: {{{key}: ...}}`."
                )

        # A preset cannot switch on a built-in callback or change the kind of buffer. It may add a
        # callback of the user's own.
        values["callbacks"] = {
            name: spec
            for name, spec in values.get("callbacks", {}).items()
            if select(written, f"callbacks.{name}")
            or (name not in CallbackSettings.model_fields and select(spec, "_target_"))
        }
        policy = select(written, "buffer.policy")
        if policy != "total":
            values.get("buffer", {}).pop("size", None)
        return {key: value for key, value in values.items() if value != {} and (key != "buffer" or policy)}

    def _merge(self, section: DictConfig, values: dict[str, Any], rank: int, prefix: str = "") -> None:
        for name, value in values.items():
            key, node = f"{prefix}{name}", section._get_node(name, validate_access=False)
            if isinstance(value, dict) and isinstance(node, DictConfig) and not node._is_none():
                self._merge(node, value, rank, f"{key}.")
            elif not self._is_fixed(key) and self._may_set(key, rank):
                self._replaced.setdefault(key, [] if node is None else [_written(node)])
                section[name] = value

    def _may_set(self, key: str, rank: int) -> bool:
        """False if a config derived from the preset's algorithm sets this key, or a part of it."""
        return all(
            first <= rank or (first == 0 and each not in self.user_algo_keys)
            for each, first in self.defaults.items()
            if is_under(each, key)
        )


class _UnassignedNode(AnyNode):
    """Turns into a plain node on assignment, so that `config.env.n = 1` is noticed even if it was 1."""

    def _set_value(self, value: Any, flags: dict[str, bool] | None = None) -> None:
        super()._set_value(value, flags)
        self.__class__ = AnyNode  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> AnyNode:
        node = super().__deepcopy__(memo)
        node.__class__ = _UnassignedNode
        return node


def with_current_preset(config: DictConfig) -> DictConfig:
    """The config, or a copy with the right preset if a script has changed one of SELECTORS."""
    if (layer := PresetLayer.of(config)) and not layer.is_current(config):
        config = copy.deepcopy(config)
        layer = PresetLayer.of(config) or layer
        layer.note_assignments(config)
        layer.merge_into(config)
        layer.watch(config)
    return config


def tuned(key: str, default: Any, *, _root_: DictConfig) -> Any:
    """The resolver for `${tuned:KEY,DEFAULT}`, with which a user's file reads a value from the preset."""
    layer = PresetLayer.of(_root_) or PresetLayer(project_config_dirs())
    choice, name, env_id = _selection(_root_)
    value = default
    for _, algo in layer._ranked_algos(name) if choice == "auto" and env_id else ():
        for _, preset in find_presets(algo, env_id, layer.folders):
            value = select(preset, key, value)
    # A bare list or dict breaks `--cfg job --resolve`.
    return OmegaConf.create(value) if isinstance(value, list | dict) else value


def _selection(config: DictConfig) -> tuple[Any, ...]:
    """The values of SELECTORS, with None for any that cannot be resolved yet."""
    choice, name, env_id = (
        OmegaConf.select(config, key, default=default, throw_on_resolution_failure=False)
        for key, default in zip(SELECTORS, ("auto", None, None), strict=True)
    )
    return choice, name and str(name), env_id and str(env_id)


def _node(config: DictConfig, key: str) -> Node | None:
    """The node at a dotted key. Unlike `OmegaConf.select`, this resolves no interpolation."""
    node: Any = config
    for name in key.split("."):
        node = node._get_node(name, validate_access=False) if isinstance(node, DictConfig) else None
    return node


def _leaves(section: DictConfig, prefix: str = "") -> Iterable[tuple[str, Node]]:
    for name in section.keys():  # noqa: SIM118  (unlike iteration, this takes a section that is None)
        node: Any = section._get_node(name)
        if not isinstance(node, DictConfig):
            yield f"{prefix}{name!s}", node
        elif prefix or name != "hydra":
            yield from _leaves(node, f"{prefix}{name!s}.")


def _written(node: Node) -> Any:
    """The node's value, with interpolations unresolved."""
    return OmegaConf.to_container(node) if isinstance(node, DictConfig | ListConfig) else node._value()
