"""What an SB3 model's .zip says about itself, read without torch."""

import base64
import io
import json
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from rlframe.envs.spaces import Spaces, parts_of
from rlframe.errors import UsageError


def read_description(zip_file: Path | BinaryIO) -> dict[str, Any]:
    """The model's attributes. Those that JSON cannot hold are pickles, with a text form beside each."""
    try:
        with zipfile.ZipFile(zip_file) as archive:
            return dict(json.loads(archive.read("data")))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError):
        raise UsageError("it is not a whole .zip from an SB3 model's save().") from None


def unpickled_attribute(description: dict[str, Any], name: str) -> Any:
    pickled = base64.b64decode(description[name][":serialized:"])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy 1's module names
        return _Unpickler(io.BytesIO(pickled)).load()


def read_spaces(zip_file: Path | BinaryIO) -> Spaces:
    """As the policy saw them, and without their random generators."""
    description = read_description(zip_file)
    saved = Spaces(*(unpickled_attribute(description, f"{kind}_space") for kind in ("observation", "action")))
    for space in (*saved, *parts_of(saved.observations).values(), *vars(saved.actions).values()):
        if hasattr(space, "_np_random"):
            vars(space)["_np_random"] = None
    return saved


def spaces_if_readable(zip_file: Path) -> Spaces | None:
    """None if the file is damaged, or names a class that is gone. Loading its weights then has to tell."""
    try:
        return read_spaces(zip_file)
    except (UsageError, ImportError, AttributeError, KeyError, TypeError, ValueError, pickle.UnpicklingError):
        return None


class _Discarded:
    """Stands in for a space's random generator, which another version of NumPy or gym may have pickled."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    @classmethod
    def _generator_ctor(cls, *args: Any) -> "_Discarded":
        """What gym 0.22 to 0.25 pickled their generators with."""
        return cls()


class _Unpickler(pickle.Unpickler):
    """Reads the old gym's spaces as Gymnasium's, which take over their pickled state."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.random", "gym.utils.seeding", "gymnasium.utils.seeding")):
            return _Discarded
        if module.startswith("gym.spaces"):
            module = "gymnasium" + module.removeprefix("gym")
        return super().find_class(module, name)
