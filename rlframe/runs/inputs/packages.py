"""Installed packages as inputs."""

import sys
from functools import cache
from importlib import metadata

from rlframe.config.digests import file_digest, folder_digest
from rlframe.runs.inputs.modules import find_module, is_installed
from rlframe.runs.inputs.record import Input

# Their versions are conditions of an exact resume, and an upgrade makes no new run.
_FRAMEWORKS = {"rlframe", "stable_baselines3", "sb3_contrib", "torch", "gymnasium", "numpy", "numba"}
# Research code imports these for chores. None supplies an env, a wrapper, a callback or a network.
_TOOLS = {
    *("hydra", "omegaconf", "yaml", "pydantic", "typing_extensions", "cloudpickle", "joblib", "psutil"),
    *("scipy", "pandas", "matplotlib", "seaborn", "tqdm", "rich", "wandb", "tensorboard", "pytest"),
}


def package_input(name: str, distribution: str | None = None) -> Input | None:
    """For the top-level module `name`, if an installed package that counts as an input holds it."""
    if name in _FRAMEWORKS | _TOOLS or name in sys.stdlib_module_names:
        return None
    if (file := find_module(name)) is None or not is_installed(file):
        return None
    found = _distribution(distribution or name) or _distribution(_distributions().get(name, [name])[0])
    parts = [found.version] if found else []
    if found is None or found.read_text("direct_url.json"):
        # It comes from a folder or from git, where code changes more often than the version does.
        folder = file.parent if file.stem == "__init__" else file
        parts.append(folder_digest(folder)[:8] if folder.is_dir() else file_digest(file).hex()[:8])
    return Input("package", name, " ".join(parts), found.name if found else None)


def requirement(package: Input) -> str | None:
    """What pip needs to install that package again."""
    return f"{package.path}=={package.digest.split()[0]}" if package.path and package.digest else None


def _distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


_distributions = cache(metadata.packages_distributions)  # which reads every package's list of files
