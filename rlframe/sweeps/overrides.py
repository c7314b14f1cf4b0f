"""Overrides that stand for several values."""

import itertools
from collections.abc import Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from rlframe.config.overrides import key_of
from rlframe.errors import UsageError


def parse(overrides: Sequence[str], loader: ConfigLoader | None = None) -> list[Override]:
    return OverridesParser.create(loader).parse_overrides(list(overrides))


def is_for_hydra(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))


def first_job(overrides: Sequence[str]) -> list[str]:
    """Hydra would compose a sweep over algo=ppo,a2c with the default algorithm, which lacks their keys."""
    chosen = []
    for text, override in zip(overrides, parse(overrides), strict=True):
        if not override.is_sweep_override():
            chosen.append(text)
        elif override.is_hydra_override():
            raise UsageError(
                f"{text}: Hydra's own settings cannot be swept. Give one value, or quote the text."
            )
        elif override.is_choice_sweep() and "glob(" not in text:
            chosen += choices_of(override)[:1]
    return chosen


def choices_of(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise UsageError(
            f"{override.input_line}: a grid cannot hold an interval. List the values, "
            "or search it with hydra/sweeper=optuna."
        )
    choices = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    if not choices:
        raise UsageError(f"{override.input_line} has no values, so the sweep has no runs.")
    return choices


def grid(overrides: Sequence[str], loader: ConfigLoader) -> list[tuple[str, ...]]:
    return list(itertools.product(*map(choices_of, parse(overrides, loader))))
