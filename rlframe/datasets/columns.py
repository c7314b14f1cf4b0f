"""Named arrays with a row for each transition, in the spellings that other libraries use."""

import math
import re
from collections.abc import Collection

import numpy as np

from rlframe.buffers.rows import OBSERVATIONS, column_name
from rlframe.datasets.dataset import Dataset, refuse_rows
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory

_SPELLINGS = {
    "observations": ("observation", "obs", "states"),
    "next_observations": ("next_observation", "next_obs", "next_states"),
    "actions": ("action", "acts"),
    "rewards": ("reward", "rews"),
    "terminations": ("terminated", "terminals", "terminal"),
    "truncations": ("truncated", "timeouts", "timeout"),
    "dones": ("done",),
}
_FIELD_OF = {spelling: field for field, others in _SPELLINGS.items() for spelling in (field, *others)}
_FLAGS = ("terminations", "truncations", "dones")
_MOST_KEYS_SHOWN = 30


def recognise(keys: Collection[str], *, may_lack_next: bool = False) -> dict[str, str]:
    """The file's key for each column."""
    spellings: dict[str, str] = {}
    for key in keys:
        spelling, *part = re.split(r"[/.]", key, maxsplit=1)
        field = _FIELD_OF.get(spelling.lower())
        if field is None or (part and field not in OBSERVATIONS):
            continue
        name = column_name(field, part[0] if part else None)
        if name in spellings:
            raise UsageError(f"{spellings[name]} and {key} are two names for {name}. Keep one.")
        spellings[name] = key
    needed = {"actions", "rewards"} if "dones" in spellings else {"actions", "rewards", "terminations"}
    parts = {name.partition("/")[2] or None for name in spellings if name.startswith(OBSERVATIONS)} or {None}
    lacks_next = may_lack_next and not any(name.startswith("next_") for name in spellings)
    fields = ["observations"] if lacks_next else OBSERVATIONS
    needed |= {column_name(field, part) for field in fields for part in parts}
    if missing := sorted(needed - spellings.keys()):
        shown = ", ".join(list(keys)[:_MOST_KEYS_SHOWN])
        raise UsageError(
            f"has no {' and no '.join(missing)}. It needs observations, actions, rewards, next_observations, "
            f"terminations and truncations, and its keys are: {shown or 'none'}."
        )
    return spellings


def check_headers(headers: dict[str, tuple[tuple[int, ...], np.dtype]], spellings: dict[str, str]) -> None:
    refuse_beyond_memory(sum(math.prod(shape or ()) * dtype.itemsize for shape, dtype in headers.values()))
    for key, (shape, dtype) in headers.items():
        if dtype.kind not in "biuf":
            kind = "Python objects, which only pickle could read" if dtype.hasobject else f"{dtype} values"
            raise UsageError(
                f"{key} holds {kind}. Save one array of numbers with a row for each transition, "
                "and a Dict observation as one such array a key, named observations/<key>."
            )
        if not shape or not shape[0]:
            raise UsageError(f"{key} has shape {shape}, so there are no transitions in it.")
    rewards = spellings["rewards"]
    rows = headers[rewards][0][0]
    for key, (shape, _) in headers.items():
        if shape[0] != rows:
            raise UsageError(
                f"{key} has {shape[0]} rows and {rewards} has {rows}, so row {min(shape[0], rows)} is "
                "incomplete. Every array has one row for each transition."
            )
    for name, key in spellings.items():
        following = spellings.get(f"next_{name}", key)
        shapes = headers[key][0], headers[following][0]
        if shapes[0] != shapes[1]:
            raise UsageError(f"{key} has shape {shapes[0]} and {following} {shapes[1]}. They must match.")


def dataset_of(columns: dict[str, np.ndarray], spellings: dict[str, str]) -> Dataset:
    """From columns of one length, with any of the three flags."""
    for name in ("rewards", *_FLAGS):
        if name in columns:
            columns[name] = _one_per_row(columns[name], spellings.get(name, name))
    flags = {name: _flag(columns.pop(name), spellings.get(name, name)) for name in _FLAGS if name in columns}
    never = np.zeros(len(columns["rewards"]), bool)
    truncations, dones = flags.get("truncations", never), flags.get("dones", never)
    # As in SB3, `dones` covers both ends. As in Gymnasium, a step that has both flags is terminal.
    terminations = flags.get("terminations", dones & ~truncations)
    columns |= {"terminations": terminations, "truncations": truncations | (dones & ~terminations)}
    breaks = terminations | truncations | dones
    breaks[-1] = True
    return Dataset(columns, breaks, ends_are_ambiguous=list(flags) == ["dones"], spellings=spellings)


def note_unused(dataset: Dataset, keys: Collection[str]) -> None:
    if keys:
        dataset.notes.append(f"these keys are not used: {', '.join(sorted(keys))}.")


def _one_per_row(column: np.ndarray, name: str) -> np.ndarray:
    if column.size != len(column):
        raise UsageError(
            f"{name} has shape {column.shape}, and takes one number a row: ({len(column)},). "
            "Put the rows of several envs one env after another."
        )
    return column.reshape(len(column))


def _flag(column: np.ndarray, name: str) -> np.ndarray:
    refuse_rows((column != 0) & (column != 1), name, column, "and a flag is 0 or 1.")
    return column.astype(bool)
