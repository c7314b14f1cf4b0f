"""Where runs came from: their settings, the runs that they continue, and the versions that trained them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlframe.config.schema import Settings
from rlframe.config.sources import Source, run_folder_of
from rlframe.results.curves import UNREADABLE, Curve, read_curve
from rlframe.runs import provenance, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import hash_of, id_of, learning_settings, run_id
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
