"""Handling `${...}` in configs: checking references, and keeping Hydra's runtime paths valid after a move.

Throughout, `written` is a config as plain values with its interpolations unresolved.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write

from rlframe.config import secrets
from rlframe.config.limits import Extent
from rlframe.config.nested import flatten, is_under, map_text
from rlframe.config.schema import Settings
from rlframe.errors import UsageError, did_you_mean

_REFERENCE = re.compile(
    r"\$\{\s*(?:hydra:\.\.|oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?([\w.-]++)(?!:)"
)
# Stands for the run's folder until that has a name. The name comes from the settings, which may refer to it.
_UNNAMED_RUN_FOLDER = "/<run folder>"


def check_custom_keys(written: dict[str, Any], typed: list[str], folders: list[Path]) -> list[str]:
    """Refuses a top-level key that is not a setting and that no setting refers to, as a likely typo.

    If the key was not typed and an unused file in `folders` refers to it, a note is returned instead.
    """
    leaves = flatten(written)
    unread = {key for key in leaves if key.partition(".")[0] not in {"hydra", *Settings.model_fields}}
    readers = leaves.keys() - unread
    while readers and unread:
        targets = [target for key in readers for target in _references(key, str(leaves[key]))]
        readers = {key for key in unread if _overlaps(key, targets)}
        unread -= readers
    if not unread:
        return []
    patterns = ("*.yaml", "*/*.yaml", "*/*/*.yaml")
    files = [file for folder in folders for pattern in patterns for file in folder.glob(pattern)]
    elsewhere = [target for file in files for target in _references("", file.read_text(errors="replace"))]
    for key in sorted(unread):
        if _overlaps(key, typed) or not _overlaps(key, elsewhere):
            raise UsageError(
                f"{key} is not a setting, and no setting reads ${{{key}}}."
                f"{did_you_mean(key, Settings.model_fields)} Remove it; `--cfg job` lists the keys."
            )
    return [f"{key} has no effect: no setting of this run reads it." for key in sorted(unread)]


def _references(key: str, text: str) -> Iterator[str]:
    """The dotted keys that `text` refers to. Relative references are resolved from `key`."""
    for target in _REFERENCE.findall(text):
        levels = len(target) - len(target.lstrip("."))
        yield ".".join([*(key.split(".")[:-levels] if levels else []), target.strip(".")])


def _overlaps(key: str, targets: list[str]) -> bool:
    """Whether `key` is one of `targets`, lies under one, or contains one."""
    return any(is_under(key, target) or is_under(target, key) for target in targets)


def check_expansion(written: Any) -> None:
    """Refuses a config that would be too large once its references are resolved.

    References to references can double the size with each line. Cycles are left for OmegaConf to report.
    """
    extents: dict[str, Extent] = {}

    def extent_of(key: str, value: Any) -> Extent:
        if key not in extents:
            is_text = isinstance(value, str)
            extents[key] = Extent()
            extent, subject = Extent(characters=len(value) if is_text else 0), key or "The config"
            for name, part in _parts(value).items():
                extent.add(extent_of(f"{key}.{name}".removeprefix("."), part), subject)
            if is_text and "${" in value:
                for target in _references(key, re.sub(r"\[([\w.-]+)\]", r".\1", value)):
                    extent.add(extent_of(target, _find(written, target)), subject)
            extents[key] = extent
        return extents[key]

    extent_of("", written)


def _parts(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(name): part for name, part in items}


def _find(tree: Any, key: str) -> Any:
    for name in key.split("."):
        is_index = isinstance(tree, list) and name.isdecimal() and int(name) < len(tree)
        tree = tree[int(name)] if is_index else tree.get(name) if isinstance(tree, dict) else None
    return tree


def detached(node: DictConfig | ListConfig) -> Any:
    """Converts a part of a larger config to plain values, resolving its references to the rest."""
    written: Any = OmegaConf.to_container(node, enum_to_str=True)
    root: Any = node._get_root()
    if root is node:
        return written
    outer_keys = {
        "",
        *(root.keys() if isinstance(root, DictConfig) else ()),
    }  # "" begins a relative reference
    for key, value in list(written.items() if isinstance(written, dict) else enumerate(written)):
        if isinstance(value, dict | list):
            written[key] = detached(node[key])
        elif any(target.partition(".")[0] in outer_keys for target in _REFERENCE.findall(str(value))):
            with secrets.recording_variables() as read:
                found = node[key]
            if isinstance(found, str):  # keeps ${oc.env:...}, so that the text is still known as a secret
                found = secrets.as_references(found, read)
            written[key] = detached(found) if OmegaConf.is_config(found) else found
    return written


@contextmanager
def hydra_job_context(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:...}` resolve before the job starts, in a config that still has its `hydra` node."""
    outer = HydraConfig.instance().cfg
    if "hydra" in config:
        HydraConfig.instance().set_config(config)
        hydra: Any = HydraConfig.get()
        if OmegaConf.is_missing(hydra.runtime, "output_dir"):
            with read_write(hydra):
                hydra.runtime.output_dir = _UNNAMED_RUN_FOLDER
    try:
        yield
    finally:
        HydraConfig.instance().cfg = outer


