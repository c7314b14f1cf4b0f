"""Dropping checkpoints, and with them the buffer rows that no other one needs."""

import json
from collections.abc import Iterable
from contextlib import suppress

from rlframe.runs import store
from rlframe.runs.folder import RunFolder

BUFFER_INDEX = "buffer.json"


def drop_checkpoints(folder: RunFolder, steps: Iterable[int]) -> None:
    for step in steps:
        store.discard(folder.checkpoint(step))
    needed = set()
    for step in folder.checkpoint_steps():
        # A checkpoint without a readable index has no buffer, or can never be restored.
        with suppress(OSError, ValueError, KeyError, TypeError):
            index = json.loads((folder.checkpoint(step) / BUFFER_INDEX).read_bytes())
            needed |= {segment["file"] for segment in index["segments"]}
    for file in folder.buffer.glob("*.rows"):
        if file.name not in needed:
            file.unlink()
