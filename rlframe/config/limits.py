"""Size limits for YAML files and sweeps, checked before anything is built from them."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep

from rlframe.errors import UsageError

MAX_JOBS = 100_000
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 32


@dataclass
class Extent:
    """The size of a part of a config, with its aliases and references expanded."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def add(self, part: "Extent", subject: object) -> None:
        """Adds a nested part, and refuses a total beyond the limits. `subject` is named in the error."""
        self.values += part.values
        self.characters += part.characters
        self.depth = max(self.depth, part.depth + 1)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise _too_large(subject)


def load_yaml(text: str | bytes, subject: object) -> Any:
    """Parses YAML that rlframe wrote, such as a run's config.yaml, after checking its size."""
    check_yaml(text, subject)
    return yaml.load(text, yaml.CSafeLoader)


def check_yaml_file(path: Path) -> None:
    with path.open("rb") as file:
        check_yaml(file.read(MAX_CHARACTERS + 1), path)


def check_yaml(text: str | bytes, subject: object) -> None:
    """Refuses YAML that is too large or too deep. It scans parser events, and so never expands an alias."""
    if len(text) > MAX_CHARACTERS:
        raise _too_large(subject)
    # libyaml is faster, but rejects some text that PyYAML's own parser, which OmegaConf uses, accepts.
    for parser in (yaml.CSafeLoader, yaml.SafeLoader):
        with suppress(yaml.YAMLError):  # invalid YAML is reported when it is loaded
            return _measure(yaml.parse(text, parser), subject)
    return None


def _measure(events: Iterable[yaml.Event], subject: object) -> None:
    anchors: dict[str | None, Extent] = {}
    whole, unclosed = Extent(), list[Extent]()
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = part = Extent()
            unclosed.append(part)
        elif isinstance(event, yaml.CollectionEndEvent):
            part = unclosed.pop()
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = part = Extent(characters=len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            part = anchors.get(event.anchor, Extent())
            if any(part is each for each in unclosed):
                raise UsageError(f"{subject}: the alias *{event.anchor} holds itself. Remove it.")
        else:
            continue
        if not isinstance(event, yaml.CollectionEndEvent):
            whole.add(part, subject)
        if len(unclosed) + part.depth > MAX_DEPTH:
            raise UsageError(f"{subject} nests over {MAX_DEPTH} levels deep. Flatten it.")
        if unclosed and unclosed[-1] is not part:
            unclosed[-1].add(part, subject)


def check_sweep(overrides: Iterable[Override]) -> None:
    """Refuses a sweep with too many jobs, without listing them."""
    swept = [override for override in overrides if override.is_sweep_override()]
    if math.prod(map(_count_choices, swept)) > MAX_JOBS:
        raise UsageError(
            f"{' '.join(str(each.input_line) for each in swept):.200} makes over {MAX_JOBS:,} jobs, which is "
            "the most for one sweep. Split it, or search with hydra/sweeper=optuna."
        )


def _count_choices(override: Override) -> float:
    sweep: Any = override.value()
    if isinstance(sweep, RangeSweep):
        span: Any = sweep
        if span.step == 0:
            raise UsageError(f"{override.input_line}: a range's step cannot be 0.")
        count = (span.stop - span.start) / span.step
        return math.ceil(count) if 1 <= count <= MAX_JOBS else math.inf if count > MAX_JOBS else 1
    if isinstance(sweep, ChoiceSweep):
        return len(sweep.list)
    return len(list(override.sweep_string_iterator())) if override.is_discrete_sweep() else 1


def _too_large(subject: object) -> UsageError:
    return UsageError(
        f"{subject} holds or expands to over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. "
        "Keep large data in a file of its own, and give the env its path."
    )
