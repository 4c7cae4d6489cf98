"""Spreads a loop over threads, in about a microsecond and without the GIL.

The caller posts a job on a board, and it and the workers claim the job's parts. Workers watch the board for a moment
after each job, then sleep. A part's result does not depend on who ran it, so a late worker costs only time.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import struct
import sys
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from minidl.backend.threads import get_num_threads
from minidl.fast.cpu.compiler import Ints, Loop, call, inline

_UNCLAIMED, _FINISHED, _CLOSED, _YIELD, _FUNCTION, _PARTS, _ARGUMENTS = range(7)  # places on the board
_MOST_ARGUMENTS = 18
_IDLE_CHECKS = 4000  # a millisecond or two, which bridges the Python between one loop and the next
_WORK_FOR_A_THREAD = 25_000  # in values moved; less is not worth handing over

_yield_cpu = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_POST = [struct.Struct(f"{2 + count}q").pack_into for count in range(_MOST_ARGUMENTS + 1)]
_HEADER = object.__basicsize__
_word_at = ctypes.c_int64.from_address
_POINTER = ctypes.POINTER(ctypes.c_int64)
_I64 = ir.IntType(64)


@intrinsic
def _read(_: Any, board: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.gep(arguments[0], arguments[1:]), "acquire", 8, typ=_I64)

    return types.int64(board, types.int64), emit


@intrinsic
def _swap_if(_: Any, board: Any, place: Any, expected: Any, new: Any) -> Any:
    """Atomically replace `expected` with `new`, and say whether it was there."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(builder.gep(arguments[0], arguments[1:2]), *arguments[2:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(board, types.int64, types.int64, types.int64), emit


@intrinsic
def _call_part(_: Any, board: Any, part: Any) -> Any:
    """Call the posted loop. It may take fewer words than are passed: in C, the caller clears the arguments."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = range(_FUNCTION, _ARGUMENTS + _MOST_ARGUMENTS)
        function, *words = (builder.load(builder.gep(arguments[0], [_I64(place)])) for place in places)
        kind = ir.FunctionType(ir.VoidType(), [_I64] * (1 + len(words)))
        builder.call(builder.inttoptr(function, kind.as_pointer()), [arguments[1], *words])

    return types.void(board, types.int64), emit


@Loop
def _work(board: Ints, parts: int) -> None:
    """With `parts`, post that many and work until all are done. With 0, help until nothing has come for a while."""
    if parts:
        board[_FINISHED] = 0
        _swap_if(board, _UNCLAIMED, 0, parts)
    idle = 0
    while _read(board, _FINISHED) < parts if parts else idle < _IDLE_CHECKS and not _read(board, _CLOSED):
        unclaimed = _read(board, _UNCLAIMED)
        if not unclaimed:
            call(board[_YIELD], ())  # waiting must not starve the thread that it waits for
            idle += 1
        elif _swap_if(board, _UNCLAIMED, unclaimed, unclaimed - 1):
            _call_part(board, unclaimed - 1)
            finished, idle = _read(board, _FINISHED), 0
            while not _swap_if(board, _FINISHED, finished, finished + 1):
                finished = _read(board, _FINISHED)


class _Team:
    board: Any

    def __init__(self) -> None:
        self.board = (ctypes.c_int64 * (_ARGUMENTS + _MOST_ARGUMENTS))()
        self.board[_YIELD] = ctypes.cast(_yield_cpu, ctypes.c_void_p).value
        self.in_use = threading.Lock()
        self.workers: list[tuple[threading.Thread, threading.Event]] = []

    def wake(self, count: int) -> None:
        while len(self.workers) < count:
            awake = threading.Event()
            thread = threading.Thread(target=self._serve, args=(_work.compiled.ctypes, awake), daemon=True)
            thread.start()
            self.workers.append((thread, awake))
        for _, awake in self.workers[:count]:
            if not awake.is_set():
                awake.set()

    def _serve(self, work: Any, awake: threading.Event) -> None:
        while not self.board[_CLOSED]:
            awake.wait()
            work(self.board, 0)
            awake.clear()

    def close(self) -> None:
        """No worker may still be in compiled code when the interpreter frees it."""
        self.board[_CLOSED] = 1
        for thread, awake in self.workers:
            awake.set()
            thread.join()


_team = _Team()
atexit.register(_team.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_team.__init__)  # type: ignore[misc]  # a child inherits no threads


def parts_for(work: int, most: int) -> int:
    """Into how many parts to cut a job that moves `work` values, and has `most` pieces that cannot be cut."""
    return max(1, min(get_num_threads(), most, work // _WORK_FOR_A_THREAD))


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, ten times faster. In NumPy's C struct, this pointer follows Python's object header."""
    return _word_at(id(array) + _HEADER).value


if address_of(_probe := np.zeros(1)) != _probe.ctypes.data:
    raise ImportError("this NumPy lays its arrays out in a way that the fast kernels do not know; upgrade minidl")


def run(loop: Loop, parts: int, *arguments: np.ndarray | int | None) -> None:
    """Call `loop(part, parts, *arguments)` for each part. An array is passed as a pointer to its first value."""
    words = [_word_at(id(x) + _HEADER).value if type(x) is np.ndarray else x or 0 for x in arguments]  # address_of
    team = _Team() if _team.in_use.locked() else _team  # if another of the user's threads has the workers, go alone
    with team.in_use:
        if parts > 1 and team is _team:
            team.wake(parts - 1)
        _POST[len(words)](team.board, 8 * _FUNCTION, loop.address, parts, *words)
        _work.compiled.ctypes(team.board, parts)


@Loop
def _work_in_turn(board: Ints, work: int, table: Ints, table_address: int, arrays: int) -> None:
    start = 0
    while table[start]:
        board[_FUNCTION], board[_PARTS] = table[start + 1], table[start + 2]
        board[_ARGUMENTS], board[_ARGUMENTS + 1] = arrays, table_address + 8 * (start + 3)
        if table[start + 2] == 1:
            _call_part(board, 0)
        else:
            call(work, (board, table[start + 2]))
        start += table[start]


def run_in_turn(table: np.ndarray, arrays: np.ndarray, most_parts: int) -> None:
    """Run generated kernels, one after another. `program.py` describes the table."""
    team = _Team() if _team.in_use.locked() else _team
    with team.in_use:
        if most_parts > 1 and team is _team:
            team.wake(most_parts - 1)
        start = ctypes.cast(address_of(table), _POINTER)
        _work_in_turn.compiled.ctypes(team.board, _work.address, start, address_of(table), address_of(arrays))


@inline
def share_of(total: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one part of range(total)."""
    return total * part // parts, total * (part + 1) // parts
