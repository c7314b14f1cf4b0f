"""Sending the scalars to Weights & Biases, as one run across resumes."""

import logging
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from rlframe.config.schema import Settings
from rlframe.config.secrets import conceal_override, reveal
from rlframe.envs.seeding import preserving_globals
from rlframe.errors import UsageError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings

log = logging.getLogger(__name__)

_SECONDS_TO_UPLOAD = 30  # W&B would wait for its server for ever, and the job would miss its requeue
# The x axis of the run's scalars. W&B's own step will not do: each `wandb.log` of a user's advances it, and
# W&B drops a row whose step is lower.
_STEP = "time/total_timesteps"


class WandbWriter(KVWriter):
    """Sends scalars to W&B. Once a run has begun, W&B's errors are warnings, as the run has its own logs."""

    def __init__(self, folder: RunFolder, settings: Settings, is_resuming: bool) -> None:
        import wandb

        # The id is random, because restart=true makes another run with the same settings' hash.
        id_file = folder.path / "wandb_id.txt"
        if not id_file.exists():
            store.write_atomically(id_file, secrets.token_hex(8).encode())
        arguments: dict[str, Any] = reveal(settings.wandb.model_dump()) | {
            "id": store.read_bytes(id_file).decode().strip(),
            "resume": "allow",
            "name": f"{settings.algo.name}/{folder.path.name}",
            "config": learning_settings(settings),
            "dir": folder.path,
            # "default" makes this `wandb.run`, for W&B's callback and `wandb.log`, unless the user has one.
            "reinit": "create_new" if wandb.run else "default",
        }
        options: dict[str, Any] = {"console": "off", "silent": True}
        if "finish_timeout_raises" in wandb.Settings.model_fields:  # only newer versions of wandb have it
            options |= {"finish_timeout": _SECONDS_TO_UPLOAD, "finish_timeout_raises": True}
        self._run: Any = None
        self._has_warned = False
        self._defined = {_STEP}
        for mode in dict.fromkeys([settings.wandb.mode, "offline"]):
            arguments["mode"] = mode
            try:
                with preserving_globals(), _concealing_the_command():
                    self._run = wandb.init(**arguments, settings=wandb.Settings(**options))
                return
            except Exception as error:
                if isinstance(error, wandb.errors.UsageError) and not is_resuming:
                    fix = "" if mode == "offline" else "\nRun `wandb login`, or set wandb.mode=offline."
                    raise UsageError(f"wandb: {error}{fix}") from None
                instead = (
                    "without W&B"
                    if mode == "offline"
                    else f"offline, for `wandb sync {folder}/wandb/offline-*`"
                )
                log.warning(f"wandb: {error}. The run goes on {instead}.")

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "tensorboard")
        row = {key: value for key, value in values.items() if np.isscalar(value)}
        with self._warning_of_errors(), preserving_globals():
            # W&B cannot be cut back. It has the steps that a kill lost, and an exact resume repeats them.
            if self._run and step > self._step_at_start:
                for key in row.keys() - self._defined:
                    self._run.define_metric(key, step_metric=_STEP)
                    self._defined.add(key)
                self._run.log(row | {_STEP: step})

    def close(self) -> None:
        with self._warning_of_errors():
            if self._run:
                self._run.finish()

    @cached_property
    def _step_at_start(self) -> int:
        """The last step that W&B got from earlier attempts."""
        return int(self._run.summary.get(_STEP, -1)) if self._run.resumed else -1

    @contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                log.warning(f"wandb: {error!r}. The run goes on, and W&B may lack some of its scalars.")
            self._has_warned = True


@contextmanager
def _concealing_the_command() -> Iterator[None]:
    """Hides secrets in sys.argv, since W&B records the command line."""
    typed, sys.argv = sys.argv, list(map(conceal_override, sys.argv))
    try:
        yield
    finally:
        sys.argv = typed
