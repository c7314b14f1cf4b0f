"""The user's modules that a script or notebook imported before it started a run.

A run uses these as they are in memory. They may be older than their files, may hold data that they read
unobserved, and may have been given other constants.
"""

import ast
import inspect
import numbers
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from rlframe.config import secrets
from rlframe.config.digests import file_digest
from rlframe.errors import UsageError
from rlframe.runs.inputs.code import Code
from rlframe.runs.inputs.modules import code_digest, is_users, loaded_file
from rlframe.runs.inputs.named_files import files_named
from rlframe.runs.inputs.record import Input

_first_seen: dict[str, tuple[ModuleSpec | None, dict[str, Any]]] = {}
"""Each loaded module's spec, which a reload replaces, and the digests of its source and its data."""
_changed_by_training: set[str] = set()


def loaded_modules(code: Code, named: Iterable[str]) -> dict[str, Path]:
    """The run's modules that are already imported, which an import hook will not see."""
    modules = code.imported_by(named)
    if any(code.references_of(*each).imports_by_computed_name for each in modules.items()):
        others = (name for name in list(sys.modules) if is_users(loaded_file(name)) and "main__" not in name)
        modules = code.imported_by([*named, *others])
    return {name: file for name, file in modules.items() if name in sys.modules}


def data_held_by(code: Code, name: str, file: Path) -> list[str]:
    """The files that a loaded module may have read already, at its import or into a cache."""
    named, values = code.references_of(name, file), vars(sys.modules[name]).values()
    imported_folders = (each.absolute() for each in values if isinstance(each, Path))
    return files_named(named.texts_read_once, named.texts, [*code.folders_around(file), *imported_folders])


# Modules that are older than their files


def refuse_stale_modules(code: Code, modules: dict[str, Path]) -> None:
    """Refuses modules whose source or data was edited after the import."""
    for name, file, source in _with_sources(code, modules):
        module, data = sys.modules[name], data_held_by(code, name, file)
        now = {str(file): code_digest(source)} | {path: file_digest(Path(path)) for path in data}
        spec, then = _first_seen.get(name, (None, {}))
        if spec and spec is module.__spec__:
            edited = [path for path in now if then.get(path, now[path]) != now[path]]
        else:
            is_newer = file.stat().st_mtime > psutil.Process().create_time() - 1
            edited = [str(file)] if is_newer and _has_other_functions(module, file, source) else []
        if edited:
            raise UsageError(
                f"{code.name_of(Path(edited[0]))} was edited after this process imported {name}, so a run "
                f"would use the old version and record the new. Call importlib.reload({name}), or start "
                "Python again."
            )
        _first_seen[name] = module.__spec__, now


def forget_outputs(paths: Iterable[Path]) -> None:
    """Tells `refuse_stale_modules` of files that a run has written, whose changes are not edits."""
    for path in map(str, paths):
        for _, digests in _first_seen.values():
            digests.pop(path, None)


def _with_sources(code: Code, modules: dict[str, Path]) -> Iterator[tuple[str, Path, bytes]]:
    for name, file in modules.items():
        if loaded_file(name) == file and file.suffix == ".py" and (source := code.read(file)) is not None:
            yield name, file, source


def _has_other_functions(module: ModuleType, file: Path, source: bytes) -> bool:
    """Whether the loaded module has a function whose bytecode `source` does not produce."""
    if type(module.__loader__) is not SourceFileLoader:  # an import hook such as pytest's rewrites the code
        return False
    try:
        written = set(map(_bytecode, _nested(compile(source, file, "exec", dont_inherit=True))))
    except SyntaxError:
        return True
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    members = [member for owner in (module, *classes) for member in vars(owner).values()]
    loaded = (each.__code__ for each in members if isinstance(each, FunctionType))
    return any(code.co_filename == str(file) and _bytecode(code) not in written for code in loaded)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _bytecode(code: CodeType) -> tuple[Any, ...]:
    constants = tuple(_bytecode(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_code, code.co_names, constants


# Constants whose value is not the one in their file


def assigned_constants(code: Code, modules: dict[str, Path]) -> list[Input]:
    """The constants that differ from their source, as after `envs.SCALE = 3` or an edit without a reload."""
    return [
        Input("constant", name, secrets.digest(value) if isinstance(value, str) else str(value))
        for name, value in _differing_constants(code, modules).items()
        if name not in _changed_by_training
    ]


@contextmanager
def ignoring_assignments(code: Code, modules: dict[str, Path]) -> Iterator[None]:
    """Wraps a run. A value that changes meanwhile is the state of training, and no constant."""
    before = _differing_constants(code, modules)
    try:
        yield
    finally:
        after = _differing_constants(code, modules)
        _changed_by_training.update(name for name, _ in before.items() ^ after.items())


def _differing_constants(code: Code, modules: dict[str, Path]) -> dict[str, Any]:
    scans = {name: _scan(source) for name, _, source in _with_sources(code, modules)}
    variables = set().union(*(assigned for _, assigned in scans.values()))
    found = {}
    for name, (constants, _) in scans.items():
        for path, written in constants.items():
            value = written if path[-1] in variables else _look_up(sys.modules[name], path, written)
            if isinstance(value, numbers.Number | str | None) and value != written:
                found[".".join((name, *path))] = value
    return found


def _look_up(thing: Any, path: tuple[str, ...], default: Any) -> Any:
    """The attribute at `path`. Below a function, the last name is that of a parameter with a default."""
    for name in path:
        if isinstance(thing, FunctionType):
            parameter = inspect.signature(thing).parameters.get(name)
            return parameter.default if parameter else default
        if name not in getattr(thing, "__dict__", ()):
            return default
        thing = vars(thing)[name]
    return thing


@cache
def _scan(source: bytes) -> tuple[dict[tuple[str, ...], Any], set[str]]:
    """A module's literal constants by their path, and the names that its own code assigns to later."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return {}, set()
    assigned = set()
    for node in ast.walk(tree):
        match node:
            case ast.Global(names):
                assigned.update(names)
            case ast.Attribute(owner, name, ast.Store()) if getattr(owner, "id", None) != "self":
                assigned.add(name)
    return dict(_constants(tree.body, ())), assigned


def _constants(body: list[ast.stmt], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    bindings = Counter(name for statement in body for name in _names_bound_by(statement))
    for statement in body:
        values: dict[tuple[str, ...], ast.expr | None] = {}
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                values = {(name,): value}
            case ast.FunctionDef(name, arguments, _, []):
                positional = [*arguments.posonlyargs, *arguments.args]
                pairs = [
                    *zip(positional[::-1], arguments.defaults[::-1], strict=False),
                    *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
                ]
                values = {(name, each.arg): default for each, default in pairs}
            case ast.ClassDef(name, body=inner) if bindings[name] == 1:
                yield from _constants(inner, (*path, name))
        for names, literal in values.items():
            if literal and bindings[names[0]] == 1 and not bindings["*"]:
                with suppress(ValueError, TypeError):
                    yield (*path, *names), ast.literal_eval(literal)


def _names_bound_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name
        case ast.Name(name, ast.Store()):
            yield name
        case ast.alias(name, alias):
            yield alias or name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names_bound_by(child)
