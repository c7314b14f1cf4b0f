"""Giving a plan its memory and its machine code, so that it can be called."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlframe.engine.cache import address_of
from rlframe.engine.ir import Function
from rlframe.engine.kernels import Kernel
from rlframe.engine.lower import Plan
from rlframe.engine.steps import Step, storage_of
from rlframe.engine.threads import Team, table_runner

_WORK_IN_A_SHARE = 200_000  # in multiply-adds; less is not worth the threads' talking


class Program:
    def __init__(self, plan: Plan, team: Team) -> None:
        self._team = team
        self._tables: list[np.ndarray] = []
        offsets, size = _arrange(plan)
        arena = torch.zeros(size, dtype=torch.uint8)
        self._places = {key: (arena, offset) for key, offset in offsets.items()}
        self._places |= {key: (home, _offset_of(home)) for key, home in plan.homes.items()}
        self._outside = [
            each for step in plan.steps for each in step.writes + step.reads if not self._is_placed(each)
        ]
        """Kept alive here, since the kernels' arguments hold only their addresses."""
        self.is_shared = False
        self._rows = {id(step): self._row(step) for step in plan.steps if step.kernel}
        self._calls = self._bind(plan.steps)
        self._steps_to_check = [self._replayed(step) for step in plan.steps if not step.is_outside]

    def run(self) -> None:
        if self.is_shared:
            self._team.wake()
        for call in self._calls:
            call()

    def run_as_traced(self) -> None:
        """Runs with the random numbers that the trace drew, and without what it skipped. Works only once."""
        for call in self._bind(self._steps_to_check):
            call()
        self._steps_to_check = []

    def _replayed(self, step: Step) -> Step:
        if not step.drawn:
            return step
        return Step(*step.drawn, bind=lambda outs, drawn: partial(torch._foreach_copy_, outs, drawn))

    def _bind(self, steps: list[Step]) -> list[Callable[[], Any]]:
        """One call for each stretch of kernels, and one for each step in torch."""
        calls: list[Callable[[], Any]] = []
        for is_kernel, group in groupby(steps, lambda step: step.kernel is not None):
            if is_kernel:
                self._tables.append(table := np.array([self._rows[id(step)] for step in group], np.int64))
                calls.append(partial(table_runner(), table.ctypes.data, len(table), self._team.board))
            else:
                calls += [
                    s.bind(*(list(map(self._real, t)) for t in (s.writes, s.reads))) for s in group if s.bind
                ]
        return calls

    def _row(self, step: Step) -> tuple[int, int, int, int]:
        assert step.kernel
        arguments = list(step.sizes)
        for tensor, strides in zip(step.writes + step.reads, step.strides, strict=True):
            size = tensor.itemsize
            arguments += [self._address(tensor), *(stride * size for stride in strides)]
        self._tables.append(table := np.array(arguments + step.constants, np.int64))
        threads = self._team.threads
        shares = 1 if threads == 1 else max(1, min(step.pieces, step.work // _WORK_IN_A_SHARE, 2 * threads))
        self.is_shared |= shares > 1
        return address_of(step.kernel, partial(_text_of, step.kernel)), table.ctypes.data, step.pieces, shares

    def _is_placed(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._places

    def _address(self, tensor: Tensor) -> int:
        if not (place := self._places.get(storage_of(tensor))):
            return tensor.data_ptr()
        return place[0].untyped_storage().data_ptr() + place[1] + _offset_of(tensor)

    def _real(self, tensor: Tensor) -> Tensor:
        if not (place := self._places.get(storage_of(tensor))):
            return tensor
        start = place[1] // tensor.itemsize + tensor.storage_offset()
        return tensor.new_empty(0).set_(place[0].untyped_storage(), start, tensor.shape, tensor.stride())


def _offset_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _text_of(kernel: Kernel, name: str) -> str:
    code = Function(name, kernel.lanes)
    kernel.write(code)
    return code.text()


def _arrange(plan: Plan) -> tuple[dict[int, int], int]:
    """Each temporary's offset in one block of memory, and the size of the block.

    A temporary takes the place of the latest one of its size that is no longer read, which is in the cache.
    """
    sizes = {
        key: -(-each.nbytes // 64) * 64 for key, each in plan.temporaries.items() if key not in plan.homes
    }
    touched = [
        [key for key in map(storage_of, step.writes + step.reads) if key in sizes] for step in plan.steps
    ]
    last_use = {key: index for index, keys in enumerate(touched) for key in keys}
    free: dict[int, list[int]] = defaultdict(list)
    offsets, total = {}, 0
    for index, keys in enumerate(touched):
        for key in keys:
            if key not in offsets:
                offsets[key] = free[sizes[key]].pop() if free[sizes[key]] else total
                total = max(total, offsets[key] + sizes[key])
        for key in dict.fromkeys(keys):
            if last_use[key] == index:
                free[sizes[key]].append(offsets[key])
    return offsets, total
