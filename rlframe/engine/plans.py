"""Running a fixed list of operations in one call, on one thread or several.

A job is a list of operations that one thread runs in order. The jobs of a stage write to separate memory,
so the bits do not depend on which thread takes which.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numba import types

from rlframe.engine import ops
from rlframe.engine.compiler import kernel
from rlframe.engine.simd import Op, atomic_add, atomic_read, atomic_write, op_at

Job = list[Op]

_WORTH_SHARING = 2_000_000  # multiply-adds in a stage
_IDLE_POLLS = 5_000  # how often an idle thread looks for a job before it sleeps: some milliseconds
_OP_BYTES = 8 * len(Op._fields)
_WAITING, _DONE, _JOBS, _JOB_LENGTH = range(0, 32, 8)  # where each lies on a board
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


class Team:
    """Threads that help the calling thread, which never waits for them to wake.

    They share a *board*: a few integers in memory that say which jobs are waiting and how many are done.
    """

    def __init__(self, threads: int) -> None:
        self._boards = np.zeros((2, 16), np.int64)
        self.own_board, self.shared_board = (row.ctypes.data for row in self._boards)
        self._helpers: list[Future | None] = [None] * (threads - 1)
        self._executor = ThreadPoolExecutor(max(1, threads - 1), "rlframe-engine")

    def wake(self) -> None:
        for index, helper in enumerate(self._helpers):
            if helper is None or helper.done():
                self._helpers[index] = self._executor.submit(self._help)

    def _help(self) -> None:
        _work(self.shared_board, 0, 0, 0)


class Plan:
    def __init__(self, team: Team, *stages: list[Job]) -> None:
        self._team, self._tables, self._calls = team, [], []
        self._is_shared = False
        for jobs in filter(any, stages):
            work = [sum(op.rows * op.columns * op.depth for op in job) for job in jobs]
            length, is_shared = max(map(len, jobs)), len(jobs) > 1 and sum(work) >= _WORTH_SHARING
            # Jobs are taken from the end. The largest go first, so that the threads finish together.
            jobs = [jobs[index] for index in np.argsort(work, kind="stable")]
            table = np.array([job + [Op()] * (length - len(job)) for job in jobs], np.int64)
            board = team.shared_board if is_shared else team.own_board
            self._tables.append(table)
            self._calls.append((board, table.ctypes.data, len(jobs), length))
            self._is_shared |= is_shared

    def run(self) -> None:
        if self._is_shared:
            self._team.wake()
        for call in self._calls:
            _work(*call)


@kernel
def _work(board: int, jobs: int, count: int, length: int) -> None:
    """Posts `count` jobs, and takes jobs until all are done. A helper posts none, and leaves when idle."""
    if count:
        atomic_write(board + _JOBS, jobs)
        atomic_write(board + _JOB_LENGTH, length)
        atomic_write(board + _DONE, 0)
        atomic_write(board + _WAITING, count)
    is_helper, idle = not count, 0
    while (is_helper and idle < _IDLE_POLLS) or atomic_read(board + _DONE) < count:
        ticket = atomic_add(board + _WAITING, -1) if atomic_read(board + _WAITING) > 0 else 0
        if ticket > 0:
            length = atomic_read(board + _JOB_LENGTH)
            job = atomic_read(board + _JOBS) + (ticket - 1) * length * _OP_BYTES
            for index in range(length):
                ops.run(op_at(job + index * _OP_BYTES))
            atomic_add(board + _DONE, 1)
            idle = 0
        else:
            _sched_yield()
            idle += 1
