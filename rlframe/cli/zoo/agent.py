"""The env that an agent of RL Zoo's was trained in, from the config that the Zoo saved beside it."""

from pathlib import Path
from typing import Any

from rlframe.cli.zoo.entry import Entry
from rlframe.cli.zoo.experiment import env_section
from rlframe.cli.zoo.hyperparams import read_zoo_file
from rlframe.config.sources import zoo_folders


def saved_env(model: Path) -> dict[str, Any]:
    """As rlframe's `env` settings. Empty if the model is not in one of the Zoo's folders."""
    files = [folder / "config.yml" for folder in (model.with_suffix(""), *zoo_folders(model.parent))]
    if (file := next(filter(Path.is_file, files), None)) is None:
        return {}
    ((name, settings), *_) = read_zoo_file(file).entries.items()
    env = env_section(Entry(name, settings), algo="")
    return {key: value for key, value in env.items() if key not in ("n", "metrics")}
