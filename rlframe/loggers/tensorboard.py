"""TensorBoard's event files. They reopen at saved sizes, and drop what came after those."""

import os
import socket
import textwrap
import time
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import TensorBoardOutputFormat
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from rlframe.config.schema import Settings
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings

_PREFIX = "events.out.tfevents."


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
        store.fsync(self._file.path)
        return self._sizes | {self._file.path.name: self._file.size}

    def write_settings(self, folder: RunFolder, settings: Settings) -> None:
        writer, config = self.writer, store.read_bytes(folder.config_file).decode()
        # Indented, it is a code block, in which Markdown leaves the user's text alone.
        writer.add_text("config", textwrap.indent(config, "    "), 0)
        hparams = {
            key: value if isinstance(value, bool | int | float | str) else str(value)
            for key, value in learning_settings(settings).items()
        }
        # With no experiment summary, TensorBoard takes its columns from all runs rather than the first.
        self._file.add_summary(hparams_pb(hparams, trial_id=folder.path.name))
        writer.flush()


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
