"""Another run's checkpoint, as something to start from or to export."""

from pathlib import Path

from rlframe.config.sources import Source, run_folder_of
from rlframe.errors import UsageError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import run_id


class SourceRun:
    """Verified, and only ever read."""

    def __init__(self, source: Source, *, may_be_live: bool = False) -> None:
        path = Path(source.path)
        self.folder = folder = RunFolder(run_folder_of(path))
        self.step = source.step or 0
        self.checkpoint = folder.checkpoint(self.step)
        names_a_run = path == folder.path
        try:
            self.settings = folder.read_settings()
            if source.digest != f"{run_id(self.settings)}@{self.step}":
                raise UsageError("it is not the run that was there when this one was defined.")
            if names_a_run and not may_be_live and (holder := folder.holder()):
                raise UsageError(
                    f"it is still training ({holder}), so its newest checkpoint keeps changing. "
                    f"Wait for it, or name one: {RunFolder(self.checkpoint)}"
                )
            if not self.checkpoint.is_dir():
                raise UsageError(self._why_no_checkpoint())
            self.manifest = store.verify(self.checkpoint)
        except store.DamagedError as error:
            raise UsageError(
                f"{error}. Name another of its checkpoints, or restore it from a copy."
            ) from None
        self.notes = []
        if names_a_run and not folder.final.is_dir():
            self.notes.append(
                f"{folder} is unfinished, so this is its checkpoint at step {self.step:,}. If it trains on, "
                f"the same command means a later one; {RunFolder(self.checkpoint)} always means this one."
            )

    def _why_no_checkpoint(self) -> str:
        if steps := self.folder.checkpoint_steps():
            return f"it has no checkpoint at step {self.step:,}. Name one of: " + ", ".join(
                str(RunFolder(self.folder.checkpoint(step))) for step in steps[-3:]
            )
        reason = (
            "it has no checkpoint, and so no buffer: it was pruned, or ran without the checkpoint callback."
        )
        if self.folder.final.is_dir():
            reason += f" Its weights remain: init_from={RunFolder(self.folder.final)}/model.zip"
        return reason
