"""What to keep: dropping old checkpoints as a run goes on, and freeing a finished run's disk."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rlframe.errors import RlframeError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder

BUFFER_INDEX = "buffer.json"
_BUFFER_FILES = "buffer.*"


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


def awaited_ids(unfinished: Iterable[RunFolder]) -> set[str]:
    """Of the runs whose state or buffer these have yet to take in."""
    sources = []
    for folder in unfinished:
        if not folder.checkpoint_steps():
            with suppress(RlframeError, OSError):  # it cannot run, then
                settings = folder.read_settings()
                sources += [settings.continue_from, *(settings.buffer.prefill if settings.buffer else ())]
    return {source.run_id for source in sources if source and source.run_id}


def freeable_bytes(folder: RunFolder) -> int:
    """Of the buffer, the envs' journal, and every checkpoint but the last."""
    steps, files = folder.checkpoint_steps(), [*folder.buffer.glob("*"), *folder.journal.glob("*")]
    for step in steps:
        files += folder.checkpoint(step).glob(_BUFFER_FILES if step == steps[-1] else "*")
    return sum(file.stat().st_size for file in files if file.is_file())


def free_disk(folder: RunFolder) -> None:
    with folder.claimed():
        folder.clean_up()
        store.verify(folder.final)  # otherwise a checkpoint may be the only good model
        steps = folder.checkpoint_steps()
        if steps and any(folder.checkpoint(steps[-1]).glob(_BUFFER_FILES)):
            _recommit_without_buffer(folder.checkpoint(steps[-1]))
        drop_checkpoints(folder, steps[:-1])
        if folder.buffer.is_symlink():
            folder.buffer.unlink()
        store.discard(folder.buffer)
        store.discard(folder.journal)


def _recommit_without_buffer(checkpoint: Path) -> None:
    """It is then what save_replay_buffer=false writes, rather than a damaged checkpoint."""
    manifest = store.verify(checkpoint)
    facts = {key: value for key, value in manifest.items() if key != "files"}
    with store.committing(checkpoint, **facts) as staging:
        ignored = shutil.ignore_patterns(_BUFFER_FILES, store.MANIFEST)
        shutil.copytree(checkpoint, staging, ignore=ignored, dirs_exist_ok=True)
