"""Sending the scalars to Weights & Biases, as one run across resumes."""

import secrets
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from rlframe.config.schema import Settings
from rlframe.envs.seeding import preserving_globals
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import learning_settings
from rlframe.runs.store import write_atomically


class WandbWriter(KVWriter):
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        import wandb

        # The settings' hash would not do: restart=true makes another run with the same one.
        id_file = folder.path / "wandb_id.txt"
        if not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8).encode())
        try:
            with preserving_globals():
                self._run = wandb.init(
                    **settings.wandb.model_dump(),
                    id=id_file.read_text().strip(),
                    resume="allow",
                    name=f"{settings.algo.name}/{folder.path.name}",
                    config=learning_settings(settings),
                    dir=folder.path,
                    reinit="create_new",
                    settings=wandb.Settings(console="off", silent=True),
                )
        except wandb.errors.Error as error:
            fix = (
                "" if settings.wandb.mode == "offline" else "\nRun `wandb login`, or set wandb.mode=offline."
            )
            raise UsageError(f"wandb: {error}{fix}") from None

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        values = filter_excluded_keys(key_values, key_excluded, "tensorboard")
        # W&B cannot be cut back. It has the steps that a kill lost already, and an exact resume repeats them.
        if step >= self._run.step:
            with preserving_globals():
                self._run.log({key: value for key, value in values.items() if np.isscalar(value)}, step, True)

    def close(self) -> None:
        self._run.finish()
