"""Train an image classifier. With no options: a small CNN on the bundled Fashion-MNIST sample.

The run's folder gets a checkpoint, the weights, metrics.jsonl and curves.png. Ctrl-C, SIGTERM and SIGHUP save and
stop, and the same command with --resume goes on. Under mpiexec, each batch is split over the ranks.
"""

import argparse
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from minidl.backend import seam
from minidl.cli.options import add_settings, given_settings
from minidl.support.system import command_line, unless_held
from minidl.training import Diverged
from minidl.training.checkpoint import CHECKPOINT
from minidl.training.parallel import gather, is_first, world
from minidl.training.runs import RunFolder

_DRAW_EVERY = 10.0  # seconds; more often, drawing the curves would be a fair share of the time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    group = parser.add_argument_group("run folder")
    group.add_argument("--out", type=Path, metavar="FOLDER", help="where to write (default: a new folder under runs/)")
    group.add_argument(
        "--save-every", type=float, default=60, metavar="SECONDS", help="save this often within an epoch (default: 60)"
    )
    existing = group.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run, or start it if there is none")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --out")


def run(args: argparse.Namespace) -> int:
    if not args.save_every >= 0:
        raise ValueError(f"--save-every must be 0 or more, not {args.save_every}")
    out = args.out and args.out.expanduser()
    with RunFolder(given_settings(args), out, resume=args.resume, overwrite=args.overwrite, comm=world()) as job:
        trainer, folder = job.trainer, command_line([str(job.folder)])
        _introduce(job, args.resume)
        try:
            stop_signal = _train(job, args.save_every)
        except Diverged as error:
            kept = f" The last good checkpoint is in {folder}." if job.has_checkpoint else ""
            raise Diverged(f"{error}{kept}") from error
        finally:
            job.draw()
    if trainer.steps_done < trainer.total_steps:
        print(f"Saved at step {trainer.steps_done} of {trainer.total_steps}. To go on:")
        print(f"  minidl train --resume --out {folder}", flush=True)
        return 128 + stop_signal
    print(f"Test accuracy {trainer.history[-1].test_accuracy:.2%}. For more: minidl eval {folder}")
    return 0


def _introduce(job: RunFolder, resume: bool) -> None:
    trainer, settings = job.trainer, job.trainer.settings
    shape = "x".join(map(str, trainer.classifier.inputs.shape))
    parameters = sum(p.numel() for p in trainer.model.parameters())
    ranks = "" if job.comm is None else f", {job.comm.size} ranks"
    slow = seam.why_not_fast(settings.device)
    kernels = f"reference kernels, since {slow}" if slow else "fast kernels, compiled on first use"
    trained = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    frozen = f" ({trained:,} are trained)" if trained < parameters else ""
    print(f"{settings.title}: {parameters:,} parameters{frozen}, peak learning rate {settings.peak_lr:g}")
    if reading := next(filter(None, (vars(layer).get("_reading") for layer in trainer.model.modules())), None):
        print(reading)
    print(f"{sum(trainer.batches.sizes):,} training and {len(trainer.data.test):,} test images of {shape}")
    print(f"{settings.device}, {settings.dtype}{ranks}; {kernels}")
    if trainer.steps_done == trainer.total_steps:
        print(f"{job.folder} has already finished")
    elif trainer.steps_done:
        print(f"Resuming {job.folder} after step {trainer.steps_done} of {trainer.total_steps}")
    else:
        print(f"{'Found no checkpoint to resume. ' if resume else ''}Writing to {job.folder}")
    sys.stdout.flush()


def _train(job: RunFolder, save_every: float) -> int:
    """Step to the end or to a signal, saving after each epoch and in between. Returns that signal's number, or 0."""
    from tqdm import tqdm

    trainer, saved_at, drawn_at = job.trainer, time.monotonic(), time.monotonic()
    hidden = None if is_first(job.comm) else True  # None shows the bar on a terminal only
    bar = tqdm(total=trainer.total_steps, initial=trainer.steps_done, unit="step", leave=False, disable=hidden)
    with bar, _deferred_signals() as received:
        for _ in trainer.steps():
            bar.update()
            if trainer.tally.images:
                bar.set_postfix_str(f"loss {trainer.tally.loss / trainer.tally.images:.3f}", refresh=False)
            # Saving takes all ranks, whose clocks and signals may differ.
            votes = gather((max(received), time.monotonic() - saved_at >= save_every), job.comm)
            stop, is_due = map(max, zip(*votes, strict=True))
            ends_epoch = trainer.steps_done % len(trainer.batches) == 0
            if stop or is_due or ends_epoch:
                is_last = stop or trainer.steps_done == trainer.total_steps
                with nullcontext() if is_last else unless_held(job.folder / CHECKPOINT):
                    job.save()
                saved_at = time.monotonic()
            if ends_epoch:
                last = trainer.history[-1]
                bar.write(
                    f"epoch {last.epoch}/{trainer.settings.epochs}  train loss {last.train_loss:.4f}  "
                    f"test accuracy {last.test_accuracy:.2%}  {last.seconds:.1f} s"
                )
                sys.stdout.flush()
            if time.monotonic() - drawn_at >= _DRAW_EVERY:
                job.draw()
                drawn_at = time.monotonic()
            if stop:
                return stop
    return 0


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """A signal to stop is only added to the list, so that no step is cut in half. A second Ctrl-C stops at once."""
    received = [0]

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    others = (getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name))
    numbers = [signal.SIGINT, *(n for n in others if signal.getsignal(n) != signal.SIG_IGN)]  # nohup ignores SIGHUP
    is_main = threading.current_thread() is threading.main_thread()  # only that one gets signals
    previous = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
