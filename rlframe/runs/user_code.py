"""Digests of the user's own modules, so that an edit does not pass unnoticed."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

Digests = dict[str, dict[str, str]]


def digest_modules(names: Iterable[str]) -> Digests:
    """Of those loaded modules that are neither installed packages nor rlframe."""
    digests, stdlib = {}, sysconfig.get_path("stdlib")
    for name in sorted(set(names)):
        file = str(vars(sys.modules[name]).get("__file__")) if name in sys.modules else ""
        ours = name.partition(".")[0] == "rlframe"
        installed = "-packages/" in file or file.startswith(
            stdlib
        )  # site-packages, or Debian's dist-packages
        if file.endswith(".py") and not ours and not installed and Path(file).is_file():
            digests[name] = {"path": file, "sha256": _sha256(Path(file))}
    return digests


def changed_modules(recorded: Digests) -> list[str]:
    """Found without importing them, since they may import torch."""
    changed = []
    for name, entry in recorded.items():
        path = _source_of(name) or Path(entry["path"])
        if path.is_file() and _sha256(path) != entry["sha256"]:
            changed.append(name)
    return changed


def _source_of(module: str) -> Path | None:
    locations, origin = sys.path, None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, locations)
        if spec is None or part == "__main__":
            return None
        locations, origin = list(spec.submodule_search_locations or []), spec.origin
    return Path(origin) if origin else None


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
