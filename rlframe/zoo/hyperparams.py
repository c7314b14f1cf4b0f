"""Reading an RL Zoo hyperparameter file, which may have come from anyone."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlframe.errors import UsageError
from rlframe.zoo.entry import ClassName

# RL Zoo's names, and ours. The entries of its old her.yml each name their own algorithm.
ALGORITHMS = {
    **{name: name for name in ("a2c", "ars", "crossq", "ddpg", "dqn", "her", "ppo", "qrdqn", "sac")},
    **{name: name for name in ("td3", "tqc", "trpo", "maskable_ppo", "recurrent_ppo")},
    "ppo_lstm": "recurrent_ppo",
}

_FLAGS_LEFT_OUT = {
    "eval_env_kwargs": "Set them in env.eval_kwargs.",
    "gym_packages": "Name the one that registers the env, as in env.id=MODULE:ID.",
    "trained_agent": "To start from that agent too, add it as init_from.",
}

_MAX_BYTES = 256_000  # the largest of Zoo's own is 14 kB
_MAX_VALUES, _MAX_CHARACTERS, _MAX_DEPTH = 30_000, 2_000_000, 20


class _Loader(yaml.SafeLoader):
    """Reads 3e-4 as a number. PyYAML takes it for text, which is why Zoo's files say !!float."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class _SavedRun(dict):
    """An OrderedDict, which is how RL Zoo saves the config.yml and the args.yml of a run."""


def _saved_run(loader: _Loader, node: Any) -> _SavedRun:
    return _SavedRun(*loader.construct_sequence(node, deep=True))


# These of Python's tags are read as data. Nothing that they name is imported or called.
_PYTHON = "tag:yaml.org,2002:python/"
_Loader.add_constructor(f"{_PYTHON}object/apply:collections.OrderedDict", _saved_run)
_Loader.add_constructor(f"{_PYTHON}tuple", lambda loader, node: loader.construct_sequence(node, deep=True))  # type: ignore[arg-type]
_Loader.add_multi_constructor(f"{_PYTHON}name:", lambda loader, path, node: ClassName(path))


@dataclass(frozen=True)
class ZooFile:
    entries: dict[str, Any]
    notes: list[str]
    algo: str | None = None
    """If the file is a saved run's, and that says."""


def algorithm_named_by(path: Path) -> str:
    """ppo.yml, and also my-ppo.yml or ppo_lstm_tuned.yaml."""
    names = "|".join(sorted(ALGORITHMS, key=len, reverse=True))
    found = set(re.findall(rf"(?<![a-z0-9])({names})(?![a-z0-9])", path.stem.lower().replace("-", "_")))
    if len(found) > 1:
        found.discard("her")  # sac_her.yml
    if len(found) != 1:
        raise UsageError(
            f"The name {path.name} does not say which algorithm it is for. "
            f"Add --algo with one of: {' '.join(sorted(ALGORITHMS))}"
        )
    return found.pop()


def read_zoo_file(path: Path) -> ZooFile:
    if path.is_dir() and len(found := [*path.glob("config.yml"), *path.glob("*/config.yml")]) == 1:
        path = found[0]
    entries, notes = _load(path)
    if isinstance(entries, _SavedRun):
        return _of_saved_run(path.absolute(), dict(entries))
    if not isinstance(entries, dict) or not any(isinstance(entry, dict) for entry in entries.values()):
        raise UsageError(
            f"{path} has no entries. RL Zoo's files have an env id on a line of its own, "
            "with its hyperparameters indented below."
        )
    return ZooFile({str(name): entry for name, entry in entries.items()}, notes)


def _of_saved_run(path: Path, entry: dict[str, Any]) -> ZooFile:
    """The env and the algorithm are in args.yml, and in the path: ppo/Hopper-v4_1/Hopper-v4/config.yml."""
    if {"algo", "log_folder"} <= entry.keys():
        raise UsageError(f"{path} holds the flags of a run. Give the config.yml beside it.")
    flags = _load(path.with_name("args.yml"))[0] if path.with_name("args.yml").is_file() else {}
    flags = flags if isinstance(flags, dict) else {}
    folder = path.parent.name
    in_path = re.sub("^ALE-", "ALE/", folder) if re.search(r"-v\d+$", folder) else "default"
    algo = str(flags.get("algo") or path.parent.parent.parent.name)
    if isinstance(steps := flags.get("n_timesteps"), int) and steps > 0:
        entry["n_timesteps"] = steps
    if flags.get("env_kwargs"):
        entry["env_kwargs"] = flags["env_kwargs"]
    notes = [
        f"the run had --{flag.replace('_', '-')} {flags[flag]}, which is left out. {fix}"
        for flag, fix in _FLAGS_LEFT_OUT.items()
        if flags.get(flag)
    ]
    return ZooFile({str(flags.get("env") or in_path): entry}, notes, algo if algo in ALGORITHMS else None)


def _load(path: Path) -> tuple[Any, list[str]]:
    content = _read(path)
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        mappings = _mappings_within_limits(root, path) if root else []
        entries = yaml.load(content, _Loader)
    except RecursionError:
        raise _too_deep(path) from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # as in !!float x
        problem = str(error).replace('in "<byte string>", ', "at ")
        raise UsageError(f"{path} is not plain YAML: {problem}") from None
    notes = [note for mapping in mappings for note in _repeated_keys(mapping)]
    return entries, list(dict.fromkeys(notes))


def _read(path: Path) -> bytes:
    if path.suffix == ".py":
        raise UsageError(f"{path} is Python, which is never run here. Write its hyperparams out as YAML.")
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a file such as ppo.yml.") from None
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over {_MAX_BYTES // 1000} kB. If it holds hyperparameters, split it.")
    return content


def _mappings_within_limits(root: yaml.Node, path: Path) -> list[yaml.MappingNode]:
    """Walks the document as its aliases expand it, before anything is built from it."""
    mappings, values, characters = [], 0, 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        children = []
        if isinstance(node, yaml.MappingNode):
            mappings.append(node)
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        else:
            characters += len(node.value)
        values += len(children)
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise UsageError(f"{path} is too large once its aliases are expanded. Split it, or use fewer.")
        if depth > _MAX_DEPTH:
            raise _too_deep(path)
        pending += [(child, depth + 1) for child in reversed(children)]
    return mappings


def _too_deep(path: Path) -> UsageError:
    return UsageError(f"{path} nests over {_MAX_DEPTH} levels deep, or an alias holds itself. Flatten it.")


def _repeated_keys(mapping: yaml.MappingNode) -> list[str]:
    seen: dict[str, yaml.Node] = {}
    notes = []
    for key, value in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen and seen[key.value].value != value.value:
                line = key.start_mark.line + 1
                notes.append(f"line {line} repeats {key.value}. The last one counts, as in RL Zoo.")
            seen[key.value] = value
    return notes
