"""Envs and networks that need a secret, and a search of files for it."""

import base64
import json
import os
import zipfile
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from toys import Walk

TOKEN = "sesame" + "-4711"  # in two parts, so that a stored copy of this file does not hold it


class TokenWalk(Walk):
    """Takes its token as an argument or from $WALK_TOKEN, and quotes it in its error."""

    def __init__(self, token=None, fails=False):
        super().__init__()
        self.token, self.fails = token or os.environ["WALK_TOKEN"], fails
        assert TOKEN in self.token

    def step(self, action):
        if self.fails and self.episodes > 2:
            raise ConnectionError(f"the server refused {self.token!r}")
        return super().step(action)


class HeaderWalk(TokenWalk):
    """Keeps its token in an attribute that is set after construction, and so is part of its snapshots."""

    def step(self, action):
        self.header = f"Bearer {self.token}"
        self.requests = getattr(self, "requests", None) or [(self.header, n) for n in range(5_000)]
        assert TOKEN in self.requests[-1][0]
        return super().step(action)


class TokenExtractor(FlattenExtractor):
    def __init__(self, observation_space, token):
        super().__init__(observation_space)
        assert token == TOKEN


class TokenCallback(BaseCallback):
    def __init__(self, token):
        super().__init__()
        self.token, self.headers = token, {}

    def _on_step(self):
        self.headers = self.headers or {"Authorization": f"Bearer {self.token}"}
        assert self.headers == {"Authorization": f"Bearer {TOKEN}"} and self.token == TOKEN
        return True


def leaks(folder, text=TOKEN):
    """The files under `folder` that hold `text` in their path or content, but for Hydra's own."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and ".hydra" not in path.parts]
    return [str(path) for path in files if text in str(path) or text.encode() in _content(path)]


def _content(path):
    if path.name != "model.zip":
        return path.read_bytes()
    data = zipfile.ZipFile(path).read("data")
    pickled = [value for value in json.loads(data).values() if isinstance(value, dict)]
    return data + b"".join(base64.b64decode(value.get(":serialized:", "")) for value in pickled)
