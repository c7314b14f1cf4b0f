"""What an SB3 model's .zip says about itself, read without torch."""

import base64
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from gymnasium import spaces

from rlframe.errors import UsageError


def read_description(zip_file: Path | BinaryIO) -> dict[str, Any]:
    """The model's attributes. Those that JSON cannot hold are pickles, with a text form beside each."""
    try:
        with zipfile.ZipFile(zip_file) as archive:
            return dict(json.loads(archive.read("data")))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError):
        raise UsageError("it is not a whole .zip from an SB3 model's save().") from None


def read_spaces(zip_file: Path | BinaryIO) -> tuple[spaces.Space, spaces.Space]:
    """Of observations and actions, as the policy saw them."""
    description = read_description(zip_file)
    observations, actions = (
        pickle.loads(base64.b64decode(description[name][":serialized:"]))
        for name in ("observation_space", "action_space")
    )
    return observations, actions
