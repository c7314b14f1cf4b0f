"""A field declares its roles, and the rest of rlframe finds them by dotted key."""

from typing import Annotated

from pydantic import BaseModel, Field

from rlframe.config.roles import Role, fields_with
from rlframe.config.schema import has_role, keys_with


class Inner(BaseModel):
    plain: int = 0
    target: Annotated[str, Role.TEXT | Role.OUTSIDE_IDENTITY] = Field("", alias="_target_")


class Outer(BaseModel):
    optional: Inner | None = None
    section: Annotated[Inner, Role.OUTSIDE_IDENTITY]


def keys(role):
    return [key for key, _ in fields_with(role, Outer)]


def test_a_role_is_found_in_subsections_and_under_the_fields_alias():
    assert keys(Role.TEXT) == ["optional._target_", "section._target_"]
    assert keys(Role.SOURCE) == []


def test_a_section_with_the_role_stands_for_its_keys():
    assert keys(Role.OUTSIDE_IDENTITY) == ["optional._target_", "section"]
    assert has_role("callbacks.eval.every", Role.OUTSIDE_IDENTITY)
    assert has_role("env.kwargs.any.name", Role.ANY_KEY) and not has_role("env.kwargs_2", Role.ANY_KEY)
    assert not has_role("callbacks.early_stop.patience", Role.OUTSIDE_IDENTITY)


def test_the_schema_uses_every_role_and_gives_each_keys_default():
    assert all(map(keys_with, Role))
    assert keys_with(Role.RETENTION)["callbacks.checkpoint.keep"] == 2
