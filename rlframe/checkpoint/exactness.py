"""Whether a run is still the one that no interruption would have given, and the evidence for that.

A run notes digests of its weights after each checkpoint. A resume passes the same steps, and must match them.
"""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.algos.build import BuiltModel
from rlframe.checkpoint.model import digest_of_learning, update_count
from rlframe.envs.pool import EnvPool
from rlframe.envs.vec_wrappers import has_images
from rlframe.runs import provenance, store
from rlframe.runs.status import Verified
from rlframe.system.resources import MAX_DEFAULT_THREADS, usable_cpus

log = logging.getLogger(__name__)

_SECONDS_BETWEEN = 1.0
UNPROVEN_ON_A_GPU = (
    "a GPU need not repeat its arithmetic, and no digest from after an update has been matched"
)


class Exactness:
    def __init__(self, digests_file: Path, model: BaseAlgorithm) -> None:
        self.digests = WeightDigests(digests_file, model)
        self.inexact_reasons: list[str] = []
        self.verified: Verified | None = None
        self._unproven: list[str] = []
        """Reasons that go away if the weights match their digests."""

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
            self._mark_inexact(problems + unproven)
        else:
            self.digests.expect(verified)
            self._unproven = [*unproven, UNPROVEN_ON_A_GPU] if is_on_gpu else unproven

    def at_boundary(self) -> None:
        if problem := self.digests.at_boundary():
            self._mark_inexact([*self._unproven, problem])
            self._unproven = []
        elif self._unproven and not self.digests.has_more_to_match:
            if not self.digests.has_matched_an_update:
                self._mark_inexact(self._unproven)
            self._unproven = []

    def _mark_inexact(self, reasons: list[str]) -> None:
        log.warning(f"This resume is not exact: {'; '.join(reasons)}.")
        self.inexact_reasons += [reason for reason in reasons if reason not in self.inexact_reasons]


class WeightDigests:
    """digests.txt, which has a line for some of the boundaries since the last checkpoint."""

    def __init__(self, file: Path, model: BaseAlgorithm) -> None:
        self._file, self._model = file, model
        self._expected: dict[int, str] = {}
        self._verified: Verified | None = None
        self._is_noting = False
        self._updates_at_resume = 0
        self.has_matched_an_update = False
        self._boundaries, self._noted_at = 0, 0.0

    @property
    def has_more_to_match(self) -> bool:
        return bool(self._expected)

    def expect(self, verified: Verified) -> None:
        """After a resume that may be exact. Each match is counted in `verified`."""
        text = (store.read_if_there(self._file) or b"").decode(errors="replace")
        noted = {
            int(step): digest for step, digest in re.findall(r"^(\d+) ([0-9a-f]{16})$", text, re.MULTILINE)
        }
        self._expected, self._verified = noted, verified
        self._updates_at_resume = update_count(self._model)
        self.start_from_checkpoint()

    @store.retrying
    def start_from_checkpoint(self) -> None:
        step = self._model.num_timesteps
        self._expected = {later: digest for later, digest in self._expected.items() if later > step}
        self._is_noting, self._boundaries = True, 0
        if self._expected:
            store.write_atomically(self._file, "".join(map(_line, self._expected.items())).encode())
        else:
            self._file.unlink(missing_ok=True)

    def at_boundary(self, *, always: bool = False) -> str | None:
        """Returns the reason if the run has just proved to be inexact."""
        if self._expected:
            step = self._model.num_timesteps
            return self._compare(step) if step >= min(self._expected) else None
        self._boundaries += 1
        # Closely at first, since a kill may come at any time, and then seldom, so that it costs nothing.
        is_due = self._boundaries.bit_count() == 1 or time.monotonic() - self._noted_at > _SECONDS_BETWEEN
        if self._is_noting and (is_due or always):
            with suppress(OSError), self._file.open("a") as file:  # evidence is not worth a run
                file.write(_line((self._model.num_timesteps, digest_of_learning(self._model))))
            self._noted_at = time.monotonic()
        return None

    def _compare(self, step: int) -> str | None:
        assert self._verified is not None
        if self._expected.pop(step, None) == digest_of_learning(self._model):
            self._verified.weight_digests += 1
            self._verified.weights_until_step = step
            self.has_matched_an_update = update_count(self._model) > self._updates_at_resume
            return None
        # The file stays until the next checkpoint, so that a resume from this one meets the same evidence.
        self._expected, self._is_noting = {}, False
        return (
            f"at step {step:,} the weights or observations differ from those before the interruption. Some "
            "state of your code was not restored, or it depends on the clock, on fresh entropy or on a GPU"
        )


def _line(note: tuple[int, str]) -> str:
    return f"{note[0]} {note[1]}\n"


def default_threads(observation_space: spaces.Space) -> int:
    """On one thread a run has the same bits alone and in a sweep. Convolutions are too slow for that."""
    return min(usable_cpus(), MAX_DEFAULT_THREADS) if has_images(observation_space) else 1


def current_conditions(built: BuiltModel, pool: EnvPool) -> dict[str, Any]:
    device = built.model.device
    return {
        "versions": provenance.versions("numba" if built.engine else None),
        "processor": provenance.processor(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "engine": "sb3" if built.why_not_fast else "fast",
        "workers": pool.workers,
    }


def changes(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The worker count is left to the envs, since it matters only to some."""
    keys = ("processor", "device", "threads", "engine")
    before, after = ({key: each[key] for key in keys} | each["versions"] for each in (earlier, now))
    found = [
        f"{key} changed from {before[key]} to {after[key]}"
        for key in before
        if after.get(key, before[key]) != before[key]
    ]
    if before["engine"] == after["engine"] == "fast" and "numba" not in before:  # before version 0.3
        found.append("the fast engine's arithmetic has changed")
    return found
