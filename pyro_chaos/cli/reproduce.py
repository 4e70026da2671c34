"""``pyro-chaos reproduce``."""

import multiprocessing
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait

from ..experiments.reproduce.folder import PAGE
from ..experiments.reproduce.page import shrunk, verdicts
from ..experiments.reproduce.plan import QUICK
from ..experiments.reproduce.run import reproduce
from .console import Console
from .output import Output


def run(options: Namespace, console: Console, output: Output) -> None:
    if options.quick:
        console.say(f"{shrunk(QUICK)}\n")
    console.say(f"Each fit is kept in {output.folder}, and the same command goes on from there.")
    with _pool(options.workers) as executor:
        claims = reproduce(
            output.folder,
            quick=options.quick,
            system=options.system,
            experiments=options.experiments,
            executor=executor,
            seed=options.seed,
            overwrite=options.overwrite,
            progress=sys.stderr.isatty(),
        )
    console.say(f"\n{verdicts(claims)}\n")
    console.say(f"The evidence and the figures are in {output.folder / PAGE}.")


@contextmanager
def _pool(workers: int) -> Iterator[Executor | None]:
    """Workers that end with the command, however it ends, and not after their fits."""
    if workers == 1:
        yield None
        return
    context = multiprocessing.get_context("spawn")
    theirs, ours = context.Pipe(duplex=False)
    with theirs, ProcessPoolExecutor(workers, context, _follow, (theirs,)) as pool, ours:
        yield pool
        pool.shutdown()  # Workers that are cut off leave their semaphores, which Python warns of.


def _follow(command: Connection) -> None:
    def leave() -> None:
        wait([command])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave, daemon=True).start()
