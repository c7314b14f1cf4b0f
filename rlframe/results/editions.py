"""Which runs may be averaged or compared, given the code and data that made them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rlframe.runs.inputs.record import Input, Inputs, Kind, Record, describe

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


def label(inputs: Iterable[Input]) -> str:
    """As in my_envs@3fa9c1."""
    versions = {each.name: (each.digest or "none") for each in inputs}
    return ",".join(f"{name}@{digest[:_DIGEST_LENGTH]}" for name, digest in sorted(versions.items()))


def why_left_out(changes: list[Input]) -> str:
    return f"it is from before a change to {describe(changes)}"


def _distinct(records: Iterable[Record]) -> list[Record]:
    return list({record.fingerprint: record for record in records}.values())
