"""Whether a resumed run is *exact*, meaning bit for bit the run that no interruption would have given.

There are two kinds of evidence. The run's *conditions*, such as versions and hardware, must be unchanged. And
a run records digests of its weights after each checkpoint, which the resume must match when it passes the
same steps.
"""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.algos.build import BuiltModel
from rlframe.checkpoint.model import training_digest, update_count
from rlframe.envs.pool import EnvPool
from rlframe.runs import provenance, store
from rlframe.runs.status import Verified

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_DIGESTS = 1.0
UNPROVEN_ON_A_GPU = (
    "a GPU need not repeat its arithmetic, and no digest from after an update has been matched"
)


def current_conditions(built: BuiltModel, pool: EnvPool) -> dict[str, Any]:
    """What the run's arithmetic depends on besides its settings."""
    device = built.model.device
    return {
        "versions": provenance.versions("llvmlite" if built.engine else None),
        "processor": provenance.processor(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "engine": "sb3" if built.why_not_fast else "fast",
        "workers": pool.workers,
    }


def changed_conditions(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describes each difference. The worker count is checked with the envs, since it matters only to some."""
    keys = ("processor", "device", "threads", "engine")
    before, after = ({key: each[key] for key in keys} | each["versions"] for each in (earlier, now))
    return [
        f"{key} changed from {before[key]} to {after[key]}"
        for key in before
        if after.get(key, before[key]) != before[key]
    ]


class Exactness:
    """Collects the reasons why a run is not exact, for status.json."""

    def __init__(self, digests_file: Path, model: BaseAlgorithm) -> None:
        self.digests = WeightDigests(digests_file, model)
        self.inexact_reasons: list[str] = []
        self.verified: Verified | None = None
        self._unproven: list[str] = []
        """Doubts about the resume that go away if the weights match their digests."""

    @property
    def reasons_so_far(self) -> list[str]:
        """Why the run cannot be called exact at this moment."""
        return self.inexact_reasons + self._unproven

    def after_resume(
        self, verified: Verified, *, problems: list[str], unproven: list[str], is_on_gpu: bool
    ) -> None:
        """`problems` are known losses. `unproven` are doubts that matching digests would settle."""
        self.verified = verified
        if problems:
            self.mark_inexact(problems + unproven)
        else:
            self.digests.expect(verified)
            self._unproven = [*unproven, UNPROVEN_ON_A_GPU] if is_on_gpu else unproven

    def check_digests(self) -> None:
        """Call it at every boundary. It settles the doubts about a resume, one way or the other."""
        if problem := self.digests.check_or_record():
            self.mark_inexact([*self._unproven, problem])
            self._unproven = []
        elif self._unproven and not self.digests.has_more_to_match:
            if not self.digests.has_matched_an_update:
                self.mark_inexact(self._unproven)
            self._unproven = []

    def add_reasons(self, reasons: list[str]) -> None:
        self.inexact_reasons += [reason for reason in reasons if reason not in self.inexact_reasons]

    def mark_inexact(self, reasons: list[str]) -> None:
        log.warning(f"This resume is not exact: {'; '.join(reasons)}.")
        self.add_reasons(reasons)


class WeightDigests:
    """Writes digests.txt, and checks a resumed run against it.

    The file has a line with the step and the digest for some of the boundaries since the last checkpoint.
    """

    def __init__(self, file: Path, model: BaseAlgorithm) -> None:
        self._file, self._model = file, model
        self._expected: dict[int, str] = {}
        self._verified: Verified | None = None
        self._is_recording = False
        self._updates_at_resume = 0
        self.has_matched_an_update = False
        self._boundaries, self._recorded_at = 0, 0.0

    @property
    def has_more_to_match(self) -> bool:
        return bool(self._expected)

    def expect(self, verified: Verified) -> None:
        """Reads the digests that a resumed run has to match. Each match is counted in `verified`."""
        text = (store.read_if_there(self._file) or b"").decode(errors="replace")
        recorded = {
            int(step): digest for step, digest in re.findall(r"^(\d+) ([0-9a-f]{16})$", text, re.MULTILINE)
        }
        self._expected, self._verified = recorded, verified
        self._updates_at_resume = update_count(self._model)
        self.start_from_checkpoint()

    @store.retrying
    def start_from_checkpoint(self) -> None:
        """Drops the digests up to the current step, which no resume will pass again."""
        step = self._model.num_timesteps
        self._expected = {later: digest for later, digest in self._expected.items() if later > step}
        self._is_recording, self._boundaries = True, 0
        if self._expected:
            store.write_atomically(self._file, "".join(map(_line, self._expected.items())).encode())
        else:
            self._file.unlink(missing_ok=True)

    def check_or_record(self, *, always: bool = False) -> str | None:
        """Checks or records a digest, if one is due. Returns the reason if the check fails."""
        if self._expected:
            step = self._model.num_timesteps
            return self._compare(step) if step >= min(self._expected) else None
        self._boundaries += 1
        # Record at boundaries 1, 2, 4, 8 and so on, in case a kill comes soon, and otherwise once a second.
        is_due = (
            self._boundaries.bit_count() == 1
            or time.monotonic() - self._recorded_at > _SECONDS_BETWEEN_DIGESTS
        )
        if self._is_recording and (is_due or always):
            with suppress(OSError), self._file.open("a") as file:  # a lost digest must not fail the run
                file.write(_line((self._model.num_timesteps, training_digest(self._model))))
            self._recorded_at = time.monotonic()
        return None

    def _compare(self, step: int) -> str | None:
        assert self._verified is not None
        if self._expected.pop(step, None) == training_digest(self._model):
            self._verified.weight_digests += 1
            self._verified.weights_until_step = step
            self.has_matched_an_update = update_count(self._model) > self._updates_at_resume
            return None
        # The file stays until the next checkpoint, so that another resume finds the same mismatch.
        self._expected, self._is_recording = {}, False
        return (
            f"at step {step:,} the weights or observations differ from those before the interruption. Some "
            "state of your code was not restored, or it depends on the clock, on fresh entropy or on a GPU"
        )


def _line(note: tuple[int, str]) -> str:
    return f"{note[0]} {note[1]}\n"
