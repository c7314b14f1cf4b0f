"""Planning a sweep: its options, and the distinct runs that its jobs' overrides name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf
from pydantic import Field, ValidationError

from rlframe.config.compose import checked_job, composing
from rlframe.config.job import Job
from rlframe.config.nested import flatten
from rlframe.config.overrides import key_of, normalize_override
from rlframe.config.values import Kwargs, Section, reason_of
from rlframe.errors import UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import path_for, run_id

_MOST_PROBLEMS_SHOWN = 5

Problems = dict[str, list[str]]
"""Each message, and the labels of the jobs that it is about."""


class SweeperOptions(Section):
    """The settings under hydra.sweeper that both sweepers take."""

    params: Kwargs = Field(default_factory=dict)
    preflight: bool = True

    @classmethod
    def of(cls, master: DictConfig) -> Self:
        values: Any = OmegaConf.to_container(master.hydra.sweeper, resolve=True)
        try:
            return cls.model_validate({key: value for key, value in values.items() if key[0] != "_"})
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


def as_overrides(params: dict[str, Any]) -> list[str]:
    return [
        normalize_override(f"{key}={'null' if value is None else value}")
        for key, value in flatten(params).items()
    ]


@dataclass
class PlannedRun:
    job: Job
    folder: RunFolder
    label: str
    """How a message names this job among the others."""
    overrides: Sequence[str]
    """From which the launcher composes the job's config."""


@dataclass(frozen=True)
class Planner:
    loader: ConfigLoader
    master: DictConfig
    """The config of the sweep's own command."""

    def compose(self, overrides: Sequence[str], number: int = 0) -> DictConfig:
        with composing(overrides):
            config = self.loader.load_sweep_config(self.master, list(overrides))
        config.hydra.job.num = config.hydra.job.id = number
        return config

    def run(
        self, overrides: Sequence[str], label: str = "", number: int = 0, swept: Sequence[str] = ()
    ) -> PlannedRun:
        job = replace(checked_job(self.compose(overrides, number)), swept=swept)
        return PlannedRun(job, RunFolder(path_for(job)), label, overrides)

    def runs(self, combinations: Sequence[Sequence[str]]) -> list[PlannedRun]:
        """One for each distinct run, or an error about every job that is not valid."""
        common = set(combinations[0]).intersection(*combinations)
        plan: dict[tuple[str, str], PlannedRun] = {}
        problems: Problems = {}
        for number, overrides in enumerate(combinations):
            label = " ".join(swept := [override for override in overrides if override not in common])
            try:
                run = self.run(overrides, label, number, swept)
                first = plan.setdefault((run.job.settings.output_dir, run_id(run.job.settings)), run)
                if first.job.env_set != run.job.env_set:
                    raise UsageError(
                        "it differs from another job only in hydra.job.env_set, which is outside a run's "
                        "identity, so both would be one run. Put the value in name=... too."
                    )
            except UsageError as error:
                problems.setdefault(str(error), []).append(label)
        refuse(problems)
        return list(plan.values())


def refuse(problems: Problems) -> None:
    if not problems:
        return
    lines = ["Nothing was started."]
    lines += [describe(*problem) for problem in list(problems.items())[:_MOST_PROBLEMS_SHOWN]]
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        lines.append(f"There are {len(problems) - _MOST_PROBLEMS_SHOWN:,} more problems.")
    raise UsageError("\n".join(lines))


def describe(message: str, labels: list[str]) -> str:
    others = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
    return f"With {labels[0]}{others}: {message}" if labels[0] else message
