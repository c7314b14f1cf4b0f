"""`Dataset` holds transitions as flat columns, with each episode's rows together and in order.

Every format is read into a `Dataset` and written from one. Unlike a replay buffer, it does not depend on
`env.n`. The errors and notes of this package are shown after the source's path, so "it" in them means the
source.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from rlframe.buffers.frames import chunks, concatenated
from rlframe.envs.spaces import OBSERVATIONS, as_columns, column_name, start_of, to_env_actions
from rlframe.errors import UsageError
from rlframe.system.resources import refuse_beyond_memory

_ALIASES = {
    "observations": ("observation", "obs", "states"),
    "next_observations": ("next_observation", "next_obs", "next_states"),
    "actions": ("action", "acts"),
    "rewards": ("reward", "rews"),
    "terminations": ("terminated", "terminals", "terminal"),
    "truncations": ("truncated", "timeouts", "timeout"),
    "dones": ("done",),
}
_FIELD_OF = {source_name: field for field, others in _ALIASES.items() for source_name in (field, *others)}
_FLAGS = ("terminations", "truncations", "dones")
_MOST_KEYS_SHOWN = 30


@dataclass
class Dataset:
    columns: dict[str, np.ndarray]
    """observations, next_observations, actions, rewards, terminations, truncations, and HER's infos.
    A Dict observation's are named observations/<key>. Images may be a FrameArray."""
    breaks: np.ndarray
    """True where the next row does not carry on from this one, whether or not the episode had ended."""
    scaled_from: Box | None = None
    """The model's action space, if the actions are scaled to [-1, 1] as SB3 stores them."""
    ends_are_ambiguous: bool = False
    """Whether the source had one flag for terminations and truncations. `terminations` holds it for now."""
    is_zero_based: bool = False
    """Whether discrete values count from 0, as in a buffer, and not from the `start` of the env's space."""
    source_names: dict[str, str] = field(default_factory=dict)
    """The source's own names for the columns, for messages."""
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.breaks)

    def source_name(self, name: str) -> str:
        return self.source_names.get(name, name)

    def part(self, field: str) -> dict[str | None, np.ndarray]:
        """The columns of an observation field, by Dict key. Any other observation has the key None."""
        return {
            name.partition("/")[2] or None: column
            for name, column in self.columns.items()
            if name.partition("/")[0] == field
        }

    def episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the length of each episode."""
        return episodes_of(self.breaks)

    def env_actions(self) -> np.ndarray:
        """The actions in the env's own units."""
        actions = self.columns["actions"]
        if self.scaled_from is None:
            return actions
        low, high = self.scaled_from.low.ravel(), self.scaled_from.high.ravel()
        unscaled = low + 0.5 * (actions.reshape(len(self), -1) + 1.0) * (high - low)
        return to_env_actions(unscaled, self.scaled_from)

    def in_env_units(self) -> dict[str, np.ndarray]:
        """The columns of the .npz format. An episode that breaks off is truncated."""
        left_out = ("infos", "next_action_masks")
        columns = {name: column for name, column in self.columns.items() if name not in left_out}
        cut_short = self.breaks & ~columns["terminations"]
        return columns | {"actions": self.env_actions(), "truncations": columns["truncations"] | cut_short}

    def discrete_columns(self, observations: Space, actions: Space) -> dict[str, Any]:
        """The space of each column whose discrete values do not start at 0 in the env."""
        parts = observations.spaces if isinstance(observations, Dict) else observations
        named = (
            {"actions": actions} | as_columns("observations", parts) | as_columns("next_observations", parts)
        )
        return {
            name: space
            for name, space in named.items()
            if name in self.columns and start_of(space) is not None
        }

    def infer_truncations(self, limit: int | None) -> None:
        """Resolves ambiguous ends: an episode that ends at the env's time limit counts as truncated."""
        starts, lengths = self.episodes()
        last_rows = (starts + lengths - 1)[lengths == limit]
        terminations = self.columns["terminations"]
        at_limit = last_rows[terminations[last_rows]]
        terminations[at_limit], self.columns["truncations"][at_limit] = False, True
        rule = f"{len(at_limit):,} at the env's limit of {limit} steps are taken as truncations, and "
        if len(at_limit) or terminations.any():
            self.notes.append(
                f"dones does not say how episodes ended. Of those ends, {rule if limit else ''}"
                f"{terminations.sum():,} are taken as terminal."
            )

    def break_at_jumps(self) -> None:
        """Adds a break wherever a row does not start from the previous row's next observation.

        Shuffled or concatenated data has no flag between unrelated rows, and n-step returns would span them.
        """
        jumps = np.zeros(len(self) - 1, bool)
        for key, observations in self.part("observations").items():
            following = self.part("next_observations")[key]
            for rows in chunks(len(jumps), observations):
                differs = observations[1:][rows] != following[:-1][rows]
                jumps[rows] |= differs.reshape(len(differs), -1).any(axis=1)
        if (unflagged := np.flatnonzero(jumps & ~self.breaks[:-1])).size:
            self.breaks[unflagged] = True
            self.notes.append(
                f"in {unflagged.size:,} places, first at row {unflagged[0]:,}, the next row does not "
                "start from this row's next observation. Each is taken as a truncation."
            )


