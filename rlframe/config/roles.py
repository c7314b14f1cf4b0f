"""The roles of settings, such as being outside a run's identity.

Each field of the schema declares its own, as in `Annotated[int, Role.OUTSIDE_IDENTITY]`, and other modules
ask `schema.keys_with` and `schema.has_role`.
"""

from collections.abc import Iterator
from enum import Flag, auto
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo


class Role(Flag):
    """A section's role covers every key in it. A key without a role is part of the run's identity."""

    OUTSIDE_IDENTITY = auto()
    """Does not change what is learned, so a command that changes it still names the same run."""
    USED_AT_LAUNCH = auto()
    """Matters only until the run is stored, so `resume` cannot change it."""
    DECIDES_EARLY_STOP = auto()
    """Joins the identity when early stopping is on, since evaluation then decides where training ends."""
    ADDED_LATER = auto()
    """Stays out of the hash at its default, so that runs from before the key existed keep their id."""
    NULL_IS_A_VALUE = auto()
    """Is passed to the user's code, so null or [] inside it hashes differently from an absent key."""

    CHANGES_SCORE = auto()
    """Changes what a score means. Runs that differ in it are never averaged."""
    CHOOSES_BEST = auto()
    """Changes the criterion by which the model in best/ is chosen."""
    CHANGES_LOGS = auto()
    """Changes the logged curves or the ranking of models, which a finished run cannot redo."""
    DEFINES_TASK = auto()
    """Defines the task. Two runs that differ in it did not solve the same problem."""
    RETENTION = auto()
    """Decides what a run keeps on disk. A later command that does not set it inherits the stored value."""

    ANY_KEY = auto()
    """A mapping that takes new keys without `+`, since the code that receives it checks the names."""
    TEXT = auto()
    """Taken from the command line as typed, even where Hydra's grammar would read something else."""
    SOURCE = auto()
    """The path of a run, a model or a dataset to start from."""


def fields_with(role: Role, section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """The fields of `section` and of its subsections that declare `role`, each with its dotted key."""
    for name, field in section.model_fields.items():
        key = f"{prefix}{field.alias or name}"
        if any(isinstance(each, Role) and role in each for each in field.metadata):
            yield key, field
            continue
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                yield from fields_with(role, option, f"{key}.")
