"""Making a sweep's runs on several processes of one machine."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Generator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import Any
from unittest import mock

from minidl.backend import threads
from minidl.lab.runs import Run
from minidl.lab.trial import Trial, run_trial
from minidl.layers.norm import registry
from minidl.training import Settings

_REMEDY = "Name your norm or model as file.py:Name, and put a script's work under `if __name__ == '__main__':`."
_shared: list[Any] = []  # in a worker, the trial and the plan


def in_processes(plan: dict[str, Settings], trial: Trial, jobs: int) -> Generator[tuple[str, Run, Any], None, None]:
    """The key, the run and the weights of each entry of the plan, as they end."""
    jobs, count = min(jobs, len(plan)), threads.get_num_threads()
    names = {str(settings.norm).partition(":")[0] for settings in plan.values()} - registry._built_in
    try:
        work = pickle.dumps((trial, plan, {name: registry._builders[name] for name in names & {*registry._builders}}))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"with jobs, all must be sent to other processes, but {error}. {_REMEDY}") from error
    context, others = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(jobs, context, _begin, (work, count, jobs))
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(max(1, count // jobs))):  # for BLAS, as they start
            keys = {pool.submit(_run, key): key for key in plan}
        for future in as_completed(keys):
            yield keys.pop(future), *future.result()
    except BrokenExecutor as error:
        raise RuntimeError(f"a job's process died. If memory ran out, use fewer jobs. {_REMEDY}") from error
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.terminate()
        pool.shutdown(cancel_futures=True)


def _begin(work: bytes, count: int, jobs: int) -> None:
    def leave_with_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    threads.set_num_threads(count)
    threads.share_cores(jobs)
    *_shared[:], builders = pickle.loads(work)
    registry._builders.update(builders)


def _run(key: str) -> tuple[Run, dict[str, Any]]:
    trial, plan = _shared
    return run_trial(plan[key], trial, lambda _: None)
