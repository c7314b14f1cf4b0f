"""A note in a run's folder that says who is going to run it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from rlframe.runs import lock
from rlframe.runs.folder import RunFolder

SUBMITTER_LOCK = "submitter.lock"


@dataclass(frozen=True)
class QueueEntry:
    sweep: str | None = None
    """The folder of the sweep that queued the run. Its submitter holds a lock there."""
    slurm_job: str | None = None
    log: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        try:
            values = json.loads(folder.queue_file.read_bytes())
            # No one is coming for a copy of the folder.
            return cls(**values["ticket"]) if values["run"] == str(folder.path.resolve()) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, folder: RunFolder) -> None:
        # Not through the store: the job may have started already, and it clears the store's leftovers.
        draft = folder.queue_file.with_suffix(".draft")
        draft.write_text(json.dumps({"run": str(folder.path.resolve()), "ticket": asdict(self)}))
        draft.replace(folder.queue_file)

    def submitter_is_alive(self) -> bool:
        return self.sweep is not None and lock.holder(Path(self.sweep) / SUBMITTER_LOCK) is not None
