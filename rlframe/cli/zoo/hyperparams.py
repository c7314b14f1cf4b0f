"""Reading RL Zoo's hyperparameter files: their entries, their algorithm, and the Python inside them.

A file may come from anyone. RL Zoo passes some settings to `eval`; here they are parsed as data, and never
run.
"""

import ast
import operator
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from rlframe.config.limits import check_yaml_file
from rlframe.config.values import reason_of
from rlframe.errors import UsageError

_FLAGS_LEFT_OUT = {
    "eval_env_kwargs": "Set them in env.eval_kwargs.",
    "gym_packages": "Name the one that registers the env, as in env.id=MODULE:ID.",
    "trained_agent": "To start from that agent too, add it as init_from.",
}


class _Loader(yaml.SafeLoader):
    """A safe loader that notes repeated keys, and reads 3e-4 as a number, which PyYAML takes for text."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.notes: list[str] = []

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        self.notes += _repeated_keys(mapping)
        return mapping


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class _SavedRun(dict):
    """An OrderedDict, which is how RL Zoo saves the config.yml and the args.yml of a run."""


def _saved_run(loader: _Loader, node: Any) -> _SavedRun:
    return _SavedRun(*loader.construct_sequence(node, deep=True))


# These Python tags are read as data. Nothing that they name is imported or called.
_PYTHON = "tag:yaml.org,2002:python/"
_Loader.add_constructor(f"{_PYTHON}object/apply:collections.OrderedDict", _saved_run)
_Loader.add_constructor(f"{_PYTHON}tuple", lambda loader, node: loader.construct_sequence(node, deep=True))  # type: ignore[arg-type]
_Loader.add_multi_constructor(f"{_PYTHON}name:", lambda loader, path, node: ClassName(path))


@dataclass(frozen=True)
class ZooFile:
    entries: dict[str, Any]
    notes: list[str]
    algo: str | None = None
    """What a saved run calls its algorithm."""


def read_zoo_file(path: Path) -> ZooFile:
    if path.is_dir() and len(found := [*path.glob("config.yml"), *path.glob("*/config.yml")]) == 1:
        path = found[0]
    entries, notes = _load(path)
    if isinstance(entries, _SavedRun):
        return _read_saved_run(path.absolute(), dict(entries))
    if not isinstance(entries, dict) or not any(isinstance(entry, dict) for entry in entries.values()):
        raise UsageError(
            f"{path} has no entries. RL Zoo's files have an env id on a line of its own, "
            "with its hyperparameters indented below."
        )
    return ZooFile({str(name): entry for name, entry in entries.items()}, notes)


def _read_saved_run(path: Path, entry: dict[str, Any]) -> ZooFile:
    """Reads the config.yml of a run. Its env and algorithm come from args.yml, or else from its path.

    Such a path is ppo/Hopper-v4_1/Hopper-v4/config.yml.
    """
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
    return ZooFile({str(flags.get("env") or in_path): entry}, notes, algo)


def _load(path: Path) -> tuple[Any, list[str]]:
    if path.suffix == ".py":
        raise UsageError(f"{path} is Python, which is never run here. Write its hyperparams out as YAML.")
    try:
        check_yaml_file(path)
        loader = _Loader(path.read_bytes())
        return loader.get_single_data(), loader.notes
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a file such as ppo.yml.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # as in !!float x
        problem = str(error).replace('in "<byte string>", ', "at ")
        raise UsageError(f"{path} is not plain YAML: {problem}") from None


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


# Which algorithm a file is for. The file does not say, so its name has to.

# RL Zoo's names, and rlframe's. In her.yml, each entry names its own algorithm.
ALGORITHMS = {
    **{name: name for name in ("a2c", "ars", "crossq", "ddpg", "dqn", "her", "ppo", "qrdqn", "sac")},
    **{name: name for name in ("td3", "tqc", "trpo", "maskable_ppo", "recurrent_ppo")},
    "ppo_lstm": "recurrent_ppo",
}

# A word that turns one algorithm into another, wherever it stands in a name.
_VARIANTS = {
    r"mask|masks|masked|masking|maskable|actionmasks?": ("ppo", "maskable_ppo"),
    r"lstm|recurrent|rnn": ("ppo", "ppo_lstm"),
    r"qr|quantile": ("dqn", "qrdqn"),
}
# Words for other methods that build on one of ALGORITHMS. Importing them would silently train the base.
_OTHER_METHODS = (
    r"bc|c51|cql|discrete_?sac|sac_?discrete|double|dueling|droq|drq|gru|iqn|lag|lagrangian|noisy|per|"
    r"prioriti[sz]ed|rainbow|redq|rnd|icm|simba|transformer"
)


def algorithm_named_by(name: str) -> str:
    """The algorithm in a file name such as ppo.yml or ppo_mask_tuned.yaml. Refuses an ambiguous name."""
    words = re.sub(r"[^a-z0-9]+", "_", name.lower())
    words = words.replace("recurrent_ppo", "ppo_lstm").replace("cross_q", "crossq")
    plain_names = "|".join(each for each in ALGORITHMS if "_" not in each)
    found = set(_whole_words(plain_names, words))
    if len(found) > 1:
        found.discard("her")  # sac_her.yml
    for pattern, (base, variant) in _VARIANTS.items():
        if _whole_words(pattern, words) and found:
            found = found - {base} | {variant}
    if len(found) != 1 or _whole_words(_OTHER_METHODS, words):
        raise UsageError(
            f"The name {name} does not say which algorithm it is for. "
            f"Add --algo with one of: {' '.join(sorted(ALGORITHMS))}"
        )
    return found.pop()


def _whole_words(pattern: str, words: str) -> list[str]:
    return re.findall(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", words)


# Entries, and the Python expressions in them

_ALWAYS_INSTALLED = ("gymnasium", "stable_baselines3", "sb3_contrib", "torch")
_MAX_LENGTH, _MAX_REPEATED = 5_000, 100
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
# The modules that these names stand for in RL Zoo's expressions.
_MODULE_ALIASES = {"nn": "torch.nn", "th": "torch", "np": "numpy", "gym": "gymnasium"}


@dataclass(frozen=True)
class ClassName:
    """The import path of a class that an expression names. It is never imported here."""

    path: str


class Entry:
    """The hyperparameters of one env. Converting a setting takes it out, so none is dropped unnoticed."""

    def __init__(self, name: str, settings: Any) -> None:
        if not isinstance(settings, Mapping):
            raise UsageError("it holds no hyperparameters. Indent them below the env id.")
        self.name = name
        self.remaining = {str(key): value for key, value in settings.items()}
        self.notes: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        value = self.remaining.pop(key, None)
        return default if value is None else value

    def take_as(self, kind: Any, key: str, default: Any = None) -> Any:
        value = self.take(key, default)
        return None if value is None else validated(kind, value, key)

    def take_expression(self, key: str) -> Any:
        value = self.take(key)
        return read_expression(value, key) if isinstance(value, str) else value

    def take_mapping(self, key: str) -> dict[str, Any]:
        return as_mapping(self.take_expression(key), key)

    def take_targets(self, key: str) -> list[dict[str, Any]]:
        """Wrappers or callbacks: one or a list, each an import path or {import path: arguments}."""
        given, targets = self.take(key, []), []
        for item in given if isinstance(given, list) else [given]:
            if isinstance(item, dict) and len(item) != 1:
                raise UsageError(f"{key}: {item!r:.80} is not one class. Indent its arguments further.")
            path, arguments = next(iter(item.items())) if isinstance(item, dict) else (item, {})
            arguments = as_data(as_mapping(arguments, key), key)
            targets.append({"_target_": self.import_path(path, key), **arguments})
        return targets

    def import_path(self, name: Any, key: str) -> str:
        path = name.path if isinstance(name, ClassName) else name
        if not (isinstance(path, str) and "." in path and all(map(str.isidentifier, path.split(".")))):
            raise UsageError(f"{key}: {path!r:.80} is not an import path. Write it as module.Name.")
        if (package := path.partition(".")[0]) not in _ALWAYS_INSTALLED:
            self.notes.append(f"{key}: {path} needs {package} installed.")
        return path

    def leave_out(self, key: str, reason: str) -> None:
        self.notes.append(f"{key} is left out: {reason}")


def validated(kind: Any, value: Any, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"{key}={value!r:.80}: {reason_of(error.errors()[0])}.") from None


def as_mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UsageError(f"{key}={value!r:.80}: expected names with values, as in dict(name=value).")
    return dict(value or {})


def as_data(value: Any, key: str) -> Any:
    """Returns `value`, or raises if a config would read it differently than RL Zoo does."""
    if isinstance(value, dict):
        if "_target_" in value:
            raise UsageError(
                f"{key}: a config would call what _target_ names, and RL Zoo does not. Remove it."
            )
        return {as_data(name, key): as_data(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [as_data(item, key) for item in value]
    if isinstance(value, ClassName):
        raise UsageError(f"{key}: a config cannot hold {value.path} here. Write out a value, or quote it.")
    if not isinstance(value, str | int | float | None):
        raise UsageError(f"{key}: a config cannot hold {value!r:.80}. Put it in quotes.")
    return value


def read_expression(text: str, key: str) -> Any:
    """Evaluates literals, dict(...), plain arithmetic and the names of classes, and refuses all else."""
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"{key} is over {_MAX_LENGTH:,} characters long. Write it as a YAML mapping.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        return _evaluate_literal(tree.body, key)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise UsageError(f"{key}: cannot read {text!r:.80}. Write it as dict(name=value, ...).") from None


def _evaluate_literal(node: ast.expr, key: str) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str()):
            return node.value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate_literal(item, key) for item in items]
        case ast.Dict(keys=names, values=values) if all(isinstance(name, ast.Constant) for name in names):
            return {
                _evaluate_literal(n, key): _evaluate_literal(v, key)
                for n, v in zip(names, values, strict=True)
                if n
            }
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=pairs) if all(pair.arg for pair in pairs):
            return {pair.arg: _evaluate_literal(pair.value, key) for pair in pairs}
        case ast.UnaryOp(op=ast.USub(), operand=operand) if _is_number(
            number := _evaluate_literal(operand, key)
        ):
            return -number
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            first, second = _evaluate_literal(left, key), _evaluate_literal(right, key)
            repeats = isinstance(sign, ast.Mult) and _is_short_repetition(first, second)
            if repeats or (_is_number(first) and _is_number(second)):
                return _ARITHMETIC[type(sign)](first, second)
        case ast.Name() | ast.Attribute():
            module, *rest = parts = ast.unparse(node).split(".")
            if all(part.isidentifier() and not part.startswith("__") for part in parts):
                path = ".".join([_MODULE_ALIASES.get(module, module), *rest])
                return float("inf") if path == "numpy.inf" else ClassName(path)
    raise UsageError(f"{key}: {ast.unparse(node):.80} is code, which is never run here. Write out its value.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_short_repetition(items: Any, times: Any) -> bool:
    """Whether `items * times` is a short list of numbers, as in [256] * 3."""
    is_numbers = isinstance(items, list) and all(map(_is_number, items))
    return is_numbers and isinstance(times, int) and len(items) * times <= _MAX_REPEATED
