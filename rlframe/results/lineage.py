"""Where runs came from: their settings, the runs that they continue, and the versions that trained them."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlframe.config.schema import Settings
from rlframe.config.sources import Source, run_folder_of
from rlframe.results.scores import UNREADABLE, Curve, read_curve
from rlframe.runs import provenance, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import hash_of, id_of, learning_settings, run_id
from rlframe.runs.inputs.record import Input, Inputs, Kind, Record, describe
from rlframe.runs.survey import RunInfo

_SEED = re.compile(rb"^seed: (\d+)$", re.MULTILINE)


class Lineage:
    """Reads a run together with the runs that it started from, as far as those can still be found."""

    def __init__(self, infos: Iterable[RunInfo]) -> None:
        self._by_id = {each.status.id: each.folder for each in infos if each.status}
        self._first_of_kind: dict[str, str] = {}
        self._seedless: dict[bytes, tuple[Settings, dict[str, Any]]] = {}
        self._sources: dict[str, tuple[RunFolder, Settings] | None] = {}

    def read(self, info: RunInfo) -> tuple[Settings, str, dict[str, Any]]:
        """Its settings, its id, and `comparable` of them. The seeds of one config are parsed once."""
        text = store.read_if_there(info.folder.config_file) or b""
        seed, key = _SEED.search(text), _SEED.sub(b"", text)
        if seed and info.status and key in self._seedless:
            stored, values = self._seedless[key]
            if id_of(values | {"seed": int(seed[1])}) == hash_of(info.status.id):
                stored = stored.model_copy(update={"seed": int(seed[1])})
                return stored, info.status.id, self._comparable(stored, values)
        stored = info.folder.read_settings()
        self._seedless[key] = _, values = stored, learning_settings(stored)
        return stored, info.status.id if info.status else id_of(values), self._comparable(stored, values)

    def id_without_extend(self, stored: Settings, identity: str) -> str:
        """Where extend=true made no difference, a run is a copy of the one without it."""
        return run_id(stored.model_copy(update={"extend": False})) if stored.extend else hash_of(identity)

    def curve(self, folder: RunFolder, stored: Settings, metric: str) -> Curve | None:
        """Its seconds count from step 0, as its steps do."""
        curve, source = read_curve(folder, metric), stored.continue_from
        if curve and source and (found := self._find(source)):
            with suppress(*UNREADABLE):
                if earlier := self.curve(*found, metric):
                    spent = np.interp(source.step or 0, earlier.steps, earlier.seconds)
                    return replace(curve, seconds=curve.seconds + spent)
        return curve

    def origin(self, stored: Settings) -> str | None:
        """The id of the first run in its chain of `continue_from`. Runs that share one are forks."""
        if (source := stored.continue_from) is None:
            return None
        found = self._find(source)
        return (found and self.origin(found[1])) or source.run_id

    def _comparable(self, stored: Settings, values: dict[str, Any]) -> dict[str, Any]:
        """Those that affect learning, but for the seed. Sources that differ only in theirs read as one."""
        values = {key: value for key, value in values.items() if key not in ("seed", "extend")}
        if stored.continue_from:
            values["continue_from"] = self._kind(stored.continue_from)
        if stored.buffer and stored.buffer.prefill:
            values["buffer.prefill"] = list(map(self._kind, stored.buffer.prefill))
        return values

    def _kind(self, source: Source) -> str:
        if (found := self._find(source)) is None:
            return source.digest
        kind = json.dumps([self._comparable(found[1], learning_settings(found[1])), source.step])
        return self._first_of_kind.setdefault(kind, source.digest)

    def _find(self, source: Source) -> tuple[RunFolder, Settings] | None:
        if source.run_id is None:
            return None
        if source.run_id not in self._sources:
            folder = self._by_id.get(source.run_id) or RunFolder(run_folder_of(Path(source.path)))
            self._sources[source.run_id] = None
            with suppress(*UNREADABLE):
                if run_id(settings := folder.read_settings()) == hash_of(source.run_id):
                    self._sources[source.run_id] = folder, settings
        return self._sources[source.run_id]


def versions_of(info: RunInfo) -> dict[str, str]:
    """Of the packages that the run's arithmetic depends on. What changed in mid-run reads as a~b."""
    first = provenance.read_provenance(info.folder.provenance_file)
    starts = [first, *first.get("resumes", [])]
    if info.status and info.status.exact:  # so any earlier start with other versions left nothing
        starts = starts[-1:]
    return _merged([start.get("versions", {}) for start in starts])


def _merged(records: list[dict[str, str]]) -> dict[str, str]:
    if len(records) == 1:
        return records[0]
    names = {name for record in records for name in record}
    return {name: "~".join(dict.fromkeys(each[name] for each in records if name in each)) for name in names}


_DIGEST_LENGTH = 6


def settings_from_inputs(records: Sequence[Record], kinds: Sequence[str]) -> list[dict[str, Any]]:
    """For each run, the variables and orders that a sweep varied. Those are settings, and no edits.

    `kinds` are the same for runs whose settings differ only in the seed.
    """
    settings, values = [record.as_settings() for record in records], defaultdict(set)
    for record, own, kind in zip(records, settings, kinds, strict=True):
        for key, value in own.items():
            values[key, kind, record.created].add(value)
    swept = {key for (key, _, _), each in values.items() if len(each) > 1}
    return [{key: value for key, value in own.items() if key in swept} for own in settings]


def outdated_by(newest_first: Iterable[Sequence[Record]]) -> list[list[Input]]:
    """For each entry, the inputs in which it differs from a newer one that is not outdated itself."""
    kept: dict[str, Record] = {}
    found = []
    for records in newest_first:
        found.append(differences(records, kept.values()))
        if not found[-1]:
            kept |= {record.fingerprint: record for record in records}
    return found


def differences(ours: Iterable[Record], theirs: Iterable[Record]) -> list[Input]:
    pairs = itertools.product(_distinct(ours), _distinct(theirs))
    return [each for first, second in pairs for each in first.conflicts_with(second)]


def of_the_task(records: Iterable[Record]) -> list[Record]:
    """For comparing groups on one env. Each has sources and mappings of its own, which its settings show."""
    return _without(records, "source", "order")


def of_the_method(records: Iterable[Record]) -> list[Record]:
    """For comparing groups on different envs, each of which may also need variables of its own."""
    return _without(records, "source", "order", "variable")


def _without(records: Iterable[Record], *kinds: Kind) -> list[Record]:
    def kept(inputs: Inputs) -> Inputs:
        return {key: each for key, each in inputs.items() if each.kind not in kinds}

    return [
        replace(each, inputs=kept(each.inputs), accepted=[*map(kept, each.accepted)])
        for each in _distinct(records)
    ]


def code_label(inputs: Iterable[Input]) -> str:
    """As in my_envs@3fa9c1."""
    versions = {each.name: (each.digest or "none") for each in inputs}
    return ",".join(f"{name}@{digest[:_DIGEST_LENGTH]}" for name, digest in sorted(versions.items()))


def why_left_out(changes: list[Input]) -> str:
    return f"it is from before a change to {describe(changes)}"


def _distinct(records: Iterable[Record]) -> list[Record]:
    return list({record.fingerprint: record for record in records}.values())
