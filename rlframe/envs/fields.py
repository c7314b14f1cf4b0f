"""Saving and restoring the attributes of live objects that were not written with that in mind."""

import io
import pickle
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle


def offers_state(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class Fields:
    """The attributes of some named objects, restored in place on objects built the same way.

    An object with `state_dict` and `load_state_dict` speaks for itself. Otherwise every attribute that
    can be pickled is saved, and the rest (files, sockets, windows) stay as the constructor made them.
    A reference to an owner or to one of the `context` objects comes back as the live one of that name.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        context: Mapping[str, Any] | None = None,
        skip: Collection[str] = (),
    ) -> None:
        self._owners = owners
        self._skip = skip
        self._live = {**(context or {}), **owners}
        self._names = {id(value): name for name, value in self._live.items() if value is not None}

    def save(self, *, complete: bool = False, max_bytes: int | None = None) -> bytes:
        """With `complete`, raises rather than leave an attribute out or go past `max_bytes`."""
        state = {name: self._state_of(owner) for name, owner in self._owners.items()}
        try:
            return self.dumps(state, max_bytes)  # in one piece, so that shared objects stay shared
        except Exception:
            if complete:
                raise
        for name, entries in state.items():
            if not offers_state(self._owners[name]):
                state[name] = {key: entry for key, entry in entries.items() if self.can_pickle(entry)}
        return self.dumps(state)

    def load(self, saved: bytes) -> None:
        for name, entries in self.loads(saved).items():
            owner = self._owners[name]
            for key, (kind, value) in entries.items():
                if kind == "own":
                    owner.load_state_dict(value)
                elif kind == "nested" and offers_state(vars(owner).get(key)):
                    vars(owner)[key].load_state_dict(value)
                elif kind == "function":
                    vars(owner)[key] = self._function(vars(owner).get(key), *value)
                elif kind == "value":
                    vars(owner)[key] = value

    def can_pickle(self, value: Any, max_bytes: int | None = None) -> bool:
        with suppress(Exception):  # a user's __reduce__ may raise anything
            self.dumps(value, max_bytes)
            return True
        return False

    def dumps(self, value: Any, max_bytes: int | None = None) -> bytes:
        file = _BoundedFile(max_bytes)
        _Pickler(file, self.reference_to).dump(value)
        return file.getvalue()

    def loads(self, saved: bytes) -> Any:
        return _Unpickler(io.BytesIO(saved), self.resolve).load()

    def reference_to(self, value: Any) -> Any:
        return self._names.get(id(value))

    def resolve(self, reference: Any) -> Any:
        return self._live[reference]

    def _state_of(self, owner: Any) -> dict[str, tuple[str, Any]]:
        if offers_state(owner):
            return {"": ("own", owner.state_dict())}
        return {key: self._entry(value) for key, value in vars(owner).items() if key not in self._skip}

    def _entry(self, value: Any) -> tuple[str, Any]:
        if offers_state(value) and id(value) not in self._names:
            return "nested", value.state_dict()
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return "function", (
                _signature(value),
                cells,
                self.dumps(value) if self.can_pickle(value) else None,
            )
        return "value", value

    def _function(self, current: Any, signature: Any, cells: list[Any], pickled: bytes | None) -> Any:
        """The live function keeps today's code and its real globals; only what it closes over is state."""
        if not isinstance(current, FunctionType) or _signature(current) != signature:
            return self.loads(pickled) if pickled else current
        for cell, value in zip(current.__closure__ or (), cells, strict=True):
            if not isinstance(value, FunctionType):
                cell.cell_contents = value
        return current


def _signature(function: FunctionType) -> tuple[str, tuple[str, ...]]:
    return function.__qualname__, function.__code__.co_freevars


class _BoundedFile(io.BytesIO):
    def __init__(self, max_bytes: int | None) -> None:
        super().__init__()
        self._max_bytes = max_bytes

    def write(self, data: Any) -> int:
        if self._max_bytes is not None and self.tell() + memoryview(data).nbytes > self._max_bytes:
            raise pickle.PicklingError(f"larger than {self._max_bytes} bytes")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, reference_to: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=4)
        self._reference_to = reference_to

    def persistent_id(self, value: Any) -> Any:
        return self._reference_to(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):  # it would save the constructor's arguments, and load as a new env
            return object.__new__, (type(value),), vars(value), None, None, _update_attributes
        if isinstance(value, io.TextIOWrapper):  # cloudpickle would turn it into a string buffer
            raise pickle.PicklingError("an open file")
        if type(value) is np.ndarray and not value.flags.forc:
            # Pickle would make a transposed image contiguous, and convolutions round by memory layout.
            order = np.argsort([-stride for stride in value.strides], kind="stable")
            return np.transpose, (np.ascontiguousarray(value.transpose(order)), np.argsort(order))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


def _update_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Checkpoints refer to this function by its module and name."""
    vars(target).update(attributes)