def episodes_of(breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each episode that `breaks` delimits."""
    ends = np.flatnonzero(breaks) + 1
    lengths = np.diff(ends, prepend=0)
    return ends - lengths, lengths


def spans(starts: np.ndarray, lengths: np.ndarray, stride: int = 1) -> np.ndarray:
    """Concatenates the ranges of indices that have these starts and lengths."""
    indices = np.repeat(starts - stride * (np.cumsum(lengths) - lengths), lengths)
    indices += np.arange(0, stride * len(indices), stride)
    return indices


def joined(datasets: list[Dataset]) -> Dataset:
    """Concatenates datasets. It empties them column by column, so that there are never two whole copies."""
    if len(datasets) == 1:
        return datasets[0]
    names = [name for name in datasets[0].columns if all(name in dataset.columns for dataset in datasets)]
    columns = {name: concatenated([dataset.columns.pop(name) for dataset in datasets]) for name in names}
    return Dataset(columns, np.concatenate([dataset.breaks for dataset in datasets]), datasets[0].scaled_from)


def refuse_rows(bad: np.ndarray, name: str, values: np.ndarray, problem: str, offset: int = 0) -> None:
    """Raises for the first true entry of the mask `bad`. `values` starts at row `offset` of the source."""
    if bad.any():
        first = np.unravel_index(bad.argmax(), bad.shape)
        raise UsageError(f"{name}: row {offset + first[0]} holds {values[first]:g}, {problem}")


# Reading named arrays, under the names that other libraries use


def recognise(keys: Collection[str], *, may_lack_next: bool = False) -> dict[str, str]:
    """Maps each column's name to its key in a file. Refuses a file that lacks a required column."""
    source_names: dict[str, str] = {}
    for key in keys:
        source_name, *part = re.split(r"[/.]", key, maxsplit=1)
        field = _FIELD_OF.get(source_name.lower())
        if field is None or (part and field not in OBSERVATIONS):
            continue
        name = column_name(field, part[0] if part else None)
        if name in source_names:
            raise UsageError(f"{source_names[name]} and {key} are two names for {name}. Keep one.")
        source_names[name] = key
    needed = {"actions", "rewards"} if "dones" in source_names else {"actions", "rewards", "terminations"}
    parts = {name.partition("/")[2] or None for name in source_names if name.startswith(OBSERVATIONS)} or {
        None
    }
    lacks_next = may_lack_next and not any(name.startswith("next_") for name in source_names)
    fields = ["observations"] if lacks_next else OBSERVATIONS
    needed |= {column_name(field, part) for field in fields for part in parts}
    if missing := sorted(needed - source_names.keys()):
        shown = ", ".join(list(keys)[:_MOST_KEYS_SHOWN])
        raise UsageError(
            f"has no {' and no '.join(missing)}. It needs observations, actions, rewards, next_observations, "
            f"terminations and truncations, and its keys are: {shown or 'none'}."
        )
    return source_names


def check_headers(headers: dict[str, tuple[tuple[int, ...], np.dtype]], source_names: dict[str, str]) -> None:
    """Checks the arrays' shapes and dtypes, and that they fit in memory, before any is read."""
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
    rewards = source_names["rewards"]
    rows = headers[rewards][0][0]
    for key, (shape, _) in headers.items():
        if shape[0] != rows:
            raise UsageError(
                f"{key} has {shape[0]} rows and {rewards} has {rows}, so row {min(shape[0], rows)} is "
                "incomplete. Every array has one row for each transition."
            )
    for name, key in source_names.items():
        following = source_names.get(f"next_{name}", key)
        shapes = headers[key][0], headers[following][0]
        if shapes[0] != shapes[1]:
            raise UsageError(f"{key} has shape {shapes[0]} and {following} {shapes[1]}. They must match.")


def dataset_of(columns: dict[str, np.ndarray], source_names: dict[str, str]) -> Dataset:
    """Makes a dataset from columns of equal length, with any of `terminations`, `truncations` and `dones`."""
    for name in ("rewards", *_FLAGS):
        if name in columns:
            columns[name] = _one_per_row(columns[name], source_names.get(name, name))
    flags = {
        name: _flag(columns.pop(name), source_names.get(name, name)) for name in _FLAGS if name in columns
    }
    never = np.zeros(len(columns["rewards"]), bool)
    truncations, dones = flags.get("truncations", never), flags.get("dones", never)
    # As in SB3, `dones` covers both ends. As in Gymnasium, a step that has both flags is terminal.
    terminations = flags.get("terminations", dones & ~truncations)
    columns |= {"terminations": terminations, "truncations": truncations | (dones & ~terminations)}
    breaks = terminations | truncations | dones
    breaks[-1] = True
    return Dataset(columns, breaks, ends_are_ambiguous=list(flags) == ["dones"], source_names=source_names)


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
