"""Checking, in microseconds, that the Python objects which a trace has read are still the same."""

import ctypes
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from rlframe.engine.cache import address_of

# A row holds a function of Python's C interface, its two arguments, and the result that it must give.
# A row with no function holds the address of a dict's version, the number of rows that are about the dict,
# and the version at which they last held. Until the version moves on, those rows are skipped.
_TEXT = """
define i64 @NAME(ptr %table, i64 %rows) {
entry:
  br label %each
each:
  %index = phi i64 [0, %entry], [%following, %compare], [%after_dict, %version]
  %goes_on = icmp slt i64 %index, %rows
  br i1 %goes_on, label %row, label %end
row:
  %place = getelementptr {ptr, ptr, i64, i64}, ptr %table, i64 %index
  %fields = load {ptr, ptr, i64, i64}, ptr %place
  %function = extractvalue {ptr, ptr, i64, i64} %fields, 0
  %first = extractvalue {ptr, ptr, i64, i64} %fields, 1
  %second = extractvalue {ptr, ptr, i64, i64} %fields, 2
  %expected = extractvalue {ptr, ptr, i64, i64} %fields, 3
  %following = add i64 %index, 1
  %has_function = icmp ne ptr %function, null
  br i1 %has_function, label %compare, label %version
compare:
  %found = call i64 %function(ptr %first, i64 %second)
  %is_same = icmp eq i64 %found, %expected
  br i1 %is_same, label %each, label %end
version:
  %now = load i64, ptr %first
  %last_field = getelementptr i64, ptr %place, i64 3
  store i64 %now, ptr %last_field
  %is_untouched = icmp eq i64 %now, %expected
  %skipped = select i1 %is_untouched, i64 %second, i64 0
  %after_dict = add i64 %following, %skipped
  br label %each
end:
  ret i64 %index
}
"""
_SIZE, _IN_DICT, _IN_LIST = (
    ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    for name in ("PyObject_Size", "PyDict_GetItem", "PyList_GetItem")
)
# A dict's version (PEP 509) follows its size. From Python 3.13, setting an attribute may leave it as it is.
_VERSION_OFFSET = object.__basicsize__ + 8 if sys.version_info < (3, 13) else None
_IMMUTABLE_TYPE = 1 << 8
_NOTHING = object()
_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_REQUIRES_GRAD, _GRAD = attrgetter("requires_grad"), attrgetter("grad")


@cache
def _count_matches() -> Callable[[int, int], int]:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(
        address_of("guard", lambda name: _TEXT.replace("NAME", name))
    )


class Guard:
    def __init__(
        self,
        containers: list[Any],
        entries: list[tuple[Any, Any]],
        tensors: list[Tensor],
        with_gradients: list[Tensor],
        tests: list[Callable[[], bool]],
    ) -> None:
        """Remembers the containers' sizes, the very object at each key of a dict, list or class, and where
        the tensors lie. For `with_gradients`, it also remembers which tensor is their `grad`.
        """
        by_owner = defaultdict(list, {id(each): [(_SIZE, id(each), 0, len(each))] for each in containers})
        owners = {id(each): each for each in containers}
        self._held: list[Any] = [owners, entries]  # so that no other object can take their ids
        for owner, key in _in_dicts_and_lists(entries):
            owners[id(owner)] = owner
            if isinstance(owner, list):
                row, value = (_IN_LIST, id(owner), key), owner[key]
            else:
                row, value = (_IN_DICT, id(owner), id(key)), dict.get(owner, key, _NOTHING)
            by_owner[id(owner)].append((*row, 0 if value is _NOTHING else id(value)))
            self._held.append(value)
        rows = []
        for address, own in by_owner.items():
            has_version = _VERSION_OFFSET and isinstance(owners[address], dict)
            rows += [(0, address + (_VERSION_OFFSET or 0), len(own), -1), *own] if has_version else own
        self._table = np.array(rows, np.int64)
        self._versions = self._table[:, 0] == 0
        self._call = (_count_matches(), self._table.ctypes.data, len(rows))
        self._tensors, self._tests, self._with_gradients = tensors, tests, with_gradients
        self._parameters = [each for each in tensors if each.requires_grad or type(each) is not Tensor]
        self._held += [list(map(_GRAD, with_gradients)), [each.detach() for each in tensors]]
        self._of_tensors = self._describe_tensors()
        self._hooks, self._hook_count = self._count_hooks(), RemovableHandle.next_id

    def _describe_tensors(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.numel, self._parameters),
            *map(_REQUIRES_GRAD, self._parameters),
            *map(id, map(_GRAD, self._with_gradients)),
        ]

    def _count_hooks(self) -> list[int]:
        return [len(hooks or ()) for each in self._parameters for hooks in _HOOKS(each)]

    def holds(self) -> bool:
        count_matches, table, rows = self._call
        if count_matches(table, rows) != rows:
            self._table[self._versions, 3] = -1
            return False
        if self._describe_tensors() != self._of_tensors:
            return False
        if RemovableHandle.next_id != self._hook_count:  # torch numbers every hook that anyone registers
            if self._count_hooks() != self._hooks:
                return False
            self._hook_count = RemovableHandle.next_id
        return not self._tests or all(test() for test in self._tests)


def _in_dicts_and_lists(entries: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """A class's attribute becomes a key of the dict of each of its bases, since any may come to have it."""
    in_classes: dict[tuple[type, Any], None] = {}
    for owner, key in entries:
        if isinstance(owner, type):
            in_classes |= {
                (base, key): None for base in owner.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE
            }
        else:
            yield owner, key
    for base, key in in_classes:
        yield gc.get_referents(vars(base))[0], key  # `vars` gives only a view of the dict
