"""The settings under hydra.sweeper."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, ValidationError

from rlframe.config.nested import flatten
from rlframe.config.overrides import key_of, normalize_override
from rlframe.config.values import (
    Auto,
    Count,
    CountOrZero,
    Kwargs,
    Real,
    Section,
    Share,
    Text,
    expecting,
    reason_of,
)
from rlframe.errors import UsageError


class SweeperOptions(Section):
    params: Kwargs = Field(default_factory=dict)
    preflight: bool = True

    @classmethod
    def of(cls, master: DictConfig) -> Self:
        values: Any = OmegaConf.to_container(master.hydra.sweeper, resolve=True)
        if str(values.get("_target_")).endswith(".BasicSweeper"):
            values = {key: value for key, value in values.items() if key != "_target_" and value is not None}
        if "_target_" in values:
            raise UsageError(
                f"hydra/sweeper: {values['_target_']} knows nothing of run folders. Use grid or optuna."
            )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = (
                f"hydra.sweeper.{'.'.join(map(str, each['loc']))}={each['input']!r:.80}: {reason_of(each)}."
                for each in error.errors()
            )
            raise UsageError("\n".join(problems)) from None

    def with_params(self, overrides: Sequence[str]) -> list[str]:
        """The command line wins over `params`."""
        given = set(map(key_of, overrides))
        return [text for text in as_overrides(self.params) if key_of(text) not in given] + list(overrides)


class GridOptions(SweeperOptions):
    wait: bool = True


class PruningOptions(Section):
    enabled: bool = True
    percentile: Annotated[Real, Field(ge=0, le=100)] = 50
    after_trials: Count = 5
    after_share: Share = 1 / 3


class TuningOptions(SweeperOptions):
    n_trials: Count
    n_jobs: Annotated[Count | Auto, expecting("auto, or a number from 1 up")] = "auto"
    objective: Literal["final", "best"] = "final"
    sampler: Literal["tpe", "random"] = "tpe"
    sampler_seed: Annotated[CountOrZero, Field(lt=2**32)] = 0
    random_trials: CountOrZero = 10
    study_name: Text | None = None
    pruning: PruningOptions = Field(default_factory=PruningOptions)
    default_spaces: dict[str, Kwargs] = Field(default_factory=dict)


def as_overrides(params: dict[str, Any]) -> list[str]:
    return [
        normalize_override(f"{key}={'null' if value is None else value}")
        for key, value in flatten(params).items()
    ]