def runtime_paths(written: dict[str, Any]) -> dict[str, str]:
    """The values of the `${hydra:runtime...}` directories that the config uses. Needs a Hydra job context."""
    text = str({key: value for key, value in written.items() if key != "hydra"})
    names = [name for name in ("cwd", "output_dir") if re.search(rf"hydra:\s*runtime\.{name}", text)]
    paths = {name: getattr(HydraConfig.get().runtime, name) for name in names}
    return {name: path for name, path in paths.items() if path != "/"}


def check_output_dir(settings: Settings) -> None:
    if settings.output_dir.startswith(_UNNAMED_RUN_FOLDER):
        raise UsageError(
            "output_dir cannot be ${hydra:runtime.output_dir}, which is the run's folder and lies inside "
            "output_dir. Give a path, or leave the default."
        )


def without_runtime_paths(values: Any, paths: dict[str, str]) -> Any:
    """Puts `${hydra:runtime...}` back in place of `paths`, so that moving a project keeps its runs' ids."""
    return _replace_paths(values, {path: f"${{hydra:runtime.{name}}}" for name, path in paths.items()})


def relocated(settings: Settings, run: Path, *, project_too: bool = False) -> Settings:
    """Updates the paths from `${hydra:runtime...}` to where the run, or also its project, is now."""
    paths, moves = settings.hydra_paths, {}
    old_run = paths.get("output_dir", "")
    # Under the user's own @hydra.main, Hydra's output directory is not a run folder, and stays as it is.
    if old_run == _UNNAMED_RUN_FOLDER or re.search(r"-[0-9a-f]{12}(\.|$)", old_run):
        moves[old_run] = str(run)
    if project_too and "cwd" in paths:
        moves[paths["cwd"]] = str(_find_project(settings, Path(paths["cwd"]), run))
    if all(old == new for old, new in moves.items()):
        return settings
    return Settings.from_dict(_replace_paths(settings.to_dict(), moves))


def _find_project(settings: Settings, old: Path, run: Path) -> Path:
    """Guesses where a project has moved: to the directory with most of the files that the settings name."""
    texts: list[str] = []
    map_text(settings.to_dict() | {"output_dir": None, "hydra_paths": None}, texts.append)
    inside = [Path(text).relative_to(old) for text in texts if Path(text).is_relative_to(old)]
    candidates = [*([old] if run.is_relative_to(old) else []), Path.cwd(), old, *run.parents]
    return max(candidates, key=lambda project: sum((project / path).exists() for path in inside))


def _replace_paths(values: Any, paths: dict[str, str]) -> Any:
    if not paths:
        return values
    longest_first = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.-])(?:{longest_first})(?![\w.-])")
    return map_text(values, lambda text: pattern.sub(lambda match: paths[match[0]], text))
