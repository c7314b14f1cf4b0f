"""TensorBoard's event files. They reopen at saved sizes, and drop what came after those."""

import os
import textwrap
import time
from pathlib import Path

from stable_baselines3.common.logger import TensorBoardOutputFormat
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from rlframe.config.schema import Settings
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings
from rlframe.runs.store import fsync


class TensorBoardWriter(TensorBoardOutputFormat):
    """TensorBoard's default server ignores `purge_step`, so stale events are cut from the files."""

    def __init__(self, folder: Path, sizes: dict[str, int] | None) -> None:
        self._folder, sizes = folder, sizes or {}
        for file in folder.glob("events.*"):
            if file.name in sizes:
                os.truncate(file, min(sizes[file.name], file.stat().st_size))
            else:
                file.unlink()
        # Readers take the files in the order of their names, which start with the second they were opened in.
        if any(f".{int(time.time())}." in name for name in sizes):
            time.sleep(1 - time.time() % 1)
        super().__init__(str(folder))

    def position(self) -> dict[str, int]:
        self.writer.flush()
        files = sorted(self._folder.glob("events.*"))
        for file in files[-1:]:
            fsync(file)
        return {file.name: file.stat().st_size for file in files}

    def write_settings(self, folder: RunFolder, settings: Settings) -> None:
        writer = self.writer
        # Indented, it is a code block, in which Markdown leaves the user's text alone.
        writer.add_text("config", textwrap.indent(folder.config_file.read_text(encoding="utf-8"), "    "), 0)
        hparams = {
            key: value if isinstance(value, bool | int | float | str) else str(value)
            for key, value in learning_settings(settings).items()
        }
        # With no experiment summary, TensorBoard takes its columns from all runs rather than the first.
        assert writer.file_writer is not None
        writer.file_writer.add_summary(hparams_pb(hparams, trial_id=folder.path.name))
