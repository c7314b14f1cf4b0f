"""provenance.json: the command, versions and machine behind a run, at its first start and at each resume."""

import json
import os
import platform
import shlex
import socket
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from rlframe.config.secrets import conceal_override
from rlframe.runs.store import MISSING, read_bytes, write_json
from rlframe.system.resources import usable_cpus, usable_memory

_PACKAGES = ("rlframe", "stable-baselines3", "sb3-contrib", "torch", "numpy", "gymnasium")
_SIMULATORS = {"mujoco": "mujoco", "ale_py": "ale-py", "Box2D": "box2d"}


def versions(compiler: str | None = None) -> dict[str, str]:
    """The versions of Python and of the packages that affect the run's arithmetic."""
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
    """The file's content, or {} if it is missing or damaged. A resume does not depend on it."""
    try:
        return dict(json.loads(read_bytes(path)))
    except (*MISSING, ValueError, TypeError):
        return {}


def record_start(path: Path, **facts: Any) -> None:
    """Records this command and machine, as the run's first start or as another resume."""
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
    """The record of the last resume, or of the first start if there was none."""
    first = read_provenance(path)
    return dict([first, *first.get("resumes", [])][-1])


def _git() -> dict[str, Any] | None:
    """The commit of the working directory, where the user's code is, and whether it has changes."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": described[:40], "dirty": "-dirty" in described}
