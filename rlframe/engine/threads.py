"""Running a table of kernels in one call, on one thread or several.

A row of the table holds a kernel's address, the address of its arguments, the number of its pieces of work,
and the number of shares into which threads may divide those. No two pieces write to the same memory, so the
bits do not depend on which thread takes which.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np

from rlframe.engine.cache import TRIPLE, address_of

# The *board* is three integers that the threads share: the shares waiting, the shares done, and their row.
# A helper has no rows of its own, and leaves after 5,000 idle looks at the board, some milliseconds.
_TEXT = """
declare i32 @sched_yield()

define internal i1 @take_share(ptr %board) {
  %waiting = load atomic i64, ptr %board seq_cst, align 8
  %any = icmp sgt i64 %waiting, 0
  br i1 %any, label %draw, label %idle
draw:
  %ticket = atomicrmw add ptr %board, i64 -1 seq_cst
  %won = icmp sgt i64 %ticket, 0
  br i1 %won, label %work, label %idle
work:
  %posted = getelementptr i64, ptr %board, i64 2
  %row = load atomic ptr, ptr %posted seq_cst, align 8
  %fields = load {ptr, ptr, i64, i64}, ptr %row
  %kernel = extractvalue {ptr, ptr, i64, i64} %fields, 0
  %arguments = extractvalue {ptr, ptr, i64, i64} %fields, 1
  %pieces = extractvalue {ptr, ptr, i64, i64} %fields, 2
  %shares = extractvalue {ptr, ptr, i64, i64} %fields, 3
  %scaled_stop = mul i64 %ticket, %pieces
  %scaled_start = sub i64 %scaled_stop, %pieces
  %start = udiv i64 %scaled_start, %shares
  %stop = udiv i64 %scaled_stop, %shares
  call void %kernel(ptr %arguments, i64 %start, i64 %stop)
  %done = getelementptr i64, ptr %board, i64 1
  %before = atomicrmw add ptr %done, i64 1 seq_cst
  ret i1 true
idle:
  %ignored = call i32 @sched_yield()
  ret i1 false
}

define void @NAME(ptr %table, i64 %rows, ptr %board) {
entry:
  SET_MODE
  %done = getelementptr i64, ptr %board, i64 1
  %posted = getelementptr i64, ptr %board, i64 2
  %is_helper = icmp eq i64 %rows, 0
  br i1 %is_helper, label %help, label %each
help:
  %idle = phi i64 [0, %entry], [%now_idle, %help]
  %worked = call i1 @take_share(ptr %board)
  %more_idle = add i64 %idle, 1
  %now_idle = select i1 %worked, i64 0, i64 %more_idle
  %stays = icmp slt i64 %now_idle, 5000
  br i1 %stays, label %help, label %end
each:
  %index = phi i64 [0, %entry], [%following, %next]
  %row = getelementptr {ptr, ptr, i64, i64}, ptr %table, i64 %index
  %fields = load {ptr, ptr, i64, i64}, ptr %row
  %shares = extractvalue {ptr, ptr, i64, i64} %fields, 3
  %is_shared = icmp sgt i64 %shares, 1
  br i1 %is_shared, label %post, label %alone
alone:
  %kernel = extractvalue {ptr, ptr, i64, i64} %fields, 0
  %arguments = extractvalue {ptr, ptr, i64, i64} %fields, 1
  %pieces = extractvalue {ptr, ptr, i64, i64} %fields, 2
  call void %kernel(ptr %arguments, i64 0, i64 %pieces)
  br label %next
post:
  store atomic ptr %row, ptr %posted seq_cst, align 8
  store atomic i64 0, ptr %done seq_cst, align 8
  store atomic i64 %shares, ptr %board seq_cst, align 8
  br label %share
share:
  %took = call i1 @take_share(ptr %board)
  %finished = load atomic i64, ptr %done seq_cst, align 8
  %unfinished = icmp slt i64 %finished, %shares
  br i1 %unfinished, label %share, label %next
next:
  %following = add i64 %index, 1
  %goes_on = icmp slt i64 %following, %rows
  br i1 %goes_on, label %each, label %end
end:
  RESTORE_MODE
  ret void
}
"""
# The moments of an idle unit decay into denormal numbers, with which x86 is slow. These count as zero.
_SET_MODE = """
  %mode = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %mode)
  %usual = load i32, ptr %mode
  %flushing = or i32 %usual, 32832
  store i32 %flushing, ptr %mode
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)
"""
_RESTORE_MODE = """
  store i32 %usual, ptr %mode
  call void @llvm.x86.sse.ldmxcsr(ptr %mode)
"""


def _write(name: str) -> str:
    is_x86 = TRIPLE.startswith("x86")
    text = _TEXT.replace("SET_MODE", _SET_MODE * is_x86).replace("RESTORE_MODE", _RESTORE_MODE * is_x86)
    return text.replace("NAME", name)


@cache
def table_runner() -> Callable[[int, int, int], None]:
    """The function of a table's address, its number of rows and a board. It releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address_of("table runner", _write))


class Team:
    """Threads that help the calling thread, which never waits for them to wake."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = np.zeros(16, np.int64)
        self.board = self._board.ctypes.data
        self._helpers: list[Future | None] = [None] * (threads - 1)
        self._executor = ThreadPoolExecutor(max(1, threads - 1), "rlframe-engine")

    def wake(self) -> None:
        for index, helper in enumerate(self._helpers):
            if helper is None or helper.done():
                self._helpers[index] = self._executor.submit(self._help)

    def _help(self) -> None:
        table_runner()(0, 0, self.board)
