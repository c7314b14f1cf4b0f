"""Constructors that add arguments to SB3's, and still tell `inspect` all that they take."""

import inspect
from functools import wraps
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def adds_arguments(cls: Class) -> Class:
    """For a class whose mixin takes some arguments by keyword, and passes the rest on to its last base.

    A signature with `**kwargs` would keep `check_arguments` from catching a mistyped key.
    """
    of_mixin, of_sb3 = cls.__init__, cls.__bases__[-1].__init__  # type: ignore[misc]

    @wraps(of_mixin)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)  # type: ignore[arg-type]

    added = [
        each for each in inspect.signature(of_mixin).parameters.values() if each.kind is each.KEYWORD_ONLY
    ]
    whole = inspect.Signature([*inspect.signature(of_sb3).parameters.values(), *added])
    vars(__init__)["__signature__"] = whole
    cls.__init__ = __init__  # type: ignore[misc]
    return cls
