"""Saving the attributes of a model that refer back to it or to its envs, such as a planner that holds it.

SB3 would pickle the whole run along with each of them. Here the model, its parts and the envs are pickled as
names, which `unpack` looks up in the loaded model. Stock SB3 loads the result as plain bytes.
"""

import io
import pickle
from collections.abc import Collection
from typing import Any, NoReturn

import cloudpickle

from rlframe.errors import UsageError
from rlframe.snapshot import pickling
from rlframe.snapshot.contents import Kind, kind_of

ATTRIBUTE = "_linked_attributes"
"""The attribute under which model.zip holds what `pack` returns."""

_Packed = tuple[list[str], bytes, list[str]]
_OF_ONE_PROCESS = (Kind.OUTPUT, Kind.FILE, Kind.CONNECTION)


def pack(model: Any, names: list[str], patches: list[str]) -> _Packed:
    """Returns the names of the attributes that were pickled, their pickles, and the names of the lost ones.

    A log, a file or a patched method in `patches` does not count as lost: the loaded model keeps whatever
    its class has made in their place. The exception is `predict`, since its patch chooses the actions.
    """
    known = pickling.Names(_parts(model, without=[*names, *patches]), model.device)
    saved, lost = [], []
    for name in [*names, *patches]:
        try:
            pickling.dumps([vars(model)[name]], known)
            saved.append(name)
        except pickling.UnpicklableError:
            if name == "predict" or (name in names and kind_of(vars(model)[name]) not in _OF_ONE_PROCESS):
                lost.append(name)
    return saved, pickling.dumps([vars(model)[name] for name in saved], known).data, lost


def unpack(model: Any, packed: _Packed) -> None:
    """Sets the attributes. A reference to what the loaded model lacks, such as the envs, becomes None."""
    saved, pickles, lost = packed
    parts = _parts(model, without=saved) | {pickling.DEVICE: model.device}
    values = pickling.loads(io.BytesIO(pickles), parts.__getitem__)
    vars(model).update({name: value for name, (value, _) in zip(saved, values, strict=False)})
    if "predict" in vars(model):  # the model's own set-up has patched `predict` anew
        lost = [name for name in lost if name != "predict"]
    vars(model).update({name: NotSaved(name) for name in lost})


def _parts(model: Any, without: Collection[str]) -> dict[str, Any]:
    """The objects that are pickled as names. Stored models hold these names."""
    parts = {"model": model, "class": type(model)}
    for name, value in vars(model).items():
        if name not in without and kind_of(value) not in (Kind.ATOM, Kind.LINK):
            parts[f"model.{name}"] = value
    for name, part in [*model.policy.named_modules(), *model.policy.named_parameters()]:
        parts[f"policy.{name}"] = part
        if optimizer := vars(part).get("optimizer"):
            parts[f"policy.{name}.optimizer"] = optimizer
    return parts


class NotSaved:
    """Stands for a lost attribute. One that the constructor has made anew would give another policy."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        other_way = (
            "override predict in a subclass"
            if self.__name == "predict"
            else "list the attribute in _excluded_save_params if it has no state"
        )
        raise UsageError(
            f"model.{self.__name} could not be saved with the model, since it holds a callback or something "
            f"that cannot be pickled. Keep that elsewhere, or {other_way}."
        )

    __getitem__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # such as the hooks that copy and pickle look for
            raise AttributeError(name)
        self()


def attributes_tied_to_run(model: Any, envs: Any, skipped: Collection[str]) -> list[str]:
    """The names of the model's attributes that cannot be pickled, or that refer to the model or its envs.

    An example is `model.lr_schedule = lambda _: self.rate` in a callback, which holds the whole callback.
    """
    return [
        name
        for name, value in vars(model).items()
        if name not in skipped and not _pickles_without(value, model, envs)
    ]


def _pickles_without(value: Any, *others: Any) -> bool:
    """Whether `value` can be pickled without reaching any of `others`."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if any(part is other for other in others):
                raise pickle.PicklingError
            return super().reducer_override(part)

    if isinstance(value, int | float | str | None):
        return True
    try:
        Pickler(io.BytesIO()).dump(value)
    except Exception:  # a user's __reduce__ may raise anything
        return False
    return True
