"""provenance.json: the command, code and machine behind a run, at its first start and at each resume."""

import hashlib
import json
import os
import platform
import shlex
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rlframe.config import python_objects
from rlframe.config.secrets import conceal_override, reveal
from rlframe.config.sources import file_digest
from rlframe.errors import UsageError
from rlframe.runs.store import MISSING, read_bytes, write_json
from rlframe.system.resources import usable_cpus, usable_memory

_PACKAGES = ("rlframe", "stable-baselines3", "sb3-contrib", "torch", "numpy", "gymnasium")
_MOST_DATA_BYTES = 256 << 20
_SIMULATORS = {"mujoco": "mujoco", "ale_py": "ale-py", "Box2D": "box2d"}

Digests = dict[str, dict[str, str]]
"""The path and checksum of each of the user's modules. A definition in a notebook has no path."""


def versions(compiler: str | None = None) -> dict[str, str]:
    """Of everything whose arithmetic the run depends on."""
    found = {"python": platform.python_version()}
    simulators = (name for module, name in _SIMULATORS.items() if module in sys.modules)
    for package in filter(None, [*_PACKAGES, compiler, *simulators]):
        if distribution := next(iter(metadata.distributions(name=package)), None):
            found[package] = distribution.version
    return found


def processor(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in reversed(lines))
    }
    if "CPU part" in facts and "model name" not in facts:  # as on arm64
        return f"{platform.machine()}, implementer {facts.get('CPU implementer')}, part {facts['CPU part']}"
    return facts.get("model name") or platform.processor() or platform.machine()


def read_provenance(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged: it describes the run, and resuming does not need it."""
    try:
        return dict(json.loads(read_bytes(path)))
    except (*MISSING, ValueError, TypeError):
        return {}


def record_start(path: Path, **facts: Any) -> None:
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(map(conceal_override, sys.orig_argv)),
        "directory": str(Path.cwd()),
        "versions": versions(),
        "git": _git(),
        "hardware": {
            "host": socket.gethostname(),
            "system": platform.platform(),
            "processor": processor(),
            "cpus": usable_cpus(),
            "memory": usable_memory()[0],
        },
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        **facts,
    }
    first = read_provenance(path)
    write_json(path, first | {"resumes": [*first.get("resumes", []), start]} if first else start)


def latest_start(path: Path) -> dict[str, Any]:
    first = read_provenance(path)
    return dict([first, *first.get("resumes", [])][-1])


def digest_modules(names: Iterable[str]) -> Digests:
    """Of those loaded modules that are neither installed packages nor rlframe, and of definitions in use."""
    digests, stdlib = {}, sysconfig.get_path("stdlib")
    for name in sorted({*names, *python_objects.modules_in_use()}):
        file = str(vars(sys.modules[name]).get("__file__")) if name in sys.modules else ""
        ours = name.partition(".")[0] == "rlframe"
        installed = "-packages/" in file or file.startswith(stdlib)  # site- or dist-packages
        if file.endswith(".py") and not ours and not installed and Path(file).is_file():
            digests[name] = {"path": file, "sha256": _sha256(Path(file))}
    used = python_objects.digests_of_used()
    return digests | {name: {"path": "", "sha256": digest} for name, digest in used.items()}


def changed_modules(recorded: Digests, at_build: Digests | None = None) -> list[str]:
    """Found without importing them, since they may import torch."""
    changed = []
    for name, entry in recorded.items():
        if entry["path"]:
            path = _source_of(name) or Path(entry["path"])
            digest = _sha256(path) if path.is_file() else None
        elif at_build and name in at_build:  # since then its env has run, and may have moved what it reads
            digest = at_build[name]["sha256"]
        else:
            digest = python_objects.current_digest(name)
        if digest not in (None, entry["sha256"]):
            changed.append(name)
    return changed


def changed_since(provenance_file: Path) -> list[str]:
    start = latest_start(provenance_file)
    return changed_modules(start.get("code", {})) + changed_files(start.get("data", {}))


def digest_files(arguments: Any) -> Digests:
    """Of the files that an env's arguments name, by the text that names each."""
    if isinstance(arguments, dict | list):
        parts = arguments.values() if isinstance(arguments, dict) else arguments
        return {name: entry for part in parts for name, entry in digest_files(part).items()}
    digest = isinstance(arguments, str) and _digest_of_data(arguments)
    if not digest:
        return {}
    path = arguments if arguments.startswith("${secret:") else str(Path(arguments).expanduser().absolute())
    return {arguments: {"path": path, "sha256": digest}}


def changed_files(recorded: Digests) -> list[str]:
    return [
        name for name, each in recorded.items() if _digest_of_data(each["path"]) not in (None, each["sha256"])
    ]


def record_data(path: Path, at_start: Digests) -> None:
    """At a run's end. A file that has changed meanwhile is taken for one that the env writes."""
    written, whole = changed_files(at_start), read_provenance(path)
    if whole and (data := {name: entry for name, entry in at_start.items() if name not in written}):
        [whole, *whole.get("resumes", [])][-1]["data"] = data
        write_json(path, whole)


def _digest_of_data(path: str) -> str | None:
    with suppress(OSError, ValueError, RuntimeError, UsageError):  # most texts are no paths
        file = Path(reveal(path)).expanduser()
        if file.is_file() and file.stat().st_size <= _MOST_DATA_BYTES:
            return file_digest(file).hex()
    return None


def _git() -> dict[str, Any] | None:
    """Of the working directory, where the user's code is."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": described[:40], "dirty": "-dirty" in described}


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
