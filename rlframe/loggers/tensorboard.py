"""TensorBoard's event files. They reopen at saved sizes, and drop what came after those."""

import os
import socket
import textwrap
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from stable_baselines3.common.logger import TensorBoardOutputFormat
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from rlframe.config.schema import Settings
from rlframe.loggers import hparams
from rlframe.runs import store
from rlframe.runs.folder import RunFolder

_PREFIX = "events.out.tfevents."
_OF_THE_SETTINGS = ("config/text_summary", "_hparams_/")


class TensorBoardWriter(TensorBoardOutputFormat):
    """TensorBoard's default server ignores `purge_step`, so stale events are cut from the files."""

    def __init__(self, folder: Path, sizes: dict[str, int] | None) -> None:
        self._sizes: dict[str, int] = {}
        for file in store.entries(folder, "events.*"):
            if sizes and file.name in sizes:
                self._sizes[file.name] = min(sizes[file.name], file.stat().st_size)
                os.truncate(file, self._sizes[file.name])
            else:
                file.unlink()
        # Readers take the files in the order of their names, and a clock may be behind another node's.
        earlier = (name.removeprefix(_PREFIX).partition(".")[0] for name in self._sizes)
        second = max([int(time.time()), *(int(each) + 1 for each in earlier if each.isdecimal())])
        folder.mkdir(exist_ok=True)
        self._file = _EventFile(folder / f"{_PREFIX}{second}.{socket.gethostname()}.{os.getpid()}.0")
        self.writer, self._is_closed = _SummaryWriter(self._file), False

    def position(self) -> dict[str, int]:
        self.writer.flush()
        store.fsync_by_commit(self._file.path)
        return self._sizes | {self._file.path.name: self._file.size}

    def write_settings(self, folder: RunFolder, settings: Settings, swept: Sequence[str]) -> None:
        config = store.read_bytes(folder.config_file).decode()
        # Indented, it is a code block, in which Markdown leaves the user's text alone.
        self.writer.add_text("config", textwrap.indent(config, "    "), 0)
        for summary in hparams.summaries(settings, swept, folder.path.name):
            self._file.add_summary(summary)
        self.writer.flush()

    def add_summary(self, summary: Any, step: int) -> None:
        self._file.add_summary(summary, step)


def copy_events(source: Path, sizes: dict[str, int], target: Path) -> dict[str, int]:
    """Up to `sizes`, and without the other run's settings. Returns the sizes of the copies."""
    target.mkdir(exist_ok=True)
    copies = {}
    for name, size in sizes.items():
        content, at, kept = (store.read_if_there(source / name) or b"")[:size], 0, bytearray()
        while at < len(content):  # a record is its length in 8 bytes, a checksum, the event and another
            end = at + int.from_bytes(content[at : at + 8], "little") + 16
            with suppress(DecodeError):
                tags = (value.tag for value in Event.FromString(content[at + 12 : end - 4]).summary.value)
                kept += b"" if any(tag.startswith(_OF_THE_SETTINGS) for tag in tags) else content[at:end]
            at = end
        store.write_by_commit(target / name, 0, bytes(kept))  # TensorBoard would read a temporary file too
        copies[name] = len(kept)
    return copies


class _EventFile(FileWriter):
    """torch's names its file after the clock, and writes it in a thread whose errors come too late."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._pending = bytearray()
        self._records = RecordWriter(self)
        self.add_event(Event(file_version="brain.Event:2"))

    def get_logdir(self) -> str:
        return str(self.path.parent)

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        if step is not None:
            event.step = int(step)
        self._records.write(event.SerializeToString())

    def write(self, data: bytes) -> None:
        self._pending += data

    def flush(self) -> None:
        if self._pending:
            store.write_at(self.path, self.size, bytes(self._pending))
            self.size += len(self._pending)
            self._pending.clear()

    def close(self) -> None:
        self.flush()


class _SummaryWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def __init__(self, file: _EventFile) -> None:
        self._event_file = file
        super().__init__(file.get_logdir())

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = self._event_file
            self.all_writers = {self._event_file.get_logdir(): self._event_file}
        return self._event_file
