"""Runs a table of kernel calls on several threads, with no Python in between and without the GIL.

The caller posts each part of a call in the slot of one worker, so that a thread keeps the same rows from call to call.
It takes back what no worker has claimed, and a part's result does not depend on who ran it, so a late worker costs only
time. Workers watch their slots for a moment after each table, then sleep.
"""

import array
import atexit
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from minidl.backend.threads import get_num_threads, running_threads
from minidl.fast.cpu.kernels import Kernel, kernel
from minidl.fast.cpu.language import WORDS, View, loop, repeat_while, when
from minidl.fast.cpu.planned import Launch, recording
from minidl.fast.cpu.values import Function, Value, Variable, emit, where

# A table starts with a word for the board's address. It has a row for each call, and then a 0.
_CODE, _PARTS, _LENGTH, _WORDS = range(4)
# The board has a cache line for each thread. The first is the caller's.
_FINISHED, _IS_RUNNING, _IS_CLOSED, _YIELD, _THREADS, _MOST_PARTS = range(6)
_POSTED, _IS_WATCHING = range(2)
_LINE, _MOST_THREADS = 16, 256

_IDLE_CHECKS = 8000  # a few milliseconds, which bridges the Python between one table and the next
_WORK_FOR_A_THREAD = 12_000  # in values moved; less is not worth handing over

_yield_cpu = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_IN_C = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def _call(address: Value, *arguments: Value) -> None:
    function = emit(f"inttoptr {address} to void ({', '.join(x.type for x in arguments)})*")
    Function.current.lines.append(f"call void {function}({', '.join(map(str, arguments))})")


def _run_part(row: Value, part: Value) -> None:
    cells = View.at(row, "i64")
    _call(cells[_CODE], part, cells[_PARTS], row + 8 * _WORDS)


def _claim(board: View, part: Value) -> None:
    row = board.atomically("xchg", part * _LINE + _POSTED, 0)
    with when(row != 0):
        _run_part(row, part)
        board.atomically("add", _FINISHED, 1)


@kernel
def _lead(board_address: Value) -> None:
    board, row = View.at(board_address, "i64"), Variable(WORDS.address() + 8)
    board.atomically("xchg", _IS_RUNNING, 1)
    for _ in repeat_while(lambda: View.at(row, "i64")[_CODE] != 0):
        cells = View.at(row, "i64")
        parts = cells[_PARTS]
        for part in loop(1, parts):
            board.atomically("xchg", part * _LINE + _POSTED, row)
        _run_part(row, parts * 0)
        with when(parts > 1):
            for part in loop(1, parts):
                _claim(board, part)
            for _ in repeat_while(lambda: board.atomically("load", _FINISHED) < parts - 1):
                _call(board[_YIELD])  # waiting must not starve the thread that it waits for
            board.atomically("xchg", _FINISHED, 0)
        row += 8 * cells[_LENGTH]
    board.atomically("xchg", _IS_RUNNING, 0)


@kernel
def _help(board_address: Value, part: Value) -> None:
    board, idle = View.at(board_address, "i64"), Variable(0)
    board.atomically("xchg", part * _LINE + _IS_WATCHING, 1)
    for _ in repeat_while(lambda: (idle < _IDLE_CHECKS) & (board.atomically("load", _IS_CLOSED) == 0)):
        is_posted = board.atomically("load", part * _LINE + _POSTED) != 0
        with when(is_posted):
            _claim(board, part)
            for spare in loop(board[_THREADS], board[_MOST_PARTS]):  # the parts that have no worker of their own
                _claim(board, spare)
        with when(~is_posted):
            _call(board[_YIELD])
        idle.set(where(is_posted | (board.atomically("load", _IS_RUNNING) != 0), 0, idle + 1))
    board.atomically("xchg", part * _LINE + _IS_WATCHING, 0)


@functools.cache
def _from_python(loop: Kernel, count: int) -> Callable[[int, int, int], None]:
    return _IN_C(loop.prepared(*[0] * count)[0])


class _Team:
    def __init__(self) -> None:
        self.board = (ctypes.c_int64 * (_LINE * _MOST_THREADS))()
        self.board[_YIELD] = ctypes.cast(_yield_cpu, ctypes.c_void_p).value or 0
        self.address = ctypes.addressof(self.board)
        self.in_use = threading.Lock()
        self.workers: list[tuple[threading.Thread, threading.Event]] = []

    def wake(self, parts: int) -> None:
        self.board[_THREADS], self.board[_MOST_PARTS] = (threads := running_threads()), parts
        for part in range(1, min(parts, threads)):
            if part > len(self.workers):
                awake = threading.Event()
                thread = threading.Thread(target=self._serve, args=(_from_python(_help, 2), part, awake), daemon=True)
                thread.start()
                self.workers.append((thread, awake))
            if not self.board[part * _LINE + _IS_WATCHING] and not (awake := self.workers[part - 1][1]).is_set():
                awake.set()

    def _serve(self, work: Callable[[int, int, int], None], part: int, awake: threading.Event) -> None:
        words = array.array("q", [self.address, part])
        while not self.board[_IS_CLOSED]:
            awake.wait()
            awake.clear()
            work(0, 1, words.buffer_info()[0])

    def close(self) -> None:
        """No worker may still be in compiled code when the interpreter frees it."""
        self.board[_IS_CLOSED] = 1
        for thread, awake in self.workers:
            awake.set()
            thread.join()


_team = _Team()
atexit.register(_team.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_team.__init__)  # type: ignore[misc]  # a child inherits no threads


def parts_for(work: int, most: int = _MOST_THREADS) -> int:
    """Into how many parts to cut a job that moves `work` values, and has `most` pieces that cannot be cut."""
    return max(1, min(get_num_threads(), most, _MOST_THREADS, work // _WORK_FOR_A_THREAD))


def row_of(code: int, parts: int, words: Any) -> list[Any]:
    """A call as a row of a table."""
    return [code, parts, _WORDS + len(words), *words]


def run_table(table: array.array, most_parts: int) -> None:
    team = _Team() if _team.in_use.locked() else _team  # if another of the user's threads has the workers, go alone
    with team.in_use:
        if most_parts > 1 and team is _team:
            team.wake(most_parts)
        table[0] = team.address
        _from_python(_lead, 1)(0, 1, table.buffer_info()[0])


@functools.cache
def code_of(loop: Kernel) -> int:
    """For a table that is written by hand: the address of a kernel that reads its WORDS itself."""
    return loop.prepared()[0]


def launch(loop: Kernel, parts: int, *arguments: Any, **constants: Any) -> None:
    """Add a call of a kernel, in so many parts, to the Program that is being recorded."""
    code, words = loop.prepared(*arguments, **constants)
    recording.get().append(Launch(code, parts, words))
